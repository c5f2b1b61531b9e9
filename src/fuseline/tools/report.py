"""What `explain` found, as data, as a table and as a page."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Text

from fuseline.terminal import printable
from fuseline.tools.page import render_page

# Rows below this share of the step are summed up in the terminal. The page and the data have them all.
SMALLEST_SHARE_SHOWN = 0.005
PRINTED_COLUMNS = 80
GAP = "  "
# Programs read the planner's words in `name` and `algorithm`, so only the table and the page put others in their place.
PLAIN_KINDS = {"sweep": "pointwise pass", "merge": "statistics"}
LEGEND = "Memory and Compute are shares of the ceilings. Bound is what takes the most of the predicted time."


@dataclass(frozen=True)
class KernelReport:
    """One of our kernels in one step. It may do the work of several layers."""

    name: str
    """Its first layer and its kind. A `sweep` is a pointwise pass, and a `merge` adds up partial statistics."""
    backward: bool
    layers: list[str]
    """As in `named_modules`; a convolution's own layer comes first."""
    fused: list[str]
    """The operators whose work it does."""
    algorithm: str
    """For a convolution, direct, depthwise or a Winograd tile. For any other kernel, its kind."""
    runner_up: str | None
    """The algorithm that was predicted to be the next best."""
    runner_up_seconds: float | None
    predicted_seconds: float
    measured_seconds: float
    bandwidth_utilization: float
    """Above one where the data stay in cache."""
    compute_utilization: float
    bound: str
    """The resource that takes the largest part of the predicted time."""
    flops: float
    moved_bytes: float


@dataclass(frozen=True)
class FallbackReport:
    """One call of an operator that did not run in our kernels."""

    op: str
    reason: str
    measured_seconds: float
    layers: list[str]


@dataclass(frozen=True)
class Traffic:
    """One kind of message that a rank sends."""

    kind: str
    """Halos, statistics, gathers or sums."""
    messages: int
    bytes: int
    """What the rank puts in. A ring passes a sum's on twice, and a gather's once for each other rank."""


@dataclass(frozen=True)
class RankReport:
    """One process's part in a step of a global model."""

    rank: int
    measured_seconds: float
    state_bytes: int
    """Of its parameters and buffers."""
    peak_bytes: int
    traffic: list[Traffic]
    """In one step."""


@dataclass(frozen=True, repr=False)
class Report:
    """The result of `fuseline.explain`. It prints as a table, in a notebook too."""

    model: str
    training: bool
    target: str
    """Such as avx2, or sm_90 for a GPU."""
    threads: int
    """On a GPU, its multiprocessors."""
    calibrated: bool
    peak_flops_per_second: float
    peak_bytes_per_second: float
    kernels: list[KernelReport]
    fallbacks: list[FallbackReport]
    uncaptured_seconds: float
    """In code that never reached the compiler, and in getting from one kernel to the next."""
    peak_bytes: int
    """Of the tensors that the compiled parts make."""
    convolutions: int = 0
    """In one forward pass."""
    convolutions_in_kernels: int = 0
    fallbacks_run_in: str = "PyTorch"
    ranks: list[RankReport] = field(default_factory=list)
    """For a global model, all of them. The other fields are this rank's own."""

    @property
    def measured_seconds(self) -> float:
        parts: list[KernelReport | FallbackReport] = [*self.kernels, *self.fallbacks]
        return sum(part.measured_seconds for part in parts) + self.uncaptured_seconds

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""
        return asdict(self) | {"measured_seconds": self.measured_seconds}

    def to_html(self, path: str | os.PathLike[str]) -> None:
        """Writes one self-contained page, with a roofline plot and a breakdown of the time."""
        Path(path).write_text(render_page(self._view(), whole=True), encoding="utf-8")

    def _repr_html_(self) -> str:
        return render_page(self._view(), whole=False)

    def __repr__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=PRINTED_COLUMNS, force_jupyter=False, color_system=None).print(self)
        return text.getvalue()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        if self.kernels:
            head = _Row("Kernel", ("Predicted", "Measured", "Memory", "Compute", "Bound"))
            yield from _table(head, self._kernel_rows(), console, options.max_width)
            yield Text(LEGEND + "\n", "dim")
        if self.fallbacks:
            rows = [
                _Row(op, (str(calls), _ms(seconds)), reason)
                for (op, reason), (calls, seconds) in self._grouped_fallbacks().items()
            ]
            head = _Row(f"Left to {self.fallbacks_run_in}", ("Calls", "Measured"))
            yield from _table(head, rows, console, options.max_width)
        for name, value in self._summary().items():
            yield Text(printable(f"{name}: {value}"))

    def _kernel_rows(self) -> list["_Row"]:
        least = SMALLEST_SHARE_SHOWN * self.measured_seconds
        rows = [_kernel_row(kernel) for kernel in self.kernels if kernel.measured_seconds >= least]
        if small := [kernel for kernel in self.kernels if kernel.measured_seconds < least]:
            sums = sum(k.predicted_seconds for k in small), sum(k.measured_seconds for k in small)
            rows.append(_Row(f"Smaller kernels: {len(small)}", (*map(_ms, sums), "", "", "")))
        return rows

    def _grouped_fallbacks(self) -> dict[tuple[str, str], tuple[int, float]]:
        groups: dict[tuple[str, str], tuple[int, float]] = {}
        for fallback in self.fallbacks:
            calls, seconds = groups.get((fallback.op, fallback.reason), (0, 0.0))
            groups[fallback.op, fallback.reason] = calls + 1, seconds + fallback.measured_seconds
        return dict(sorted(groups.items(), key=lambda group: -group[1][1]))

    def _summary(self) -> dict[str, str]:
        predicted = sum(kernel.predicted_seconds for kernel in self.kernels)
        measured = sum(kernel.measured_seconds for kernel in self.kernels)
        source = "this machine's profile" if self.calibrated else "the built-in profile; see `fuseline calibrate`"
        workers = "threads"
        if self.target.startswith("sm_"):
            source, workers = "the card's specification", "multiprocessors"
        return {
            "Step": f"{_ms(self.measured_seconds)} for {self.model}, "
            f"{'forward and backward' if self.training else 'inference'}, {self.target}, {workers}: {self.threads}",
            "Kernels": f"{_ms(measured)}, predicted {_ms(predicted)} from {source}",
            "In our kernels": f"{self.convolutions_in_kernels} of {self.convolutions} convolutions, "
            f"{measured / (self.measured_seconds or 1):.0%} of the time",
            f"Left to {self.fallbacks_run_in}": _ms(sum(fallback.measured_seconds for fallback in self.fallbacks)),
            "Not captured": _ms(self.uncaptured_seconds),
            "Peak memory": f"{self.peak_bytes / 1e6:.1f} MB",
            "Ceilings": f"{self.peak_flops_per_second / 1e9:.0f} GFLOP/s, {self.peak_bytes_per_second / 1e9:.0f} GB/s",
            **{f"Rank {each.rank}": _rank_summary(each) for each in self.ranks},
        }

    def _view(self) -> dict[str, Any]:
        return self.to_dict() | {
            "kernels": [asdict(k) | {"name": _plain_name(k), "algorithm": _algorithm(k)} for k in self.kernels],
            "summary": self._summary(),
            "grouped_fallbacks": self._grouped_fallbacks(),
            "legend": LEGEND,
        }


class _Row(NamedTuple):
    name: str
    cells: tuple[str, ...]
    note: str = ""


def _table(head: _Row, rows: Sequence[_Row], console: Console, width: int) -> Iterator[Text]:
    """A long name and a note each get the whole width. In a column of Rich's they would be cut into scraps."""
    widths = [max(map(len, column)) for column in zip(head.cells, *(row.cells for row in rows), strict=True)]
    longest = max(cell_len(printable(row.name)) for row in (head, *rows))
    room = max(0, min(longest, width - sum(len(GAP) + each for each in widths)))
    for row in (head, *rows):
        name, style = printable(row.name), "bold" if row is head else ""
        if cell_len(name) > room:
            yield Text(name, style)
            name = ""
        cells = "".join(GAP + cell.rjust(each) for cell, each in zip(row.cells, widths, strict=True))
        yield Text((name + " " * (room - cell_len(name)) + cells).rstrip(), style)
        if row.note:
            for line in Text(printable(row.note)).wrap(console, max(1, width - len(GAP))):
                yield Text(GAP + line.plain.rstrip(), "dim")
    yield Text()


def _kernel_row(kernel: KernelReport) -> _Row:
    times = _ms(kernel.predicted_seconds), _ms(kernel.measured_seconds)
    shares = f"{kernel.bandwidth_utilization:.0%}", f"{kernel.compute_utilization:.0%}"
    notes = (
        _algorithm(kernel) + (f" (next best: {kernel.runner_up})" if kernel.runner_up else ""),
        "with " + ", ".join(kernel.layers[1:]) if kernel.layers[1:] else "",
    )
    return _Row(_plain_name(kernel), (*times, *shares, kernel.bound), "; ".join(filter(None, notes)))


def _plain_name(kernel: KernelReport) -> str:
    if kernel.algorithm not in PLAIN_KINDS:
        return kernel.name
    return kernel.name.removesuffix(kernel.algorithm) + PLAIN_KINDS[kernel.algorithm]


def _algorithm(kernel: KernelReport) -> str:
    """Only a convolution has a choice of them. For other kernels the field repeats the end of the name."""
    return "" if kernel.name.endswith(kernel.algorithm) else kernel.algorithm


def _rank_summary(rank: RankReport) -> str:
    sent = ", ".join(f"{each.bytes / 1e6:.3g} MB in {each.messages} {each.kind}" for each in rank.traffic)
    memory = f"peak {rank.peak_bytes / 1e6:.1f} MB, state {rank.state_bytes / 1e6:.1f} MB"
    return f"{_ms(rank.measured_seconds)}, {memory}; sends {sent or 'nothing'}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"

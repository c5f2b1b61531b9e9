"""What `explain` found, as data, as a table and as a page."""

import io
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from fuseline.terminal import printable_lines
from fuseline.tools.page import render_page

# Rows below this share of the step are summed up in the terminal. The page and the data have them all.
SMALLEST_SHARE_SHOWN = 0.005


@dataclass(frozen=True)
class KernelReport:
    name: str
    backward: bool
    layers: list[str]
    """As in `named_modules`; a convolution's own layer comes first."""
    fused: list[str]
    """The operators whose work it does."""
    algorithm: str
    runner_up: str | None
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
    op: str
    reason: str
    measured_seconds: float
    layers: list[str]


@dataclass(frozen=True)
class Traffic:
    kind: str
    """Halos, statistics, gathers or sums."""
    messages: int
    bytes: int
    """What the rank puts in. A ring passes a sum's on twice, and a gather's once for each other rank."""


@dataclass(frozen=True)
class RankReport:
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
        Console(file=text, width=140, force_jupyter=False, color_system=None).print(self)
        return text.getvalue()

    def __rich__(self) -> Group:
        numbers = (Column(name, justify="right") for name in ("Predicted", "Measured", "Memory", "Compute"))
        kernels = Table(
            Column("Kernel", overflow="fold"), "Algorithm", *numbers, "Bound", box=box.SIMPLE_HEAD, pad_edge=False
        )
        least = SMALLEST_SHARE_SHOWN * self.measured_seconds
        for k in (kernel for kernel in self.kernels if kernel.measured_seconds >= least):
            name = Text.assemble(printable_lines(k.name), (printable_lines("\n" + _fused_layers(k)).rstrip(), "dim"))
            algorithm = Text.assemble(k.algorithm, (f"\nnext: {k.runner_up}" if k.runner_up else "", "dim"))
            shares = f"{k.bandwidth_utilization:.0%}", f"{k.compute_utilization:.0%}"
            kernels.add_row(name, algorithm, _ms(k.predicted_seconds), _ms(k.measured_seconds), *shares, k.bound)
        if small := [kernel for kernel in self.kernels if kernel.measured_seconds < least]:
            sums = sum(k.predicted_seconds for k in small), sum(k.measured_seconds for k in small)
            kernels.add_row(f"{len(small)} smaller kernels", "", *map(_ms, sums))
        fallbacks = Table(
            f"Left to {self.fallbacks_run_in}", "Calls", "Measured", "Reason", box=box.SIMPLE_HEAD, pad_edge=False
        )
        for (op, reason), (calls, seconds) in self._grouped_fallbacks().items():
            fallbacks.add_row(Text(op), str(calls), _ms(seconds), Text(printable_lines(reason)))
        summary = Text(printable_lines("\n".join(f"{name}: {value}" for name, value in self._summary().items())))
        return Group(kernels, *([fallbacks] if self.fallbacks else []), summary)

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
        return self.to_dict() | {"summary": self._summary(), "grouped_fallbacks": self._grouped_fallbacks()}


def _fused_layers(kernel: KernelReport) -> str:
    return "with " + ", ".join(kernel.layers[1:]) if kernel.layers[1:] else ""


def _rank_summary(rank: RankReport) -> str:
    sent = ", ".join(f"{each.bytes / 1e6:.3g} MB in {each.messages} {each.kind}" for each in rank.traffic)
    memory = f"peak {rank.peak_bytes / 1e6:.1f} MB, state {rank.state_bytes / 1e6:.1f} MB"
    return f"{_ms(rank.measured_seconds)}, {memory}; sends {sent or 'nothing'}"


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"

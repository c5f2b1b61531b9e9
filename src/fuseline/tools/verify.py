"""Checks a model against float64, beside the error that plain float32 has."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy
from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from fuseline.frontends.loaded import LoadedModel
from fuseline.runtime.arrays import Array
from fuseline.runtime.runner import recording
from fuseline.tools.coverage import convolutions_in
from fuseline.tools.loaded import as_loaded, inputs_for

# A tensor passes within this error, or within this many times eager's own.
TOLERANCE, EAGER_FACTOR = 1e-4, 10
# Beyond this error of eager's own outputs, float64 has computed something else and is no reference.
UNRELATED = 0.1


@dataclass(frozen=True)
class Comparison:
    """Errors are the norm of the difference from float64, over the norm of the float64 tensor."""

    name: str
    error: float
    eager_error: float

    @property
    def passed(self) -> bool:
        return self.error <= max(TOLERANCE, EAGER_FACTOR * self.eager_error)


@dataclass(frozen=True, repr=False)
class Verification:
    """The result of `fuseline.verify`. It is true if everything passed, and prints as a table."""

    comparisons: list[Comparison]
    first_difference: str | None
    """After a failure: the first kernel whose results are not what its own operands should give, if any is."""
    convolutions: int = 0
    """In one forward pass."""
    convolutions_in_kernels: int = 0
    """The others ran in PyTorch, so their passing says nothing of our kernels."""
    looks_at_kernels: bool = True
    """For a loaded model, none is checked by itself."""

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        table = Table(
            "Against float64", *(Column(n, justify="right") for n in ("Fuseline", "Eager")), "", box=box.SIMPLE_HEAD
        )
        for c in self.comparisons:
            table.add_row(Text(c.name), f"{c.error:.1e}", f"{c.eager_error:.1e}", "" if c.passed else "FAILED")
        cause = self.first_difference or "none; each kernel agrees with its operands, so look between them"
        text = io.StringIO()
        failure = f"Failed. First kernel that differs: {cause}" if self.looks_at_kernels else "Failed."
        verdict = Text("Passed." if self.passed else failure)
        share = Text(f"{self.convolutions_in_kernels} of {self.convolutions} convolutions ran in Fuseline's kernels.")
        Console(file=text, width=140, force_jupyter=False, color_system=None).print(Group(table, share, verdict))
        return text.getvalue()


def verify(model: Any, /, *inputs: Any, **keywords: Any) -> Verification:
    """Compares the compiled model's outputs and buffers with float64, and in training mode its gradients.

    It takes a module, a loaded model or a model's file. It runs copies, so a module and the random state stay as they
    are. Convolution in float64 is slow and takes much memory, so prefer a small input.
    """
    if loaded := as_loaded(model, "verify"):
        return _verify_loaded(loaded, inputs_for(loaded, inputs, keywords))
    from fuseline.tools.verify_module import verify_module

    return verify_module(model, inputs, keywords)


def _verify_loaded(model: LoadedModel, arrays: list[Array]) -> Verification:
    with recording() as events:
        ours = model.compute(arrays)
    plain, exact = (model.compute_plainly(arrays, wide) for wide in (False, True))
    comparisons = [
        Comparison(f"output {index}", relative_error(result, wanted), relative_error(other, wanted))
        for index, (result, other, wanted) in enumerate(zip(ours, plain, exact, strict=True))
        if isinstance(wanted, numpy.ndarray) and wanted.dtype.kind in "biuf"
    ]
    if not comparisons:
        raise ValueError(f"verify: {model.name} returns no array of numbers")
    require_reference(comparisons)
    return Verification(comparisons, None, *convolutions_in(events), looks_at_kernels=False)


def require_reference(comparisons: list[Comparison]) -> None:
    for c in comparisons:
        if c.name.startswith("output") and c.eager_error > UNRELATED:
            raise ValueError(
                f"verify: even without Fuseline, {c.name} is {c.eager_error:.1e} from float64, so there is nothing "
                "to judge by; switch off what is random or unstable in the model, for instance with eval()"
            )


def relative_error(result: Any, reference: Any) -> float:
    """NaNs and infinities count as right where the reference has the same, and as infinitely wrong elsewhere."""
    if result.shape != reference.shape:
        return math.inf
    result, reference = (
        x.astype(float) if isinstance(x, numpy.ndarray) else x.double().numpy(force=True) for x in (result, reference)
    )
    same = (result == reference) | (numpy.isnan(result) & numpy.isnan(reference))
    with numpy.errstate(all="ignore"):
        difference = math.sqrt(numpy.square(numpy.where(same, 0, result - reference)).sum())
        size = math.sqrt(numpy.square(numpy.nan_to_num(reference, nan=0, posinf=0, neginf=0)).sum())
    return 0.0 if difference == 0 else difference / size if size and math.isfinite(difference) else math.inf

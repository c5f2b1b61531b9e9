"""From a fallback, which is data, to the function on arrays that runs for it."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from numpy.lib.stride_tricks import as_strided

from fuseline.ir.dtypes import OPAQUE
from fuseline.ir.program import Fallback
from fuseline.ir.terms import Value
from fuseline.runtime import arrays

VIEW = "view"
"""The one fallback that is no node of the file's."""


class OnnxFrontend(arrays.ArrayFrontend):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.seconds = Counter[str]()
        """Spent in each operator of the reference implementation."""

    def function(self, fallback: Fallback) -> Callable[..., Sequence[Any]]:
        if fallback.operation.name == VIEW:
            (result,), start = fallback.outputs, fallback.operation.call
            index = (*[slice(None)] * start[0], start[1], ...) if start else ...
            strides = [stride * result.dtype.itemsize for stride in result.strides or ()]
            return lambda x: [as_strided(x[index], result.shape, strides)]
        # Importing onnx takes longer than most models' whole first call.
        from fuseline.frontends.onnx.reference import function_of

        function, name = function_of(fallback.operation.call), fallback.operation.name

        def call(*inputs: Any) -> Sequence[Any]:
            start = time.perf_counter()
            results = list(map(as_planned, fallback.outputs, function(*inputs)))
            self.seconds[name] += time.perf_counter() - start  # type: ignore[assignment]
            return results

        return call


def as_planned(value: Value, result: Any) -> Any:
    """Views trust their operand's strides. And the reference implementation does not always keep to a dtype."""
    if value.dtype == OPAQUE:
        return result
    return arrays.conform(value, result.astype(value.dtype.name, copy=False))

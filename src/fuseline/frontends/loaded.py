"""What a model from a file offers, whatever its format: a call, and ONNX Runtime's `InferenceSession` methods."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from fuseline import process
from fuseline.perf.machine import current_machine
from fuseline.plan.options import Options, options_for
from fuseline.runtime.arrays import Array

_ONNX_NAMES = {"float32": "float", "float64": "double", "object": "string"}


@dataclass(frozen=True)
class Port:
    """An input or an output, as the file declares it."""

    name: str
    shape: list[int | str | None] | None
    """An axis has a size, a name or neither. None if not even their number is declared."""
    dtype: str | None
    """NumPy's name for it, if it is declared."""

    @property
    def type(self) -> str:
        return f"tensor({_ONNX_NAMES.get(self.dtype or '', self.dtype or 'undefined')})"


class LoadedModel(ABC):
    """The result of `fuseline.load`. Several threads may call it at once."""

    fallbacks_run_in: str

    def __init__(self, name: str, inputs: Sequence[Port], outputs: Sequence[Port], threads: int | None) -> None:
        self.name, self._inputs, self._outputs, self._threads = name, inputs, outputs, threads

    def __repr__(self) -> str:
        return f"<Fuseline model {self.name!r}: {_names(self._inputs)} -> {_names(self._outputs)}>"

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """One output, or a tuple of several. They are tensors if an input is, and otherwise arrays."""
        results = self.compute(self.arrays_for(inputs, named))
        if (torch := process.pytorch()) and any(map(torch.is_tensor, (*inputs, *named.values()))):
            results = [torch.from_numpy(each) if isinstance(each, numpy.ndarray) else each for each in results]
        return results[0] if len(results) == 1 else tuple(results)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Array]:
        """The named outputs, or all of them. `run_options` is ONNX Runtime's, and has no effect."""
        names = [port.name for port in self._outputs]
        if isinstance(output_names, str) or not isinstance(input_feed, Mapping):
            raise TypeError(f"{self.name}: run takes a list of output names or None, and a dictionary of inputs")
        if unknown := [name for name in output_names or () if name not in names]:
            raise ValueError(f"{self.name} has no output {unknown[0]!r}; its outputs are {_names(self._outputs)}")
        results = self.compute(self.arrays_for((), input_feed))
        return [results[names.index(name)] for name in output_names] if output_names else results

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def options(self) -> Options:
        return options_for(current_machine(self._threads), frozen=True)

    def arrays_for(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
        """One for each input, checked against what the file declares."""
        names, listing = [port.name for port in self._inputs], f"its inputs are {_names(self._inputs)}"
        if len(inputs) > len(names):
            raise ValueError(f"{self.name} got {len(inputs)} inputs; {listing}")
        given = dict(zip(names, inputs, strict=False))
        for name in named:
            if name in given or name not in names:
                problem = "got two values for" if name in given else "has no input"
                raise ValueError(f"{self.name} {problem} {name!r}; {listing}")
        given |= named
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"{self.name} got no value for {missing[0]!r}; {listing}")
        return [self._array(port, given[port.name]) for port in self._inputs]

    def _array(self, port: Port, value: Any) -> Array:
        what = f"{self.name}: the input {port.name!r}"
        if (torch := process.pytorch()) and torch.is_tensor(value):
            if value.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{what} requires a gradient, which a loaded model has none of; pass x.detach()")
            value = value.numpy(force=True)
        elif isinstance(value, list | tuple | int | float):
            value = numpy.array(value, port.dtype)
        elif not hasattr(value, "__array__"):
            raise TypeError(f"{what} is a {type(value).__name__}; give a NumPy array or a tensor")
        array = numpy.asarray(value, object if port.dtype == "object" else None)
        if port.dtype not in (None, array.dtype.name):
            raise TypeError(f"{what} is {array.dtype.name}, and the model takes {port.dtype}; convert it")
        if port.shape is None:
            return array
        if array.ndim != len(port.shape):
            raise ValueError(
                f"{what} has the shape {array.shape}, and the model takes {len(port.shape)} axes: {port.shape}"
            )
        # Subtracting each channel's mean would broadcast it, and so hide the mistake from the first convolution.
        if array.ndim > 3 and array.shape[1] == 1 and isinstance(port.shape[1], int) and port.shape[1] > 1:
            raise ValueError(f"{what} has 1 channel, and the model takes {port.shape[1]} channels: {port.shape}")
        return array

    @abstractmethod
    def compute(self, arrays: Sequence[Array]) -> list[Any]:
        """All outputs, which share no memory with anything else."""

    @abstractmethod
    def compute_plainly(self, arrays: Sequence[Array], wide: bool) -> list[Any]:
        """The same without any of our kernels, and if `wide` with float64 in place of float32."""


def _names(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports) or "none"

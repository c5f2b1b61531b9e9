"""Loaded models, and their files, as the tools take them."""

import os
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy

from fuseline import process
from fuseline.frontends.loaded import LoadedModel
from fuseline.loading import load
from fuseline.runtime.arrays import Array
from fuseline.tools.names import SubjectError


def as_loaded(model: object, caller: str) -> LoadedModel | None:
    """None for what can only be a PyTorch module."""
    if isinstance(model, str | os.PathLike):
        return load(model)
    if isinstance(model, LoadedModel):
        return model
    process.require_pytorch(f"{caller}, on anything but a loaded model or its file,")
    return None


def inputs_for(model: LoadedModel, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Array]:
    """Random ones if none are given."""
    return model.arrays_for(inputs, named) if inputs or named else random_inputs(model, ())


def random_inputs(model: LoadedModel, shapes: Sequence[Sequence[int]]) -> list[Array]:
    """The same every time. Inputs beyond the given shapes take those that the file declares."""
    generator, ports, arrays = numpy.random.default_rng(0), model.get_inputs(), []
    if len(shapes) > len(ports):
        raise SubjectError(f"{model.name} got {len(shapes)} shapes, and has {len(ports)} inputs")
    for index, port in enumerate(ports):
        shape: Any = shapes[index] if index < len(shapes) else port.shape
        if shape is None or not all(isinstance(size, int) and size > 0 for size in shape):
            raise SubjectError(
                f"{model.name} does not fix the shape of {port.name!r}; "
                "pass an input, or from a shell give its shape as in --input 1,1,64,64,64"
            )
        process.require_memory(4 * prod(shape), f"an input of shape {tuple(shape)}")
        numbers = generator.standard_normal(shape, numpy.float32)
        # Zero and one are valid as most indices, masks and labels.
        dtype = numpy.dtype(port.dtype or "float32")
        arrays.append(numpy.asarray(numbers if dtype.kind == "f" else numbers > 0, dtype))
    return model.arrays_for(arrays, {})

"""Fuseline and its peers, each set up to run one model as well as it can."""

import importlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch import torch_internals
from fuseline.frontends.pytorch.in_place import compile
from fuseline.tools.names import EAGER, OURS
from fuseline.tools.runtimes import RUNTIMES, RUNTIMES_IN_BFLOAT16, Session

Forward = Callable[[], Any]
Contender = Callable[[nn.Module, Tensor], Forward]
"""Takes a model of its own, already in the mode to be timed, and may change it."""


def _fuseline(model: nn.Module, x: Tensor) -> Forward:
    return _eager(compile(model, freeze=not model.training), x)


def _eager(model: Callable[[Tensor], Any], x: Tensor) -> Forward:
    return lambda: model(x)


def _channels_last(model: nn.Module, x: Tensor) -> Forward:
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim())
    if layout is None:
        raise ValueError(f"there is no such format for {x.dim()} axes")
    return _eager(model.to(memory_format=layout), x.to(memory_format=layout))  # type: ignore[call-overload]


def _inductor(model: nn.Module, x: Tensor) -> Forward:
    def forward(x: Tensor) -> Any:
        return model(x)

    return _eager(torch.compile(forward, dynamic=False, options={"freezing": not model.training}), x)


def _autocast(contender: Contender, model: nn.Module, x: Tensor) -> Forward:
    forward = torch.autocast("cpu", torch.bfloat16)(contender(model, x))
    return lambda: torch_internals.tree_map_only(Tensor, _widened, forward())


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def _runtime(name: str, start: Callable[[bytes, int], Session], model: nn.Module, x: Tensor) -> Forward:
    importlib.import_module(name)  # Before the export, which takes time.
    session = start(_onnx(model, x), torch.get_num_threads())
    return lambda: list(map(torch.from_numpy, session([x.numpy()])))


def _onnx(model: nn.Module, x: Tensor) -> bytes:
    if not x.is_cpu:
        raise ValueError("it is only raced on the CPU")
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), file, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


TRAINING: dict[str, Contender] = {
    OURS: _fuseline,
    EAGER: _eager,
    "channels-last": _channels_last,
    "inductor": _inductor,
}
INFERENCE: dict[str, Contender] = TRAINING | {name: partial(_runtime, name, start) for name, start in RUNTIMES.items()}
IN_BFLOAT16: dict[str, Contender] = {name: partial(_autocast, each) for name, each in TRAINING.items() if name != OURS}
IN_BFLOAT16 |= {name: partial(_runtime, name, start) for name, start in RUNTIMES_IN_BFLOAT16.items()}

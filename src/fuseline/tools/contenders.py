"""Fuseline and its peers, each set up to run one model as well as it can."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.frontends.pytorch.in_place import compile

Forward = Callable[[], Any]
Contender = Callable[[nn.Module, Tensor], Forward]
"""Takes a model of its own, already in the mode to be timed, and may change it."""

OURS, EAGER = "fuseline", "eager"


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


def _onnx_runtime(model: nn.Module, x: Tensor) -> Forward:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    # Its threads would otherwise go on spinning into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(_onnx(model, x), options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x.numpy()}
    return lambda: [torch.from_numpy(result) for result in session.run(None, feed)]


def _openvino(model: nn.Module, x: Tensor) -> Forward:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "CPU_DENORMALS_OPTIMIZATION": "YES",
    }
    request = core.compile_model(core.read_model(_onnx(model, x)), "CPU", settings).create_infer_request()
    return lambda: [
        torch.from_numpy(result)
        for result in request.infer([x.numpy()], share_inputs=True, share_outputs=True).values()
    ]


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
INFERENCE: dict[str, Contender] = TRAINING | {"onnxruntime": _onnx_runtime, "openvino": _openvino}
PEERS = tuple(name for name in INFERENCE if name != OURS)

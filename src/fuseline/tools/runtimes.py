"""The peers that run ONNX, each with its best settings."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fuseline.runtime.arrays import Array

Session = Callable[[Sequence[Array]], list[Any]]


def _onnx_runtime(model: bytes | str, threads: int) -> Session:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    # Its threads would otherwise go on spinning into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    return lambda arrays: list(session.run(None, dict(zip(names, arrays, strict=True))))


def _openvino(model: bytes | str, threads: int, precision: str = "f32") -> Session:
    import openvino

    core = openvino.Core()
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": precision,
        "PERFORMANCE_HINT": "LATENCY",
        "CPU_DENORMALS_OPTIMIZATION": "YES",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda arrays: list(request.infer(list(arrays), share_inputs=True, share_outputs=True).values())


RUNTIMES = {"onnxruntime": _onnx_runtime, "openvino": _openvino}
"""Each takes a model's bytes or path, and a number of threads."""
RUNTIMES_IN_BFLOAT16 = {"openvino": partial(_openvino, precision="bf16")}
"""That is its default where the CPU has it. ONNX Runtime has no such mode."""

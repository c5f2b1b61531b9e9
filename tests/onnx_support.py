"""Writing ONNX files, and comparing with ONNX Runtime."""

import warnings

import numpy
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper
from support import Ran

import fuseline
from fuseline.runtime.runner import recording


def random(*shape):
    return torch.randn(shape).numpy()


def model_of(nodes, inputs, weights=None, outputs=("y",), opset=20):
    """`inputs` and `weights` are arrays by name."""
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in inputs.items()
    ]
    stored = [numpy_helper.from_array(numpy.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", declared, list(map(helper.make_empty_tensor_value_info, outputs)), stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def export(module, inputs, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, path, **{"dynamo": False, "verbose": False} | options)
    return path


def assert_close(result, expected, tolerance=2e-5):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    difference = numpy.linalg.norm(result.astype(float) - expected)
    assert difference <= tolerance * numpy.linalg.norm(expected.astype(float))


def assert_as_onnx_runtime(model, inputs, fallbacks=(), tolerance=2e-5):
    """Checks the outputs, that a kernel ran, and that only `fallbacks` fell back."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    expected, loaded = onnxruntime.InferenceSession(source, options).run(None, inputs), fuseline.load(source)
    with warnings.catch_warnings(action="ignore"):
        results = loaded.run(None, inputs)
        with recording() as events:
            results += loaded.run(None, inputs)
    for result, wanted in zip(results, expected * 2, strict=True):
        assert_close(result, wanted, tolerance)
    ran = Ran(events)
    assert ran.kernels() and sorted(ran.fallbacks) == sorted(fallbacks), ran.fallbacks
    return ran

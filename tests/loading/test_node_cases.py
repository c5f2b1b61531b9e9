"""onnx's own tests of each operator that we lower."""

import copy
import warnings
from collections import defaultdict
from functools import cache

import numpy
import pytest
from onnx import numpy_helper
from onnx.backend.test.case import node as cases
from support import Ran

import fuseline
from fuseline.frontends.onnx.rules import RULES
from fuseline.runtime.runner import recording

pytestmark = pytest.mark.filterwarnings("ignore:.*reference implementation")

# They compute nothing themselves.
WITHOUT_KERNELS = {"Cast", "CastLike", "Dropout", "Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
# Every case of theirs is along an axis, or of a type, that has no kernel.
DECLINED = {"Gather", "Pow", "Tile"}


@cache
def cases_by_operator():
    found = defaultdict(list)
    with warnings.catch_warnings(action="ignore"), numpy.errstate(all="ignore"):
        for case in cases.collect_testcases(None):
            if len(case.model.graph.node) == 1 and all(v.type.HasField("tensor_type") for v in case.model.graph.input):
                found[case.model.graph.node[0].op_type].append(case)
    return found


def as_array(value):
    return numpy_helper.to_array(value) if hasattr(value, "data_type") else numpy.asarray(value)


def with_constants(model, inputs):
    """As exporters write them: shapes, scales and weights are no inputs."""
    model = copy.deepcopy(model)
    for declared, value in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(numpy_helper.from_array(value, declared.name))
    return model, inputs[:1]


@pytest.mark.parametrize("operator", sorted(RULES))
def test_each_case_passes_as_it_is_and_with_constant_inputs(operator):
    launched = 0
    for case in cases_by_operator()[operator]:
        inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
        for model, given in ((case.model, inputs), with_constants(case.model, inputs))[: len(inputs)]:
            loaded = fuseline.load(model.SerializeToString())
            with recording() as events:
                results = loaded.run(None, {port.name: x for port, x in zip(loaded.get_inputs(), given, strict=True)})
            launched += bool(Ran(events).kernels()) and not Ran(events).fallbacks
            for result, wanted in zip(results, expected, strict=True):
                assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype), case.name
                if wanted.dtype.kind in "OSU":
                    assert (result == wanted).all(), case.name
                else:
                    pair = result.astype(float), wanted.astype(float)
                    numpy.testing.assert_allclose(*pair, rtol=case.rtol, atol=case.atol, err_msg=case.name)
    assert launched or operator in WITHOUT_KERNELS | DECLINED

"""Operators on awkward sizes and in the forms that exporters write, against ONNX Runtime and float64."""

import numpy
import pytest
import torch
from hypothesis import assume, given, strategies
from onnx import TensorProto, helper
from onnx.helper import make_node as node
from onnx_support import assert_as_onnx_runtime, assert_close, export, model_of, random
from support import Function

import fuseline
from fuseline.ir.kernels import Correlate, Merge, Remap, Sweep

pytestmark = pytest.mark.filterwarnings("ignore:.*reference implementation")


def check(nodes, x, weights=None, fallbacks=(), **options):
    model = model_of(nodes, {"x": x}, weights, **options)
    ran = assert_as_onnx_runtime(model, {"x": x}, fallbacks)
    assert all(each.error < 2e-5 for each in fuseline.verify(fuseline.load(model.SerializeToString()), x).comparisons)
    return ran


def window(draw, axes, dilates):
    kernel = [draw.randint(1, 4) for _ in range(axes)]
    attributes = {"kernel_shape": kernel, "strides": [draw.randint(1, 3) for _ in range(axes)]}
    if draw.random() < 0.3:
        return attributes | {"auto_pad": draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    dilations = [draw.randint(1, 1 + dilates) for _ in range(axes)]
    return attributes | {"pads": [draw.randrange(taps) for taps in kernel * 2], "dilations": dilations}


@pytest.mark.parametrize("transposed", [False, True])
@given(strategies.randoms(use_true_random=True))
def test_convolutions_with_uneven_padding(transposed, draw):
    axes, groups = draw.randint(1, 3), draw.choice([1, 1, 2])
    attributes, inputs, outputs = window(draw, axes, True), draw.choice([1, 3, 17]), draw.choice([1, 5, 16])
    if transposed and "pads" in attributes:
        attributes["output_padding"] = [draw.randrange(stride) for stride in attributes["strides"]]
    # ONNX Runtime pads no output that comes out shorter than the standard says.
    assume(
        not transposed
        or "pads" in attributes
        or all(map(int.__ge__, attributes["kernel_shape"], attributes["strides"]))
    )
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    weights = {"w": random(*channels, *attributes["kernel_shape"]), "b": random(outputs * groups)}
    x = random(2, inputs * groups, *(draw.randint(7, 11) for _ in range(axes)))
    operator = "ConvTranspose" if transposed else "Conv"
    assert check([node(operator, ["x", "w", "b"], ["y"], group=groups, **attributes)], x, weights).kernels(Correlate)


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
@given(strategies.randoms(use_true_random=True))
def test_pools(operator, draw):
    axes = draw.randint(1, 3)
    attributes = window(draw, axes, operator == "MaxPool")
    assume("pads" in attributes or all(map(int.__ge__, attributes["kernel_shape"], attributes["strides"])))
    attributes["ceil_mode"] = draw.randint(0, "pads" in attributes)
    if operator == "AveragePool":
        attributes["count_include_pad"] = draw.randint(0, 1)
    x = random(2, draw.choice([1, 7, 17]), *(draw.randint(7, 11) for _ in range(axes)))
    check([node(operator, ["x"], ["y"], **attributes)], x, opset=22)


@given(strategies.randoms(use_true_random=True))
def test_resizing(draw):
    x = random(2, 3, *(draw.randint(2, 9) for _ in range(draw.randint(2, 3))))
    attributes = {
        "mode": draw.choice(["nearest", "linear"]),
        "nearest_mode": draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
        "coordinate_transformation_mode": draw.choice(
            ["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]
        ),
    }
    scales = numpy.float32([1, 1, *(draw.choice([0.5, 0.7, 1.5, 2, 2.3]) for _ in x.shape[2:])])
    sizes = numpy.int64([2, 3, *(draw.randint(1, 13) for _ in x.shape[2:])])
    inputs, weights = draw.choice([(["x", "", "s"], {"s": scales}), (["x", "", "", "s"], {"s": sizes})])
    check([node("Resize", inputs, ["y"], **attributes)], x, weights)


@pytest.mark.parametrize("operator", ["Erf", "Softplus", "Mish", "Selu", "Gelu", "HardSwish", "Tanh"])
def test_activations_keep_their_digits_near_zero_and_far_from_it(operator):
    x = numpy.float32([-1, 1])[:, None] * numpy.geomspace(
        1e-6, 2.5 if operator in ("Gelu", "HardSwish") else 30, 999, dtype="f"
    )
    model = fuseline.load(model_of([node(operator, ["x"], ["y"])], {"x": x}).SerializeToString())
    exact = numpy.log1p(numpy.exp(x.astype(float))) if operator == "Softplus" else model.compute_plainly([x], True)[0]
    numpy.testing.assert_allclose(model(x), exact, rtol=5e-5)


@pytest.mark.parametrize("back", ["constant", "shape"])
def test_spelled_out_group_norm_silu_and_gelu_fuse_at_any_size(back):
    nodes = [
        node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        node("Reshape", ["c", "groups"], ["g"]),
        node("InstanceNormalization", ["g", "ones", "zeros"], ["n"]),
        node("Shape", ["c"], ["shape"]),
        node("Reshape", ["n", back], ["r"]),
        node("Mul", ["r", "scale"], ["s"]),
        node("Sigmoid", ["s"], ["sigmoid"]),
        node("Mul", ["s", "sigmoid"], ["silu"]),
        node("Div", ["silu", "root"], ["d"]),
        node("Erf", ["d"], ["e"]),
        node("Add", ["e", "one"], ["a"]),
        node("Mul", ["silu", "a"], ["y"]),
    ]
    weights = {"w": random(12, 3, 3, 3), "groups": [0, 4, -1], "constant": [2, 12, 6, 9], "scale": random(12, 1, 1)}
    weights |= {
        "ones": numpy.ones(4, "f"),
        "zeros": numpy.zeros(4, "f"),
        "root": numpy.float32(1.414),
        "one": numpy.float32(1),
    }
    ran = check(nodes, x := random(2, 3, 6, 9), weights)
    assert len(ran.kernels(Merge)) == 1 and len([k for k in ran.kernels(Sweep) if max(k.extent) > 1]) == 1
    assert len(ran.kernels()) == len(ran.events)
    model = fuseline.load(model_of(nodes, {"x": x}, weights).SerializeToString())
    for other in (random(2, 3, 9, 6), random(1, 3, 5, 5)):
        exact = model_of(nodes, {"x": other}, weights | {"constant": [len(other), 12, *other.shape[2:]]})
        assert_close(model(other), fuseline.load(exact.SerializeToString()).compute_plainly([other], False)[0])


def test_channels_last_layers_between_convolutions():
    nodes = [
        node("Transpose", ["x"], ["first"], perm=[0, 3, 1, 2]),
        node("Conv", ["first", "w"], ["c"]),
        node("Transpose", ["c"], ["last"], perm=[0, 2, 3, 1]),
        node("MatMul", ["last", "m"], ["wide"]),
        node("Transpose", ["wide"], ["back"], perm=[0, 3, 1, 2]),
        node("Flatten", ["back"], ["flat"]),
        node("Gemm", ["flat", "g", "b"], ["y"], alpha=0.5),
    ]
    weights = {"w": random(7, 3, 3, 2), "m": random(7, 19), "g": random(19 * 4 * 8, 5), "b": random(5)}
    assert (
        len(check(nodes, random(2, 6, 9, 3), weights, outputs=["y", "back", "first", "last"]).kernels(Correlate)) == 3
    )


@pytest.mark.parametrize("axis", [1, 2, 3])
def test_softmax_before_opset_13_takes_all_later_axes(axis):
    check([node("Softmax", ["x"], ["y"], axis=axis)], random(2, 3, 4, 5), opset=11)


@pytest.mark.parametrize(("axis", "fallbacks"), [(0, ["Slice"]), (2, [])])
def test_going_backwards_from_before_the_first_takes_the_first(axis, fallbacks):
    nodes = [node("Tanh", ["x"], ["t"]), node("Slice", ["t", "far", "far", "axis", "back"], ["y"])]
    check(nodes, random(2, 3, 4), {"far": [-7], "axis": [axis], "back": [-1]}, fallbacks)


def test_powers_tiles_pads_slices_and_splits():
    nodes = [
        node("Pow", ["x", "three"], ["cube"]),
        node("Tile", ["cube", "repeats"], ["tiled"]),
        node("Pad", ["tiled", "pads", "three"], ["padded"]),
        node("Pad", ["padded", "edges"], ["wrapped"], mode="wrap"),
        node("Slice", ["wrapped", "starts", "ends", "axes", "steps"], ["cut"]),
        node("Split", ["cut"], ["y", "z"], axis=1, num_outputs=2),
    ]
    weights = {
        "three": numpy.float32(3),
        "repeats": [1, 3, 1, 1],
        "pads": [0, 2, -1, 0, 0, 1, 3, 2],
        "edges": [0, 0, 2, 1] * 2,
    }
    weights |= {"starts": [1, -2, 1], "ends": [99, -99, -1], "axes": [1, 2, -1], "steps": [1, -2, 3]}
    check(nodes, random(2, 5, 6, 7), weights, outputs=["y", "z"])


def test_what_has_no_kernel_or_no_fixed_shape_runs_in_the_reference():
    nodes = [
        node("Relu", ["x"], ["r"]),
        node("NonZero", ["r"], ["places"]),
        node("Cast", ["places"], ["numbers"], to=TensorProto.FLOAT),
        node("Sqrt", ["numbers"], ["y"]),
        node("Cos", ["r"], ["c"]),
        node("Exp", ["c"], ["z"]),
    ]
    ran = check(nodes, random(2, 3, 4), fallbacks=["NonZero", "Cast", "Sqrt", "Cos"], outputs=["y", "z"])
    assert "depends on the data" in ran.fallbacks["Sqrt"] and "no kernel" in ran.fallbacks["Cos"]


@pytest.mark.parametrize(("source", "fallbacks"), [("shape", []), ("r", ["Greater", "If", "Cast", "ReduceMax"])])
def test_a_branch_is_folded_if_it_hangs_on_shapes_alone(source, fallbacks):
    def branch(operator):
        result = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
        return helper.make_graph([node(operator, ["r"], ["inner"])], operator, [], [result])

    nodes = [
        node("Relu", ["x"], ["r"]),
        node("Shape", ["x"], ["shape"]),
        node("Cast", [source], ["whole"], to=TensorProto.INT64),
        node("ReduceMax", ["whole"], ["most"], keepdims=0),
        node("Greater", ["most", "four"], ["large"]),
        node("If", ["large"], ["y"], then_branch=branch("Exp"), else_branch=branch("Neg")),
    ]
    for x in (random(2, 3), 9 * random(2, 30)):
        check(nodes, x, {"four": 4}, fallbacks)


def test_other_dtypes_run_in_the_reference():
    nodes = [
        node("Relu", ["x"], ["r"]),
        node("Cast", ["r"], ["half"], to=TensorProto.FLOAT16),
        node("Conv", ["half", "w"], ["y"]),
    ]
    model = model_of(nodes, {"x": (x := random(1, 3, 9, 9))}, {"w": random(4, 3, 3, 3).astype("float16")})
    assert "float16" in assert_as_onnx_runtime(model, {"x": x}, ["Cast", "Conv"], tolerance=1e-3).fallbacks["Conv"]


@pytest.mark.parametrize("order", [0, 1])
def test_max_poolings_indices(order):
    pool = node(
        "MaxPool", ["r"], ["y", "z"], kernel_shape=[2, 3], strides=[2, 2], pads=[1, 0, 0, 1], storage_order=order
    )
    check([node("Relu", ["x"], ["r"]), pool], random(2, 3, 6, 7), fallbacks=["MaxPool"], outputs=["y", "z"])


def test_a_loop_without_a_condition_stacks_its_results_and_has_the_old_softmax():
    kinds = {"i": TensorProto.INT64, "c": TensorProto.BOOL, "d": TensorProto.BOOL}
    inputs, outputs = (
        [helper.make_tensor_value_info(n, kinds.get(n, TensorProto.FLOAT), [] if n in kinds else None) for n in names]
        for names in ("ica", "dbs")
    )
    steps = [node("Identity", ["c"], ["d"]), node("Add", ["a", "r"], ["b"]), node("Softmax", ["b"], ["s"])]
    loop = node("Loop", ["n", "", "x"], ["y", "z"], body=helper.make_graph(steps, "body", inputs, outputs))
    check([node("Relu", ["x"], ["r"]), loop], random(2, 3, 4), {"n": 3}, ["Loop"], outputs=["y", "z"], opset=11)


@pytest.mark.parametrize(("length", "activation", "message"), [(2, "Tanh", "several lengths"), (3, "Relu", "Relu")])
def test_a_recurrent_layer_that_the_reference_would_get_wrong_is_refused(length, activation, message):
    layer = node("RNN", ["x", "w", "r", "", "lengths"], ["y"], hidden_size=4, activations=[activation])
    weights = {"w": random(1, 4, 5), "r": random(1, 4, 4), "lengths": numpy.int32([3, length])}
    with pytest.raises(ValueError, match=message):
        fuseline.load(model_of([layer], {"x": (x := random(3, 2, 5))}, weights).SerializeToString())(x)


@pytest.mark.parametrize(("axis", "indices"), [(0, 1), (-1, -2), (2, 0), (2, [4, -1, 0, 0]), (1, [1, 2])])
def test_gather_with_constant_indices_copies_nothing_in_python(axis, indices):
    nodes = [node("Tanh", ["x"], ["a"]), node("Gather", ["a", "i"], ["b"], axis=axis), node("Exp", ["b"], ["y"])]
    check(nodes, random(2, 3, 5, 4), {"i": indices})


@pytest.mark.parametrize("shift", [1, 2])
def test_an_exported_roll_between_padding_and_cropping_is_one_kernel(shift, tmp_path):
    def forward(_, x):
        padded = torch.nn.functional.pad(x.tanh().permute(0, 2, 3, 1), (0, 0, 0, 2, 1, 0), value=2.0)
        return padded.roll((shift, -shift), (1, 2))[:, :5]

    x = torch.randn(2, 3, 6, 7)
    ran = assert_as_onnx_runtime(
        export(Function(forward), (x,), tmp_path / "m.onnx", input_names=["x"]), {"x": x.numpy()}
    )
    assert len(ran.kernels(Remap)) == 1

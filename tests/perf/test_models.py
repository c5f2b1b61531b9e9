from functools import partial

import numpy
import pytest

from fuseline import perf
from fuseline.perf.built_in import FAMILIES

SHAPES = {
    "convolution": ((2, 32, 24, 24, 24), (32, 32, 3, 3, 3)),
    "weight_gradient": ((2, 32, 64, 64), (64, 32, 3, 3)),
    "matrix_product": ((512, 512), (512, 512)),
    "norm": ((2, 32, 32, 32, 32), (32,)),
    "pointwise": ((2, 32, 32, 32, 32), (32, 1, 1, 1)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_time_follows_the_batch_and_the_threads_and_nothing_is_compiled(family, monkeypatch):
    monkeypatch.setattr("fuseline.codegen.cpu.generate.generate", None)
    one, four = (perf.model_of(family, threads=threads) for threads in (1, 4))
    (batch, *rest), other = SHAPES[family]
    time = one.execution_time_fn((batch, *rest), other)
    assert 3 < one.execution_time_fn((4 * batch, *rest), other) / time < 4.5
    assert 2 < time / four.execution_time_fn((batch, *rest), other) < 5
    assert 0 < one.model_accuracy < 1 and one.bandwidth_utilization > 0 and 0 < one.compute_utilization <= 1


def test_winograd_and_stride_are_priced_in(monkeypatch):
    def time(**geometry):
        return perf.model_of("convolution", padding=1, **geometry).execution_time_fn(*SHAPES["convolution"])

    fast, strided = time(), time(stride=2)
    monkeypatch.setenv("FUSELINE_DIRECT", "1")
    assert time() > 1.5 * fast and time() > 4 * strided


def seconds(family, *shapes, **options):
    return perf.model_of(family, **options).execution_time_fn(*shapes)


@pytest.mark.parametrize("family", FAMILIES)
def test_numpy_integers_count_as_pythons_and_do_not_overflow(family):
    x, other = SHAPES[family]
    options = {"stride": numpy.int8(1), "padding": numpy.zeros(len(x) - 2, int), "groups": numpy.uint8(1)}
    options = options if family in ("convolution", "weight_gradient") else {}
    ours = seconds(family, numpy.array(x, "int16"), list(map(numpy.int32, other)), threads=numpy.int64(2), **options)
    assert ours == seconds(family, x, other, threads=2)


@pytest.mark.parametrize("family", ["convolution", "weight_gradient"])
def test_groups_and_dilation_are_priced_in(family, monkeypatch):
    monkeypatch.setenv("FUSELINE_DIRECT", "1")
    dense, halves, depthwise = (seconds(family, (2, 128, 32, 32), (128, 128 // n, 3, 3), groups=n) for n in (1, 2, 128))
    assert 1.5 < dense / halves < 2.5 and halves > 3 * depthwise
    # A dilation of 8 leaves 16 × 16 outputs of 30 × 30.
    assert 2 < dense / seconds(family, (2, 128, 32, 32), (128, 128, 3, 3), dilation=8) < 4.5


@pytest.mark.parametrize(
    ("kernel", "options", "padding"),
    [((3, 5), {}, (1, 2)), ((3, 3), {"dilation": (2, 3)}, (2, 3)), ((3, 1), {"stride": 2}, (1, 0))],
)
def test_same_and_valid_padding_are_the_numbers_that_they_stand_for(kernel, options, padding):
    time = partial(seconds, "convolution", (1, 16, 15, 15), (16, 16, *kernel), **options)
    assert time(padding="same") == time(padding=padding) != time(padding="valid") == time()


def test_same_padding_may_be_uneven():
    time = partial(seconds, "convolution", (8, 64, 2), (64, 64, 4))
    assert time(padding="same") < time(padding=2)


def test_products_follow_the_rules_of_matmul():
    time = partial(seconds, "matrix_product")
    batched, shared = time((8, 256, 512), (8, 512, 256)), time((8, 256, 512), (512, 256))
    assert 6 < batched / time((256, 512), (512, 256)) <= 8 and shared <= batched
    assert shared == time((2048, 512), (512, 256)) == time((2, 4, 256, 512), (1, 512, 256))
    assert 3 < time((4, 1, 256, 512), (8, 512, 256)) / batched <= 4
    assert time((512,), (8, 512, 256)) == time((1, 512), (8, 512, 256))
    assert time((256, 512), (512,)) == time((256, 512), (512, 1))


@pytest.mark.parametrize(
    ("family", "options", "shapes", "message"),
    [
        ("conv", {}, None, "no family 'conv'; choose from convolution"),
        ("norm", {"stride": 2}, None, "norm has no stride"),
        ("norm", {"threads": 0}, None, "threads is 0"),
        ("norm", {}, ((2, 3, 4), (4,)), r"\(2, 3, 4\) and a weight \(4,\) do not fit"),
        ("convolution", {}, ((1, 3, 8, 8), (4, 2, 3, 3)), "do not fit"),
        ("convolution", {}, ((1, 3, 2, 2), (4, 3, 3, 3)), "larger than the padded input"),
        ("convolution", {"stride": (1, 2, 2)}, ((1, 3, 8, 8), (4, 3, 3, 3)), r"stride \(1, 2, 2\) needs 2 numbers"),
        ("matrix_product", {}, ((2, 3), (4, 5)), "do not fit"),
        ("matrix_product", {}, ((2, 3, 4), (3, 4, 5)), "leading axes that broadcast"),
        ("matrix_product", {}, ((), (4, 5)), "do not fit"),
        ("matrix_product", {"groups": 2}, None, "has no stride, padding, dilation or groups"),
        ("convolution", {"groups": 2}, ((1, 4, 8), (3, 2, 3)), "groups divides O"),
        ("convolution", {"groups": 0}, None, "groups is 0"),
        ("convolution", {"padding": "full"}, None, "padding is 'full'"),
        ("convolution", {"dilation": 1.5}, None, "dilation is 1.5"),
        ("convolution", {"dilation": 4}, ((1, 4, 8), (3, 4, 3)), "larger than the padded input"),
        ("pointwise", {}, ((2, 3.0), (1,)), "is not a shape"),
        ("pointwise", {}, ((2, 3), (4,)), "do not broadcast"),
        ("pointwise", {}, ((2, -3), (1,)), "is not a shape"),
    ],
)
def test_bad_questions_are_named(family, options, shapes, message):
    with pytest.raises(ValueError, match=message):
        perf.model_of(family, **options).execution_time_fn(*shapes)

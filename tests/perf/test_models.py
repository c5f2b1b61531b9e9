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
        ("pointwise", {}, ((2, 3), (4,)), "do not broadcast"),
        ("pointwise", {}, ((2, -3), (1,)), "is not a shape"),
    ],
)
def test_bad_questions_are_named(family, options, shapes, message):
    with pytest.raises(ValueError, match=message):
        perf.model_of(family, **options).execution_time_fn(*shapes)

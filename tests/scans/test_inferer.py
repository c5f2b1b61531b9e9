"""`sliding_window_inference`, against MONAI's."""

import numpy
import pytest
import torch
from hypothesis import given, settings, strategies
from onnx_support import export
from support import Ran, assert_close, import_monai
from torch import nn
from torch.nn import functional

import fuseline
from fuseline.ir.kernels import Remap
from fuseline.runtime.runner import recording
from fuseline.scans import sliding_window_inference

monai = import_monai()
monais = monai.inferers.sliding_window_inference


def network(axes, classes=5):
    """Its padding makes each voxel's answer depend on its window."""
    return getattr(nn, f"Conv{axes}d")(2, classes, 3, padding=1)


@settings(max_examples=60)
@given(strategies.randoms(use_true_random=False))
def test_logits_are_monais(random):
    axes = random.randint(1, 3)
    x = torch.randn(random.randint(1, 2), 2, *(random.randint(5, 14) for _ in range(axes)))
    sizes = random.choice([6, [random.choice([None, -1, 4, 7, 9]) for _ in range(axes)]])
    arguments = x, sizes, random.randint(1, 4), network(axes), random.choice([0, 0.25, 0.6, (0.5,) * axes])
    options = {
        "mode": random.choice(["constant", monai.utils.BlendMode.GAUSSIAN]),
        "sigma_scale": random.uniform(0.1, 0.4),
    }
    options |= random.choice(
        [{"cval": 2.0}, *({"padding_mode": each} for each in ("reflect", "replicate", "circular"))]
    )
    expected = monais(*arguments, **options).double()
    assert_close(sliding_window_inference(*arguments, **options), expected)
    on_arrays = x.numpy(), *arguments[1:3], lambda batch: arguments[3](torch.tensor(batch)), arguments[4]
    assert_close(torch.from_numpy(sliding_window_inference(*on_arrays, **options)), expected)


@pytest.mark.parametrize(
    ("shape", "classes", "batch", "layout"),
    [((2, 2, 9, 23, 5), 19, 3, torch.contiguous_format), ((1, 2, 13, 29), 300, 1, torch.channels_last)],
)
def test_streamed_labels_are_the_argmax(shape, classes, batch, layout):
    x, layer = torch.randn(shape), network(len(shape) - 2, classes)
    arguments = (
        8,
        batch,
        lambda window: layer(window.to(layer.weight.dtype)).contiguous(memory_format=layout),
        0.4,
        "gaussian",
    )
    with recording() as events:
        labels = sliding_window_inference(x, *arguments, labels=True)
    layer.double()
    logits = monais(x.double(), *arguments)
    assert Ran(events).kernels(Remap) and labels.shape == (shape[0], 1, *shape[2:])
    assert labels.dtype == (torch.uint8 if classes < 256 else torch.int32)
    assert (logits.amax(1, keepdim=True) - logits.gather(1, labels.long())).max() < 1e-5


def test_ties_go_to_the_first_channel_and_nans_are_refused():
    def labels(*logits):
        predictor = lambda window: window * 0 + numpy.float32(logits)[:, None]  # noqa: E731
        return sliding_window_inference(numpy.ones((1, 1, 9), "f4"), 4, 1, predictor, labels=True)

    assert (labels(-numpy.inf, 2, 2) == 1).all()
    with pytest.raises(ValueError, match="NaN"):
        labels(1, numpy.nan, 2)


def test_a_loaded_model_takes_arrays_and_tensors(tmp_path):
    layer, x = network(2), torch.randn(1, 2, 9, 13)
    model = fuseline.load(export(layer, (x[..., :8, :8],), tmp_path / "layer.onnx"))
    expected = monais(x, 8, 1, layer).double()
    assert_close(sliding_window_inference(x, 8, 1, model), expected)
    assert_close(torch.from_numpy(sliding_window_inference(x.numpy(), 8, 1, model)), expected)


def test_several_outputs_extra_arguments_metadata_and_gradients_are_as_monais():
    layer = network(2)
    x = monai.data.MetaTensor(torch.randn(2, 2, 20, 4), affine=torch.diag(torch.tensor([2.0, 3, 4, 1])))

    def predictor(window, places, *, shift):
        fine = layer(window) + shift + torch.tensor([place[2].start for place in places]).view(-1, 1, 1, 1)
        return {"fine": fine * 1, "coarse": functional.avg_pool2d(fine, 2)}

    options = {"mode": "gaussian", "with_coord": True, "shift": 3}
    ours = sliding_window_inference(x, 8, 3, predictor, **options)
    for name in ("fine", "coarse"):
        theirs = monais(x, 8, 3, lambda *given, name=name, **more: predictor(*given, **more)[name], **options)
        assert_close(ours[name].as_tensor(), theirs.as_tensor().double())
        assert torch.equal(ours[name].affine, x.affine)
        gradients = (
            torch.autograd.grad(y.square().sum(), layer.weight, retain_graph=True)[0] for y in (ours[name], theirs)
        )
        assert_close(next(gradients), next(gradients).double())
    pair = sliding_window_inference(x, 8, 1, lambda window: [window, -window])
    assert isinstance(pair, tuple) and torch.allclose(pair[1], -x)


@pytest.mark.parametrize(
    "options",
    [{"roi_weight_map": torch.arange(1.0, 65).view(8, 8)}, {"process_fn": lambda y, _, w: (y, w)}, {"buffer_steps": 1}],
)
def test_monais_rarer_options_work(options):
    arguments = torch.randn(1, 2, 11, 17), 8, 2, network(2)
    assert_close(sliding_window_inference(*arguments, **options), monais(*arguments, **options).double())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roi_size": (4, 4, 4)}, "2 spatial axes"),
        ({"overlap": 1}, "overlap is 1"),
        ({"sw_batch_size": 0}, "sw_batch_size is 0"),
        ({"mode": "bell"}, "'bell'; choose one of"),
        ({"predictor": lambda window: window[0]}, r"shape \(1, 4, 4\)"),
        ({"labels": True}, "at least two channels"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        usual = {"inputs": torch.ones(1, 1, 6, 6), "roi_size": 4, "sw_batch_size": 1, "predictor": torch.neg}
        sliding_window_inference(**usual | options)

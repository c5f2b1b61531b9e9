import copy
import io

import pytest
import torch
from torch import nn

from fuseline import concepts, record
from fuseline.concepts import Binary, Categorical, ConceptWhitening, Continuous, Ordinal, Plate

CHANNELS, NAMES = 6, ["round", "dark", "large"]
CONVOLUTIONS = {0: lambda a, b, _: nn.Linear(a, b), 2: nn.Conv2d, 3: nn.Conv3d}


def scenes(rows, axes=0):
    """Eight correlated channels far from zero, in which each concept has a direction that is no channel."""
    mixing = torch.eye(8) + 0.5 * torch.rand(8, 8, generator=torch.Generator().manual_seed(1))
    present = torch.rand(rows, 3) < 0.5
    sources = torch.randn(rows, *(3, 4, 5)[:axes], 8)
    sources[..., :3] = 0.15 * sources[..., :3] + present.view(rows, *[1] * axes, 3)
    sources[..., 6:] = 0
    return 10 + (sources @ mixing).movedim(-1, 1), dict(zip(NAMES, present.T, strict=True))


def backbone(axes):
    first = CONVOLUTIONS[axes](8, CHANNELS, 1)
    return nn.Sequential(first, ConceptWhitening(CHANNELS, NAMES), nn.ReLU(inplace=True))


def covariance(x):
    return x.detach().double().transpose(0, 1).flatten(1).cov(correction=0)


def assert_white(x, tolerance):
    torch.testing.assert_close(covariance(x), torch.eye(x.shape[1]).double(), atol=tolerance, rtol=0)
    assert x.transpose(0, 1).flatten(1).mean(1).abs().max() < tolerance


def auc(scores, present):
    return (scores[present].unsqueeze(1) > scores[~present]).double().mean()


def aligned(axes):
    model, (x, labels) = backbone(axes), scenes(2000 if axes == 0 else 600, axes)
    model[1].measure(x, model=model)
    model[1].align(x, labels, model=model)
    return model


@pytest.mark.parametrize("axes", [0, 2, 3])
def test_axes_are_decorrelated_and_each_detects_its_own_concept_alone(axes):
    model, (x, labels) = aligned(axes).eval(), scenes(2000, axes)
    assert (covariance(model[0](x)).triu(1).abs() > 0.05).any()
    # Two samples of this size differ by that much.
    assert_white(model[:2](x), 0.15)
    scores = model[1].scores(x, model=model)
    for name in NAMES:
        assert auc(scores[name], labels[name]) > 0.99
        assert all(abs(auc(scores[name], labels[other]) - 0.5) < 0.1 for other in NAMES if other != name)
    assert_white(model[:2].train()(x), 0.01)


@pytest.mark.parametrize("axes", [2, 3])
def test_axes_detect_their_concepts_in_a_concept_model_that_trains(axes):
    layer = ConceptWhitening(CHANNELS, NAMES)
    pool = {2: nn.AdaptiveAvgPool2d, 3: nn.AdaptiveAvgPool3d}[axes](1)
    layers = nn.Sequential(CONVOLUTIONS[axes](8, CHANNELS, 2), layer, nn.ReLU(), pool, nn.Flatten())
    model, (x, labels) = concepts.ConceptBottleneck(layers, CHANNELS, NAMES, "task"), scenes(512, axes)
    labels["task"] = labels["round"] & labels["dark"]
    optimizer, before = torch.optim.Adam(model.parameters(), 0.05), layers[0].weight.clone()
    layer.measure(x, model=model)
    for _ in range(8):
        layer.align(x, labels, model=model)
        for rows in torch.randperm(512).split(64):
            optimizer.zero_grad()
            model.loss(x[rows], {name: column[rows] for name, column in labels.items()}).backward()
            optimizer.step()
        layer.measure(x, model=model)
    assert all(module.training for module in model.modules()) and not torch.allclose(before, layers[0].weight)
    maps = layer.scores(x, model=model, maps=True)
    assert maps["dark"].shape == (512, *(2, 3, 4)[:axes])
    assert_white(torch.stack(list(maps.values()), 1), 0.01)
    x, labels = scenes(500, axes)
    assert min(auc(score, labels[name]) for name, score in layer.scores(x, model=model).items()) > 0.99
    assert min(score.auc for score in concepts.score(model.eval()(x), labels).values()) > 0.95


@pytest.mark.parametrize("momentum", [0.1, None])
def test_training_keeps_the_statistics_for_evaluation_which_changes_nothing(momentum):
    layer, x = ConceptWhitening(CHANNELS, NAMES, momentum=momentum), scenes(2000, 2)[0][:, :CHANNELS]
    for batch in x.split(100):
        layer(batch)
    before = copy.deepcopy(dict(layer.named_buffers()))
    assert_white(layer.eval()(x), 0.1)
    torch.testing.assert_close(layer(x[:1]), layer(x)[:1])
    torch.testing.assert_close(dict(layer.named_buffers()), before, atol=0, rtol=0)


def test_scores_are_the_first_channels_before_weight_and_bias():
    model, (x, _) = aligned(2).eval(), scenes(70, 2)
    with torch.no_grad():
        model[1].weight.fill_(2), model[1].bias.fill_(3)
    maps, means = model[1].scores(model[0](x), maps=True), model[1].scores(x, model=model)
    torch.testing.assert_close(2 * torch.stack(list(maps.values()), 1) + 3, model[:2](x)[:, :3], atol=1e-4, rtol=0)
    torch.testing.assert_close(means["dark"], maps["dark"].mean((1, 2)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("white", [False, True])
def test_gradients_match_finite_differences_also_where_eigenvalues_are_equal(white):
    x = torch.cat([torch.eye(3), -torch.eye(3)]) if white else torch.randn(4, 3, 2)
    assert torch.autograd.gradcheck(ConceptWhitening(3, "a").double(), x.double().requires_grad_())


def test_dead_and_repeated_channels_give_finite_values_and_gradients():
    x = torch.randn(50, 2)
    x = torch.cat([x, x, torch.zeros(50, 1)], 1).requires_grad_()
    y = ConceptWhitening(5, "a")(x)
    y.pow(3).sum().backward()
    assert y.abs().max() < 5 and x.grad.isfinite().all()


def test_autocast_leaves_the_axes_decorrelated():
    model, (x, _) = backbone(2)[:2], scenes(100, 2)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    assert_white(y.float(), 0.01)


def test_ordinal_continuous_and_plate_concepts_align_from_labels_with_gaps():
    sources = torch.randn(3000, 5)
    x = sources @ (torch.eye(5) + torch.rand(5, 5))
    variables = [Ordinal("grade", ["low", "mid", "high"]), Continuous("size"), Plate("marks", ["a", "b"])]
    gaps = torch.rand(3, 3000) < 0.3
    labels = {
        "grade": torch.bucketize(sources[:, 0].contiguous(), torch.tensor([-0.5, 0.5])).masked_fill(gaps[0], -1),
        "size": (50 + 9 * sources[:, 1]).masked_fill(gaps[1], torch.nan),
        "marks": (sources[:, 2:4] > 0).long().masked_fill(gaps[2].unsqueeze(1), -1),
    }
    layer = ConceptWhitening(5, variables)
    layer.measure(x)
    layer.align(x, labels)
    scores = layer.scores(x)
    assert list(scores) == ["grade", "size", "a", "b"]
    for score, source in zip(scores.values(), sources.T, strict=False):
        assert torch.stack([score, source]).corrcoef()[0, 1] > 0.99


def test_aligning_again_to_the_same_rows_moves_no_axis():
    model, (x, labels) = aligned(0).eval(), scenes(200)
    model[1].align(x, labels, model=model)
    before = model[1].rotation.clone()
    model[1].align(x, labels, model=model)
    torch.testing.assert_close(model[1].rotation, before)


@pytest.mark.parametrize("axes", [2, 3])
def test_a_state_dict_and_a_record_bring_back_the_axes(axes, tmp_path):
    model, (x, _), file = aligned(axes).eval(), scenes(9, axes), io.BytesIO()
    torch.save(model.state_dict(), file)
    record.save(tmp_path / "model.safetensors", model=model)
    copies = [backbone(axes).eval(), backbone(axes).eval()]
    copies[0].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    record.load(tmp_path / "model.safetensors", model=copies[1])
    for loaded in copies:
        assert torch.equal(loaded(x), model(x))
        torch.testing.assert_close(loaded[1].scores(x, model=loaded), model[1].scores(x, model=model), atol=0, rtol=0)
    with pytest.raises(ValueError, match="the saved axes are 'round', 'dark', 'large'"):
        ConceptWhitening(CHANNELS, NAMES[::-1]).load_state_dict(model[1].state_dict())


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((2, NAMES), {}, ValueError, "3 concepts need as many channels, not 2"),
        ((4, ["a", Binary("a")]), {}, ValueError, "stand twice: 'a'"),
        ((4, Categorical("hue", ["red", "green"])), {}, TypeError, "'hue' is Categorical"),
        ((4, "a"), {"momentum": 2}, ValueError, "momentum.*not 2"),
        ((4, "a"), {"eps": 0}, ValueError, "eps"),
    ],
)
def test_bad_layers_are_refused(arguments, options, error, message):
    with pytest.raises(error, match=message):
        ConceptWhitening(*arguments, **options)


def test_bad_calls_are_refused_and_leave_the_layer_as_it_was():
    model, (x, labels) = backbone(0), scenes(100)
    layer = model[1]
    with pytest.raises(ValueError, match="call measure first"):
        layer.align(x, labels, model=model)
    model(x)
    before = copy.deepcopy(dict(layer.named_buffers()))
    for message, call in {
        "call align first": lambda: layer.scores(x, model=model),
        r"\[rows, 6, ...\].*\[64, 8\].*model=": lambda: layer.align(x, labels),
        "must call this layer once": lambda: layer.align(x, labels, model=backbone(0)),
        "x has 50 rows but the labels have 100": lambda: layer.align(x[:50], labels, model=model),
        "no row has a label for 'dark'": lambda: layer.align(x, labels | {"dark": None}, model=model),
        "labels of 'dark' are the same": lambda: layer.align(x, labels | {"dark": ["no"] * 100}, model=model),
        "'round' give this layer NaN": lambda: layer.align(x * torch.nan, labels, model=model),
        "6 channels cannot be decorrelated from 5 values": lambda: model(x[:5]),
        "from 0 values": lambda: layer.measure(x[:0], model=model),
        "NaN or infinity": lambda: model(x * torch.nan),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    torch.testing.assert_close(dict(layer.named_buffers()), before, atol=0, rtol=0)
    with pytest.raises(TypeError, match="keep this layer in float32"):
        model.bfloat16()(x.bfloat16())

"""Pictures of 2×6 pixels. The first line holds a bar with a place and a brightness, and the second an unnamed shade."""

import copy
import functools
import math
import pickle

import pytest
import torch
from torch import distributions, nn
from torch.nn import functional
from torch.testing import assert_close

from fuseline import concepts, record
from fuseline.concepts import (
    Annealing,
    Binary,
    Categorical,
    ConceptBottleneckVAE,
    ConditionalVAE,
    Continuous,
    MultivariateNormal,
    Ordinal,
    Plate,
)

BARS = [Binary("bright"), Categorical("place", ["left", "middle", "right"])]
MIXED = [Plate("marks", ["u", "v"]), Ordinal("grade", list("abc")), Continuous("mass"), MultivariateNormal("spot", 2)]

pytestmark = pytest.mark.parametrize("kind", [ConditionalVAE, ConceptBottleneckVAE])


def pictures(rows):
    """Nine in ten bars on the left are bright, and one in ten of the others."""
    place = torch.multinomial(torch.tensor([2.0, 1, 1]), rows, replacement=True)
    bright = ((place == 0) ^ (torch.rand(rows) < 0.1)).long()
    bar = functional.one_hot(place, 3).repeat_interleave(2, 1) * (1.0 + bright[:, None])
    x = torch.stack([bar, (2 * torch.rand(rows, 1) - 1).expand(rows, 6)], 1)
    return x + 0.05 * torch.randn_like(x), {"bright": bright, "place": place}


def measure(x):
    """From the pixels alone, with no part of a model."""
    height, place = x[:, 0].view(-1, 3, 2).mean(-1).max(1)
    return {"bright": (height > 1.5).long(), "place": place, "shade": x[:, 1].mean(1)}


def agreement(x, wanted):
    return min((measure(x)[name] == states).float().mean().item() for name, states in wanted.items())


def build(kind, variables=BARS, width=4, **options):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(12, 32), nn.ReLU())
    decoder = nn.Sequential(nn.Linear(2 + width, 32), nn.ReLU(), nn.Linear(32, 12), nn.Unflatten(1, (2, 6)))
    return kind(backbone, 32, variables, decoder, 12, **{"latent": 2} | options)


@functools.cache
def trained(kind, missing):
    torch.manual_seed(0)
    model = build(kind)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 0.03 * min(1, 2 - step / 100)
        x, labels = pictures(128)
        optimizer.zero_grad()
        model.loss(x, {name: v.masked_fill(torch.rand(128) < missing, -1) for name, v in labels.items()}).backward()
        optimizer.step()
    return model.eval()


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


def mixed_labels():
    return {
        "marks": torch.tensor([[0, 1], [-1, 1], [1, -1]]),
        "grade": ["a", None, "c"],
        "mass": [0.5, 1.0, None],
        "spot": [None, [1.0, 2.0], [0.0, 0.5]],
    }


@pytest.mark.parametrize("missing", [0, 0.5])
def test_setting_a_concept_changes_it_and_nothing_else(kind, missing):
    model = trained(kind, missing)
    x, labels = seeded(pictures, 600)
    wanted = {"bright": torch.randint(2, (600,)), "place": torch.randint(3, (600,))}
    made = seeded(model.generate, 600, wanted)
    assert agreement(made, wanted) > 0.95
    shade, free = measure(made)["shade"], measure(seeded(model.generate, 600))["shade"]
    assert shade.std() > 0.4 and (shade - free).abs().mean() < 0.15
    for name, states in wanted.items():
        changed = model.reconstruct(x, {name: states})
        assert agreement(changed, labels | {name: states}) > 0.95
        assert (measure(changed)["shade"] - measure(x)["shade"]).abs().mean() < 0.15
    assert min(result.accuracy for result in concepts.score(model(x), labels).values()) > 0.99


def test_only_the_bottleneck_learns_which_concepts_go_together(kind):
    made = measure(seeded(trained(kind, 0).generate, 4000))
    left, bright = made["place"] == 0, made["bright"].float()
    assert left.float().mean() == pytest.approx(0.5, abs=0.07)
    lead = bright[left].mean() - bright[~left].mean()
    # The lead is 0.8 in the data, and the bound favours a weaker one. Its standard error here is 0.016.
    assert lead > 0.25 if kind is ConceptBottleneckVAE else lead.abs() < 0.1


def test_the_loss_is_the_labels_and_the_bound_for_each_pixel(kind):
    model = build(kind, ["bright"], 1, samples=20_000, deviation=0.7, concept_weight=3).double()
    x, bright = torch.randn(2, 2, 6).double(), torch.tensor([[0.0], [1.0]]).double()
    read, standard = model(x, do={"bright": bright}), distributions.Normal(0, 1)
    drawn = {name: read.distribution(name).base_dist.sample((20_000,)) for name in model.tasks}
    means = model.decoder(torch.cat([drawn["latent"], bright.expand(20_000, 2, 1)], -1).flatten(0, 1))
    bound = distributions.Normal(means.view(-1, 2, 12), 0.7).log_prob(x.flatten(1)).sum(-1)
    logits = model.generator.node("bright").conditional(*[drawn[name] for name in model.tasks[1:]])
    bound = bound + distributions.Bernoulli(logits=logits).log_prob(bright)[..., 0]
    for name in model.tasks:
        bound = bound - distributions.kl_divergence(read.distribution(name).base_dist, standard).sum(-1)
    expected = 3 * functional.binary_cross_entropy(model(x)["bright"][:, 1:], bright) - bound.mean() / 12
    assert_close(model.loss(x, {"bright": ["no", "yes"]}), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("options", [{}, {"temperature": None, "samples": 3}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_all_kinds_of_concept_with_missing_labels(kind, options, dtype):
    model, x, runs = build(kind, MIXED, 7, **options).to(dtype), pictures(3)[0].to(dtype), []
    with model.backbone.register_forward_hook(lambda *_: runs.append(1)):
        model.loss(x, mixed_labels()).backward()
    assert runs == [1] and all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())
    for made in (model.generate(3, mixed_labels()), model.reconstruct(x, mixed_labels())):
        assert made.shape == x.shape and made.dtype == dtype and made.isfinite().all()


def test_the_decoder_gets_the_latent_vector_and_then_the_concepts(kind):
    model, x = build(kind, MIXED, 7), pictures(1)[0]
    do = {"latent": [5.0, 6.0], "u": "yes", "v": "no", "grade": "b", "mass": 7.0, "spot": [8.0, 9.0]}
    expected = model.decoder(torch.tensor([[5.0, 6, 1, 0, 1, 0, 7, 8, 9]]))
    assert_close((model.generate(1, do), model.reconstruct(x, do)), (expected, expected))


def test_labels_for_a_plate_and_for_its_members_give_one_loss(kind):
    model, x = build(kind, MIXED, 7), pictures(3)[0]
    apart = mixed_labels() | {"marks": None, "u": ["no", None, "yes"], "v": ["yes", "yes", None]}
    assert_close(seeded(model.loss, x, apart), seeded(model.loss, x, mixed_labels()))


def test_several_batch_axes(kind):
    model, (x, labels) = build(kind), pictures(6)
    folded = {name: states.view(2, 3) for name, states in labels.items()}
    assert_close(seeded(model.loss, x.view(2, 3, 2, 6), folded, batch_axes=2), seeded(model.loss, x, labels))


def test_one_input_or_draw_serves_many_settings(kind):
    model, x, places = build(kind), pictures(1)[0], ["left", None, "right"]
    for make in (functools.partial(model.reconstruct, x), functools.partial(seeded, model.generate, 1)):
        assert_close(make({"place": places}), torch.cat([make({"place": place}) for place in places]))
    labelled = [model.reconstruct(x, labels={"place": place}) for place in places]
    assert_close(model.reconstruct(x, labels={"place": places}), torch.cat(labelled))


def test_labels_change_what_is_read_and_do_does_not(kind):
    model, x, do = build(kind), pictures(2)[0], {"bright": "yes", "place": "left"}
    labels = {"bright": "no", "place": "right"}
    latent = model(x, do=labels)["latent"]
    assert_close(model.reconstruct(x, do, labels=labels), model.generate(2, do | {"latent": latent}))
    assert not torch.allclose(latent, model(x, do=do)["latent"])


def test_generating_leaves_the_mode_and_the_running_statistics(kind):
    model = kind(nn.BatchNorm1d(3), 3, "bright", nn.BatchNorm1d(3), 3, latent=2)
    model.generate(4), model.reconstruct(torch.randn(4, 3))
    assert model.decoder.training and model.decoder.num_batches_tracked == model.backbone.num_batches_tracked == 0


def test_a_model_and_its_step_survive_copies_and_a_record(kind, tmp_path):
    model, fresh, (x, labels) = build(kind), build(kind), pictures(4)
    model.engine.temperature = Annealing(1, 0.1, 10)
    model.loss(x, labels)
    record.save(tmp_path / "model.safetensors", model=model)
    record.load(tmp_path / "model.safetensors", model=fresh)
    for other in (fresh, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert other.engine.step == 1 and other.engine.guide.node("place") is other.network.node("place")
        assert torch.equal(seeded(other.generate, 4), seeded(model.generate, 4))
        assert torch.equal(other.reconstruct(x), model.reconstruct(x))


def test_bad_input_is_named(kind):
    model, (x, labels) = build(kind), pictures(4)
    for call, message in [
        (lambda: build(kind, deviation=math.inf), "above zero, such as 0.3, not inf"),
        (lambda: build(kind, latent=0), "size of 'latent' is a whole number above zero, not 0"),
        (lambda: build(kind, ["code"], 1), "stand twice: 'code'"),
        (lambda: kind(nn.Identity(), 3, "a", nn.Linear, 3), "decoder is an nn.Module"),
        (lambda: kind(nn.Flatten(), 12, BARS, nn.Identity(), 12).loss(x, labels), r"\[4, 20\].*pixels=12"),
        (lambda: kind(nn.Flatten(), 12, BARS, nn.Identity(), 20).loss(x, labels), r"20 numbers a row.*\[4, 2, 6\]"),
        (lambda: model(None, {"features": model.encode(x)}, labels=labels), "x cannot be None"),
        (lambda: model.generate(0), "rows must be a whole number above zero"),
        (lambda: model.generate(3, labels), "do has 4 rows, but 3"),
        (lambda: model.reconstruct(x[:3], labels), "do has 4 rows, but 3"),
        (lambda: model.generate(4, {"pixels": x}), "do cannot set 'pixels' here; set concepts or 'latent'"),
        (lambda: model.generate(1, {"plaec": "left"}), "did you mean 'place'"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()

"""Matching a file to what it is loaded into, and leaving that alone when it fails."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

from fuseline import record
from fuseline.record import container, transaction


def layers(**sizes):
    return nn.ModuleDict({name: nn.Linear(2, size) for name, size in sizes.items()})


def trained(model, groups=None):
    optimizer = optim.Adam(groups or model.parameters())
    sum((parameter * torch.randn_like(parameter)).sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def test_all_mismatches_are_listed_together(path, assert_identical):
    record.save(path, *trained(layers(body=2, head=3, old=1)))
    model, optimizer = trained(layers(body=2, head=5, new=1))
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    with pytest.raises(record.RecordError) as error:
        record.load(path, model, optimizer)
    for line in [
        "missing: new.weight, new.bias\n",
        "unexpected: old.weight, old.bias\n",
        "misshapen: head.weight (the file has [3, 2], the model [5, 2]), head.bias",
        "misshapen in the optimizer's record: head.weight.exp_avg",
    ]:
        assert line in str(error.value)
    assert_identical((model.state_dict(), optimizer.state_dict()), before)


@pytest.mark.parametrize("rename", [{"body": "trunk"}, {"body.": "trunk."}, lambda key: key.replace("body.", "trunk.")])
def test_fine_tuning_takes_what_fits(path, assert_identical, rename):
    source, source_optimizer = trained(layers(body=2, body2=2, head=3))
    record.save(path, source, source_optimizer)
    model = layers(head=5, trunk=2, body2=2)
    optimizer, head = optim.Adam(model.parameters()), model.head.weight.clone()
    with pytest.warns(record.RecordWarning, match="misshapen: head.weight") as caught:
        record.load(path, model, optimizer, strict=False, rename=rename)
    assert caught[0].filename == __file__
    assert torch.equal(model.trunk.weight, source.body.weight) and torch.equal(model.body2.bias, source.body2.bias)
    assert torch.equal(model.head.weight, head) and model.head.weight not in optimizer.state
    assert_identical(optimizer.state[model.trunk.weight], source_optimizer.state[source.body.weight])


def test_renaming_drops_and_never_merges(path):
    record.save(path, source := layers(a=2, b=2))
    record.load(path, layer := nn.Linear(2, 2), rename={"a": None, "b": ""})
    assert torch.equal(layer.weight, source.b.weight)
    with pytest.raises(record.RecordError, match=r"both a\.weight, b\.weight into b\.weight"):
        record.load(path, source, rename={"a": "b"})


def test_groups_follow_their_parameters(path):
    def groups(model, **rates):
        return [{"params": model[name].parameters(), "lr": rate} for name, rate in rates.items()]

    source, model = layers(a=2, b=2), layers(a=2, b=2)
    _, saved = trained(source, groups(source, a=0.1, b=0.2))
    record.save(path, source, saved, optim.lr_scheduler.StepLR(saved, 1))
    record.load(path, model, optimizer := optim.Adam(groups(model, b=1, a=1)))
    assert [group["lr"] for group in optimizer.param_groups] == [0.2, 0.1]
    assert torch.equal(optimizer.state[model.a.bias]["exp_avg"], saved.state[source.a.bias]["exp_avg"])
    for arguments in [(optim.Adam(model.parameters()),), (optimizer, optim.lr_scheduler.StepLR(optimizer, 1))]:
        with pytest.raises(record.RecordError, match="grouped otherwise"):
            record.load(path, model, *arguments)


def test_an_optimizer_without_its_model_goes_by_order(new_run, path, assert_identical):
    run, resumed = new_run().train(1), new_run(1)
    record.save(path, optimizer=run.optimizer)
    record.load(path, optimizer=resumed.optimizer)
    assert_identical(resumed.optimizer.state_dict(), run.optimizer.state_dict())
    with pytest.raises(record.RecordError, match="holds no model"):
        record.load(path, resumed.model)


def test_another_kind_of_optimizer_or_scheduler_is_refused(new_run, path):
    record.save(path, **new_run(scheduler=optim.lr_scheduler.LinearLR).train(1).parts)
    run = new_run(1, optim.AdamW, optim.lr_scheduler.ConstantLR)
    with pytest.raises(record.RecordError, match=r"has LinearLR, you gave ConstantLR.*has Adam, you gave AdamW"):
        record.load(path, **run.parts)


class Labelled(nn.Linear):
    def __init__(self, *labels):
        super().__init__(2, 2)
        self.labels = list(labels)

    def get_extra_state(self):
        return {"labels": self.labels, "shape": (2, 2)}

    def set_extra_state(self, state):
        if len(state["labels"]) != len(self.labels) or state["shape"] != (2, 2):
            raise ValueError("other labels")
        self.labels[:] = state["labels"]


def test_extra_state_round_trips_or_fails_with_nothing_changed(path, assert_identical):
    record.save(path, nn.Sequential(Labelled("yes"), Labelled("low", "high")))
    record.load(path, model := nn.Sequential(Labelled("a"), Labelled("b", "c")))
    assert [layer.labels for layer in model] == [["yes"], ["low", "high"]]

    model = nn.Sequential(Labelled("a"), Labelled("b"))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="other labels"):
        record.load(path, model)
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("failing", ["model", "optimizer"])
def test_a_hook_that_fails_changes_nothing(new_run, path, failing):
    def meddle(module, keys):
        module.weight.data.mul_(2)
        module.bias = nn.Parameter(module.bias + 1)

    def fail(*arguments):
        raise KeyError("from the hook")

    build = partial(new_run, scheduler=partial(optim.lr_scheduler.StepLR, step_size=1))
    record.save(path, **build().train(2).parts)
    run = build(1).train(1)
    run.model[1].eps = 0.5
    run.model[0].register_load_state_dict_post_hook(meddle)
    run.parts[failing].register_load_state_dict_post_hook(fail)
    before, random_state = run.snapshot(), torch.get_rng_state()
    with pytest.raises(KeyError, match="from the hook"):
        record.load(path, **run.parts)
    run.assert_is(before)
    assert run.model[1].eps == 0.5 and torch.equal(torch.get_rng_state(), random_state)


def test_hooks_run_once_and_see_the_loaded_values(path):
    def migrate(module, state, prefix, *rest):
        state["weight"] = state.pop("kernel").neg_()

    record.save(path, source := nn.ParameterDict({"kernel": torch.randn(64, 64), "bias": torch.randn(64)}))
    layer, seen = nn.Linear(64, 64), []
    layer.register_load_state_dict_pre_hook(migrate)
    layer.register_load_state_dict_post_hook(lambda module, keys: seen.append(module.bias.tolist()))
    record.load(path, layer)
    assert torch.equal(layer.weight, -source.kernel) and seen == [source.bias.tolist()]


def test_nothing_is_filled_or_backed_up_before_all_is_accepted(new_run, path, monkeypatch):
    record.save(path, **new_run().train(1).parts)
    run, filled = new_run(1, scheduler=None).train(1), []
    run.model.append(nn.Linear(1, 1))
    monkeypatch.setattr(transaction, "fill", lambda *tensors: filled.append(tensors))
    with pytest.raises(record.RecordError, match="missing"):
        record.load(path, **run.parts)
    assert filled == []


def test_autograd_sees_that_the_weights_have_changed(path):
    record.save(path, nn.Linear(2, 2))
    loss = (layer := nn.Linear(2, 2)).weight.square().sum()
    record.load(path, layer)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = nn.Linear(2, 2)
    record.load(path, frozen)
    assert torch.equal(frozen.weight, layer.weight)


def test_an_interrupted_load_is_finished_first(new_run, path, monkeypatch):
    def interrupt(*tensors):
        monkeypatch.undo()
        raise KeyboardInterrupt

    run, resumed = new_run().train(1), new_run(1)
    record.save(path, **run.parts)
    monkeypatch.setattr(transaction, "fill", interrupt)
    with pytest.raises(KeyboardInterrupt):
        record.load(path, **resumed.parts)
    resumed.assert_is(run.snapshot())


def test_lazy_and_parametrized_modules_load_and_meta_ones_are_refused(path, assert_identical):
    normalized = nn.utils.parametrizations.weight_norm
    record.save(path, source := nn.Sequential(nn.Linear(2, 3), normalized(nn.Linear(3, 3)), nn.LSTM(3, 2)))
    record.load(path, model := nn.Sequential(nn.LazyLinear(3), normalized(nn.Linear(3, 3)), nn.LSTM(3, 2)))
    assert_identical(model.state_dict(), source.state_dict())
    with pytest.raises(record.RecordError, match="to_empty"):
        record.load(path, source.to("meta"))


def test_a_module_is_told_the_version_that_was_saved(path):
    newer, seen = type("Newer", (nn.Linear,), {"_version": 7})(1, 1), []
    newer.register_load_state_dict_pre_hook(lambda module, state, prefix, metadata, *rest: seen.append(metadata))
    for source in (nn.Linear(1, 1), newer):
        record.save(path, source)
        record.load(path, newer)
    assert seen == [{"version": 1}, {"version": 7}]


def test_tensors_can_still_be_resized_after_saving_and_loading(path):
    """Quantization's observers do that to their buffers."""
    source, model = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    record.save(path, source)
    record.load(path, model)
    assert source.running_mean.resize_(64).shape == model.running_mean.resize_(64).shape == (64,)


def test_a_tensor_that_cannot_be_written_to_is_found_before_any_is_filled(path, assert_identical):
    source, model = nn.Linear(2, 2), nn.Linear(2, 2)
    for layer in (source, model):
        layer.register_buffer("table", torch.ones(1).expand(3))
    record.save(path, source)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(record.RecordError, match="table is expanded"):
        record.load(path, model)
    assert_identical(model.state_dict(), before)


def test_a_norm_may_keep_its_momentum_in_a_buffer(path):
    source, model = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    for norm, momentum in ((source, 0.5), (model, 0.25)):
        del norm.momentum
        norm.register_buffer("momentum", torch.tensor(momentum))
    record.save(path, source)
    record.load(path, model)
    assert model.momentum == 0.5


def test_a_factored_state_under_adams_names_is_stored_exactly(path, assert_identical):
    (source, saved), (model, optimizer) = trained(nn.Linear(2, 3)), trained(nn.Linear(2, 3))
    saved.state[source.weight]["exp_avg_sq"] = factor = torch.rand(3, 1)
    record.save(path, source, saved, precision=record.HalfPrecisionSettings)
    record.load(path, model, optimizer)
    assert_identical(optimizer.state[model.weight]["exp_avg_sq"], factor)


@pytest.mark.parametrize("name", ["run.safetensors", "run.pt"])
def test_a_hook_changes_the_files_values_once_though_a_misshapen_entry_is_left_out(name, tmp_path, monkeypatch):
    def double(module, state, prefix, *rest):
        state[prefix + "weight"].mul_(2)

    # Only Linux forgets the changes to a mapped file when it is told to.
    monkeypatch.setattr(container.Container, "release", lambda self: None)
    source, target, path = layers(body=2, head=3), layers(body=2, head=4), tmp_path / name
    torch.save(source.state_dict(), path) if path.suffix == ".pt" else record.save(path, source)
    target.body.register_load_state_dict_pre_hook(double)
    with pytest.warns(UserWarning, match="head"):
        record.load(path, target, strict=False)
    assert torch.equal(target.body.weight, 2 * source.body.weight)

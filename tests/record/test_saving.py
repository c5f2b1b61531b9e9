import math
import random
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import fuseline
from fuseline import record
from fuseline.record import container

OPTIMIZERS = [
    partial(optim.Adam, betas=(0.8, 0.9), amsgrad=True),
    partial(optim.AdamW, fused=True),
    partial(optim.Adam, lr=torch.tensor(0.01)),
    partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    partial(optim.RMSprop, momentum=0.5, centered=True),
    partial(optim.LBFGS, lr=0.1, max_iter=2),
    *map(partial, (optim.Adagrad, optim.Adadelta, optim.Adafactor, optim.Adamax, optim.ASGD)),
    *map(partial, (optim.NAdam, optim.RAdam, optim.Rprop, optim.SGD)),
]
SCHEDULERS = [
    partial(schedulers.MultiStepLR, milestones=[2, 4]),
    partial(schedulers.OneCycleLR, max_lr=0.1, total_steps=10),
    partial(schedulers.CyclicLR, base_lr=0.001, max_lr=0.1, step_size_up=2),
    partial(schedulers.ReduceLROnPlateau, patience=0),
    partial(schedulers.LambdaLR, lr_lambda=lambda step: 1 / (1 + step)),
    lambda o: schedulers.SequentialLR(o, [schedulers.LinearLR(o), schedulers.CosineAnnealingLR(o, 5)], [2]),
]


@pytest.mark.parametrize(
    ("optimizer", "scheduler"), [*((o, None) for o in OPTIMIZERS), *((partial(optim.Adam), s) for s in SCHEDULERS)]
)
@pytest.mark.parametrize("steps_before_loading", [0, 1])
def test_a_resumed_run_is_the_uninterrupted_one(new_run, path, optimizer, scheduler, steps_before_loading):
    run = new_run(0, optimizer, scheduler).train(3)
    record.save(path, **run.parts, extra={"epoch": 3})
    expected = run.train(3).snapshot()

    # With default hyperparameters, which the file must replace.
    resumed = new_run(1, optimizer.func, scheduler).train(steps_before_loading)
    assert record.load(path, **resumed.parts) == {"epoch": 3}
    resumed.train(3).assert_is(expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_by_default_no_dtype_changes(new_run, path, dtype):
    run, resumed = new_run(dtype=dtype).train(2), new_run(1, dtype=dtype)
    record.save(path, **run.parts)
    record.load(path, **resumed.parts)
    resumed.assert_is(run.snapshot())


def test_state_that_is_wider_than_its_parameter_stays_so(new_run, path):
    run, resumed = new_run(dtype=torch.bfloat16).train(1), new_run(1, dtype=torch.bfloat16)
    run.optimizer.state[run.model[0].bias] |= {"master": torch.rand(4), "codes": torch.tensor([2**40 + 1])}
    record.save(path, **run.parts)
    record.load(path, **resumed.parts)
    resumed.assert_is(run.snapshot())


def test_all_generators_resume_with_an_optimizer_and_none_without(new_run, path):
    def draw():
        return random.gauss(), numpy.random.randn(), torch.randn(()).item()

    run = new_run()
    draw()
    record.save(path, **run.parts)
    expected = draw()
    record.load(path, run.model)
    assert not set(draw()) & set(expected)
    record.load(path, **run.parts)
    assert draw() == expected


def test_tied_and_channels_last_tensors_survive(path):
    def build():
        convolution = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        model = nn.ModuleDict({"encoder": convolution, "decoder": convolution})
        return model, optim.Adam(model.parameters(), fused=True)

    (model, optimizer), (other, other_optimizer) = build(), build()
    model.encoder(torch.randn(2, 3, 5, 5)).sum().backward()
    optimizer.step()
    record.save(path, model, optimizer)
    assert "model.decoder.weight" not in safetensors.torch.load_file(path)
    assert torch.equal(record.read(path).tensors["model.decoder.weight"], model.encoder.weight)

    record.load(path, other, other_optimizer)
    moment = other_optimizer.state[other.encoder.weight]["exp_avg"]
    assert torch.equal(other.decoder.weight, model.encoder.weight)
    assert torch.equal(moment, optimizer.state[model.encoder.weight]["exp_avg"])
    assert moment.stride() == other.encoder.weight.stride() == model.encoder.weight.stride()

    record.save(path, nn.ModuleDict({"encoder": nn.Conv2d(3, 4, 3), "decoder": nn.Conv2d(3, 4, 3)}))
    with pytest.raises(record.RecordError, match=r"decoder\.weight is tied"):
        record.load(path, other)


def test_the_file_is_plain_safetensors_under_pytorchs_names(new_run, path):
    run = new_run().train(1)
    record.save(path, **run.parts)
    tensors = safetensors.torch.load_file(path)
    for key, tensor in run.model.state_dict().items():
        assert torch.equal(tensors[f"model.{key}"], tensor)
    assert torch.equal(tensors["optimizer.0.bias.exp_avg"], run.optimizer.state[run.model[0].bias]["exp_avg"])
    assert record.read(path).tensors.keys() == tensors.keys()


def test_wrappers_leave_no_trace(new_run, path, assert_identical):
    plain, inner = new_run().model, new_run(1).model
    inner[0] = torch.compile(inner[0], backend="eager")
    wrapped = torch.compile(nn.DataParallel(inner), backend="eager")
    record.save(path, fuseline.compile(plain), optim.Adam(plain.parameters()))
    record.load(path, wrapped, optimizer := optim.Adam(wrapped.parameters()))
    record.save(path, wrapped, optimizer, rng=False)
    assert_identical(record.read(path).tensors, {f"model.{key}": value for key, value in plain.state_dict().items()})


def test_extra_keeps_its_types(path, assert_identical):
    extra = {
        "plain": [None, True, 2**70, 0.1, -math.inf, "é\ud800", b"\0", (1, (2,)), {3}, Path("a/b"), torch.int8],
        "keys": {1: "one", (2, 3): Counter(a=2), "$tuple": []},
        "a.b": torch.arange(6)[::2],
        "a": {"b": torch.tensor([1 + 2j]).conj(), "empty": torch.empty(0, 3), "one": torch.arange(4.0)[1::4]},
        "flags": torch.tensor([True, False]),
    }
    record.save(path, extra=extra | {"numpy": [numpy.float32(0.1), numpy.arange(3)[::-1]]})
    loaded = record.load(path)
    path.write_bytes(b"")
    scalar, array = loaded.pop("numpy")
    assert (scalar, type(scalar), array.tolist()) == (numpy.float32(0.1), numpy.float32, [2, 1, 0])
    assert_identical(loaded, extra)


def test_what_cannot_be_stored_is_named(path):
    cycle = []
    cycle.append(cycle)
    for arguments, message in [
        ({"extra": {"log": [print]}}, "extra.log.0 is a builtin_function_or_method"),
        ({"extra": cycle}, "nested more than 64 deep"),
        ({"extra": torch.eye(2).to_sparse()}, "extra is sparse"),
        ({"model": nn.Linear(1, 1, device="meta")}, "model.weight is on the meta device"),
        ({"model": nn.LazyLinear(1)}, "weight has no values yet"),
        ({}, "nothing to save"),
    ]:
        with pytest.raises(record.RecordError, match=message):
            record.save(path, **arguments)
    with pytest.raises(TypeError, match="the model is a OrderedDict"):
        record.save(path, nn.Linear(1, 1).state_dict())
    assert list(path.parent.iterdir()) == []


def test_a_header_that_could_not_be_read_back_is_not_written(path, monkeypatch):
    monkeypatch.setattr(container, "_MOST_HEADER_BYTES", 1000)
    with pytest.raises(record.RecordError, match="put large data in tensors"):
        record.save(path, extra=bytes(1000))


def test_version_1_is_still_read(new_run):
    run = new_run(scheduler=partial(schedulers.MultiStepLR, milestones=[1]))
    assert record.load(Path(__file__).with_name("version-1.safetensors"), **run.parts) == {"epoch": 2, "best": (0.5, 1)}
    assert run.model[0].bias.tolist() == [0.5, 1.5, 2.5, 3.5]
    assert (run.model[1].eps, run.model[1].num_batches_tracked, run.scheduler.last_epoch) == (1e-3, 2, 2)
    assert run.optimizer.state[run.model[0].bias]["exp_avg_sq"].tolist() == [2.0**-40] * 4
    assert run.optimizer.param_groups[0]["betas"] == (0.8, 0.9)


@pytest.mark.parametrize(
    "write",
    [safetensors.torch.save_file, torch.save, lambda state, path: torch.save({"state_dict": state}, path)],
)
def test_plain_weights_load_too(new_run, tmp_path, assert_identical, write):
    run, other = new_run().train(1), new_run(1)
    write(run.model.state_dict(), tmp_path / "weights")
    assert record.load(tmp_path / "weights", other.model) == {}
    assert_identical(other.model.state_dict(), run.model.state_dict())


@pytest.mark.parametrize("name", ["m.pt", "m.PTH", "epoch=1.ckpt", "m.pth.tar", "pytorch_model.bin", "m.mpk.gz"])
def test_a_name_that_promises_another_format_is_warned_of_once_the_file_is_safe(tmp_path, name):
    reader = "Burn" if "mpk" in name else "torch.load"
    with warnings.catch_warnings(action="error"):
        with pytest.raises(record.RecordWarning, match=f"{reader} does not; name it .safetensors"):
            record.save(tmp_path / name, extra=1)
        assert record.load(tmp_path / name) == 1
        for plain in (f"{name}.safetensors", "latest", "script"):
            record.save(tmp_path / plain, extra=1)

"""Optimizers and schedulers."""

import copy
from functools import partial

import msgpack
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from fuseline import record
from fuseline.record.burn import storage
from fuseline.record.burn.documents import Document, Signed
from fuseline.record.formats import Format

pytestmark = pytest.mark.filterwarnings(
    "error::fuseline.record.RecordWarning", "ignore:Burn reads this bincode", "ignore:up to Burn"
)

ADAM = partial(optim.Adam, eps=1e-5)


def train(model, optimizer, steps, scheduler=None):
    torch.manual_seed(steps)
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model, optimizer


def build(kind=ADAM):
    own = nn.ParameterDict({"scale": torch.randn(())})
    model = nn.ModuleDict({"fc": nn.Linear(3, 3), "norm": nn.BatchNorm1d(2), "lstm": nn.LSTM(2, 2), "own": own})
    return model, kind(model.parameters())


def files(folder, ending, run):
    return {
        "path": folder / f"m{ending}",
        "model": run[0],
        "optimizer": run[1],
        "optimizer_path": folder / f"o{ending}",
    }


@pytest.mark.parametrize(
    "kind",
    [
        ADAM,
        partial(optim.AdamW, eps=1e-5),
        optim.SGD,
        partial(optim.SGD, momentum=0.9),
        partial(optim.RMSprop, eps=1e-5),
        partial(optim.RMSprop, eps=1e-5, momentum=0.9, centered=True),
        partial(optim.Adagrad, eps=1e-5, lr_decay=0.1),
    ],
)
@pytest.mark.parametrize(
    ("ending", "version"), [(".bin", "0.12"), (".bin", "0.21"), (".json", "0.16"), (".bpk", "0.22")]
)
def test_a_run_resumes_exactly_through_burns_files(tmp_path, assert_identical, kind, ending, version):
    run, resumed = train(*build(kind), 1), build(kind)
    record.burn.save(**files(tmp_path, ending, run), version=version)
    record.burn.load(**files(tmp_path, ending, resumed))
    assert_identical(train(*resumed, 2)[0].state_dict(), train(*run, 2)[0].state_dict())


def test_states_are_split_and_turned_like_their_parameters(tmp_path):
    model, optimizer = run = train(*build(partial(ADAM, amsgrad=True)), 3)
    record.burn.save(**files(tmp_path, ".mpk", run), column_layout=["fc"])
    ids, states = record.read(tmp_path / "m.mpk").ids, record.read(tmp_path / "o.mpk")
    cell, linear = (f"{ids[name]}.V1.Rank2.momentum" for name in ("lstm.cell_gate.input_transform.weight", "fc.weight"))
    state = optimizer.state[model.lstm.weight_ih_l0]
    assert torch.equal(states.tensors[f"{cell}.max_moment_2"], state["max_exp_avg_sq"][4:6].T)
    assert torch.equal(states.tensors[f"{linear}.moment_1"], optimizer.state[model.fc.weight]["exp_avg"].T)
    assert states.scalars[f"{cell}.time"] == 3

    with pytest.raises(record.RecordError, match=r"no place for .*max_moment_2"):
        record.burn.save(**files(tmp_path, ".mpk", run), version="0.20")
    with pytest.raises(record.RecordError, match="keeps no optimizer in burnpack"):
        record.burn.save(**files(tmp_path, ".bpk", run), version="0.21")


def test_rmsprop_stores_its_centred_average(tmp_path):
    model, optimizer = run = train(*build(partial(optim.RMSprop, eps=1e-5, centered=True)), 2)
    record.burn.save(**files(tmp_path, ".mpk", run))
    state, key = optimizer.state[model.fc.bias], record.read(tmp_path / "m.mpk").ids["fc.bias"]
    stored = record.read(tmp_path / "o.mpk").tensors[f"{key}.V1.Rank1.centered.avg"]
    assert torch.equal(stored, state["square_avg"] - state["grad_avg"] ** 2)


def edit(path, change):
    content = msgpack.unpackb(path.read_bytes())
    change(content["item"])
    path.write_bytes(msgpack.packb(content))


def test_states_that_do_not_match_are_reported(tmp_path, assert_identical):
    record.burn.save(**files(tmp_path, ".mpk", train(*build(), 2)))
    ids, fresh = record.read(tmp_path / "m.mpk").ids, build()
    for kind, message in [
        (partial(optim.RMSprop, eps=1e-5), "the file has Adam, you gave RMSprop"),
        (partial(ADAM, amsgrad=True), r"missing from the optimizer's record: fc\.weight\.max_exp_avg_sq"),
        (optim.Rprop, "no counterpart to Rprop"),
    ]:
        with pytest.raises(record.RecordError, match=message):
            record.burn.load(**files(tmp_path, ".mpk", build(kind)))
    with pytest.warns(record.RecordWarning, match="default epsilon is 1e-05 and this optimizer's is 1e-08"):
        record.burn.load(**files(tmp_path, ".mpk", build(optim.Adam)))

    edit(tmp_path / "o.mpk", lambda item: item.update({"0400000000000": item.pop(ids["fc.bias"])}))
    with pytest.warns(record.RecordWarning) as caught:
        record.burn.load(**files(tmp_path, ".mpk", build()))
    assert [
        "0400000000000 belong to no" in str(caught[0].message),
        "no state for fc.bias" in str(caught[1].message),
    ] == [True] * 2

    gate = ids["lstm.cell_gate.input_transform.bias"]
    edit(
        tmp_path / "o.mpk",
        lambda item: (item.pop("0400000000000"), item[gate]["V1"]["Rank1"]["momentum"].update(time=9)),
    )
    before = copy.deepcopy(fresh[0].state_dict())
    with pytest.raises(record.RecordError, match=r"have taken \[2, 2, 9, 2\] steps"):
        record.burn.load(**files(tmp_path, ".mpk", fresh))
    assert_identical(fresh[0].state_dict(), before)


@pytest.mark.parametrize(("version", "message", "kept"), [("0.13", "become zero", False), ("0.21", "keeps them", True)])
def test_second_moments_at_half_precision(tmp_path, version, message, kept):
    model, optimizer = run = train(*build(), 1)
    optimizer.state[model.fc.bias]["exp_avg_sq"].fill_(1e-12)
    with pytest.warns(record.RecordWarning, match=f"too small for float16.*{message}"):
        record.burn.save(**files(tmp_path, ".mpk", run), version=version, precision=record.HalfPrecisionSettings)
    key = record.read(tmp_path / "m.mpk").ids["fc.bias"]
    assert record.read(tmp_path / "o.mpk").tensors[f"{key}.V1.Rank1.momentum.moment_2"].all() == kept


def noam(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) ** -0.5, (step + 1) * 4**-1.5))


SCHEDULERS = {
    "LinearScheduler": (partial(lr_scheduler.LinearLR, total_iters=8), 6, {"0.remaining_iters": 6}),
    "ExponentialScheduler": (partial(lr_scheduler.ExponentialLR, gamma=0.5), 0.25, {"0.previous_lr": 0.25}),
    "CosineScheduler": (partial(lr_scheduler.CosineAnnealingLR, T_max=8, eta_min=0.1), 2, {"0.current_iter": 2}),
    "StepScheduler": (partial(lr_scheduler.StepLR, step_size=2), 2, {"0.iter_idx": 2}),
    "NoamScheduler": (noam, 3, {"0.step": 3.0}),
}


def scheduled(kind, steps, path):
    optimizer = optim.SGD((model := nn.Linear(1, 1)).parameters(), lr=1)
    train(model, optimizer, steps, scheduler := SCHEDULERS[kind][0](optimizer))
    return {"path": path.with_stem("model"), "model": model, "scheduler": scheduler, "scheduler_path": path}


@pytest.mark.parametrize("kind", SCHEDULERS)
@pytest.mark.parametrize("steps", [0, 3, 8])
@pytest.mark.parametrize(
    ("ending", "version"), [(".bin", "0.14"), (".bin", "0.21"), (".mpk", "0.16"), (".bpk", "0.22")]
)
def test_a_schedule_goes_on_where_it_was(tmp_path, kind, steps, ending, version):
    run, resumed = (scheduled(kind, count, tmp_path / f"s{ending}") for count in (steps, 1))
    if (kind, version) == ("StepScheduler", "0.14"):
        with pytest.raises(record.RecordError, match=r"came with Burn 0\.16"):
            record.burn.save(**run, version=version)
        return
    record.burn.save(**run, version=version)
    record.burn.load(**resumed)
    for _ in range(3):
        assert resumed["scheduler"].get_last_lr() == pytest.approx(run["scheduler"].get_last_lr(), rel=1e-12)
        for each in (run, resumed):
            train(each["model"], each["scheduler"].optimizer, 1, each["scheduler"])


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_schedule_is_the_number_that_burn_keeps(tmp_path, kind):
    record.burn.save(**scheduled(kind, 3, tmp_path / "s.mpk"))
    assert msgpack.unpackb((tmp_path / "s.mpk").read_bytes())["item"] == SCHEDULERS[kind][1]
    record.convert(tmp_path / "s.mpk", tmp_path / "s.bpk", schema=kind)
    assert record.read(tmp_path / "s.bpk").scalars == SCHEDULERS[kind][2]
    record.convert(tmp_path / "s.bpk", tmp_path / "again.mpk")
    assert (tmp_path / "again.mpk").read_bytes() == (tmp_path / "s.mpk").read_bytes()


def test_a_schedule_that_is_not_the_schedulers_is_refused(tmp_path):
    record.burn.save(**scheduled("ExponentialScheduler", 3, path := tmp_path / "s.mpk"))
    with pytest.raises(record.RecordError, match="holds a ExponentialScheduler, and a StepLR takes"):
        record.burn.load(**scheduled("StepScheduler", 0, path))
    (other := scheduled("ExponentialScheduler", 0, path))["scheduler"].gamma = 0.9
    with pytest.raises(record.RecordError, match="not on this scheduler's course"):
        record.burn.load(**other)
    record.burn.save(**scheduled("StepScheduler", 3, path))
    with pytest.raises(record.RecordError, match="does not say which scheduler"):
        record.convert(path, tmp_path / "s.bpk")


def test_composed_schedules_convert(tmp_path):
    scalars = {"0.0.remaining_iters": 4, "0.1.previous_lr": 0.5}
    (tmp_path / "s.bpk").write_bytes(b"".join(storage.encode(Document(Format.BURNPACK, 22, {}, {}, scalars))))
    record.convert(tmp_path / "s.bpk", tmp_path / "s.bin")
    assert (tmp_path / "s.bin").read_bytes().endswith(b"\x02\x00\x04\x02" + b"\0\0\0\0\0\0\xe0\x3f")
    record.convert(tmp_path / "s.bin", tmp_path / "again.bpk", schema="ComposedScheduler")
    assert (tmp_path / "again.bpk").read_bytes() == (tmp_path / "s.bpk").read_bytes()


def test_burnpack_scalars_keep_their_tags_and_floats_are_narrow():
    content = b"".join(storage.encode(Document(Format.BURNPACK, 22, {}, {}, {"a": Signed(1), "b": 1.0, "c": True})))
    assert all(part in content for part in (b"cInt\x01", b"eFloat\xf9\x3c\x00", b"dBool\xf5")) and len(content) == 256
    assert b"".join(storage.encode(storage.decode(content))) == content


def test_a_scheduler_sets_the_rate_of_an_optimizer_that_is_loaded_with_it(tmp_path):
    def build():
        optimizer = ADAM((model := nn.Linear(2, 2)).parameters())
        return {"model": model, "optimizer": optimizer, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}

    run, resumed = build(), build()
    for _ in range(3):
        run["model"](torch.ones(2)).sum().backward()
        run["optimizer"].step()
        run["scheduler"].step()
    paths = {name: tmp_path / f"{name}.bpk" for name in ("path", "optimizer_path", "scheduler_path")}
    record.burn.save(**run, **paths)
    record.burn.load(**resumed, **paths)
    assert resumed["optimizer"].param_groups[0]["lr"] == 1e-3 / 8


@pytest.mark.parametrize(
    ("build", "setting"),
    [(ADAM, "amsgrad"), (optim.SGD, "momentum"), (partial(optim.RMSprop, eps=1e-5), "centered")],
)
def test_a_state_that_the_optimizer_would_ignore_is_warned_of(tmp_path, build, setting):
    optimizer = build((model := nn.Linear(2, 2)).parameters(), **{setting: True})
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    paths = {"path": tmp_path / "model.bpk", "optimizer_path": tmp_path / "optim.bpk"}
    record.burn.save(model=model, optimizer=optimizer, **paths)
    with pytest.warns(record.RecordWarning, match=f"ran with {setting}"):
        record.burn.load(model=model, optimizer=build(model.parameters()), **paths)

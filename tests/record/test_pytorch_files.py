"""Files that others wrote: `torch.save`, Lightning, nnU-Net and `safetensors.torch.save_model`."""

import argparse
import collections
import copyreg
import enum
import os
import pickle
import random
import types
import warnings
import zipfile
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy
import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from fuseline import concepts, record
from fuseline.nn import FusedBatchNorm1d

pytestmark = pytest.mark.filterwarnings("error::fuseline.record.RecordWarning")

WAYS_TO_SAVE = {
    "zip": torch.save,
    "protocol 5": partial(torch.save, pickle_protocol=5),
    "before 1.6": partial(torch.save, _use_new_zipfile_serialization=False),
    "before 1.6, protocol 4": partial(torch.save, _use_new_zipfile_serialization=False, pickle_protocol=4),
}
STEP = partial(lr_scheduler.StepLR, step_size=2)


class Settings(dict):
    pass


class Mode(enum.Enum):
    FAST = 1


class Tagged(torch.Tensor):
    pass


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.pt"


def rewrite(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(name.partition("/")[2], content))


@pytest.mark.parametrize("kind", [concepts.ConceptBottleneck, concepts.ConceptEmbeddingModel])
@pytest.mark.parametrize("through", [None, "other.pt", "other.safetensors"])
def test_a_concept_model_loads_its_own_state_dict(path, assert_identical, kind, through):
    def build(states=("low", "high")):
        return kind(nn.Linear(3, 4), 4, [concepts.Ordinal("grade", states), concepts.Binary("round")], "ill")

    model, other = build(), build()
    torch.save(model.state_dict(), path)
    if through:
        record.convert(path, path := path.with_name(through))
    assert record.load(path, other) == {}
    assert_identical(other.state_dict(), model.state_dict())
    with pytest.raises(ValueError, match="another network"):
        record.load(path, build(("high", "low")))


@pytest.mark.parametrize("note", [None, {}, [], 3, torch.ones(2), [{"a": torch.ones(1), "b.c": (1, "x")}]], ids=str)
def test_extra_state_comes_back_whole(path, assert_identical, note):
    model, other = (nn.Sequential(Noted(1, 1)) for _ in range(2))
    model[0].note, other[0].note = note, "old"
    torch.save({"model": {f"_orig_mod.{key}": value for key, value in model.state_dict().items()}}, path)
    record.load(path, other)
    assert_identical(other[0].note, note)


def tied():
    layers = {"table": nn.Embedding(3, 2), "head": nn.Linear(2, 3), "norm": FusedBatchNorm1d(2)}
    model = nn.ModuleDict(layers | {"again": layers["norm"]})
    model.head.weight = model.table.weight
    model.norm(torch.randn(4, 2))
    return model


def test_tied_weights_load_and_convert_from_save_model(tmp_path, path, assert_identical):
    model, other = tied(), tied()
    model.norm(torch.randn(4, 2))
    safetensors.torch.save_model(model, source := tmp_path / "tied.safetensors")
    record.load(source, other)
    assert_identical(other.state_dict(), model.state_dict())
    record.convert(source, path)
    assert_identical(dict(torch.load(path)), dict(model.state_dict()))
    other.head.weight = nn.Parameter(torch.zeros(3, 2))
    with pytest.raises(record.RecordError, match=r"missing: table\.weight\n"):
        record.load(source, other)


def test_a_view_is_filled_by_the_whole_and_never_the_whole_by_a_view(tmp_path):
    def build():
        model = nn.Module()
        model.register_buffer("whole", torch.randn(4, 2))
        model.register_buffer("part", model.whole[1:3])
        return model

    safetensors.torch.save_model(model := build(), source := tmp_path / "view.safetensors")
    record.load(source, other := build())
    assert torch.equal(other.part, model.part)
    safetensors.torch.save_file({"part": model.part}, source)
    with pytest.raises(record.RecordError, match="missing: whole"):
        record.load(source, other)


def test_a_layer_that_is_shared_many_times_does_not_count_as_unpacking(path):
    model, other = (nn.ModuleList([nn.Linear(128, 128)] * 150) for _ in range(2))
    torch.save(model.state_dict(), path)
    record.load(path, other)
    assert torch.equal(other[149].weight, model[0].weight)


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_tensors_of_every_kind_are_read_as_pytorch_reads_them(path, assert_identical, way):
    x, z = torch.randn(3, 4, 5), torch.randn(3, dtype=torch.complex64)
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64", "complex128"]
    names += [] if way.startswith("before 1.6") else ["uint16", "float8_e5m2"]
    tensors = {name: (9 * x.abs()).to(getattr(torch, name)) for name in names} | {
        "turned": x.permute(2, 0, 1),
        "part": x[1:, ::2, 3],
        "scalar": x[1, 1, 1],
        "empty": torch.ones(0, 3),
        "expanded": x[0, 0].expand(2, 5),
        "conjugate": z.conj(),
        "negative": z.clone().conj().imag,
        "parameter": nn.Parameter(x),
        "buffer": nn.Buffer(x),
        "subclass": x.as_subclass(Tagged),
    }
    WAYS_TO_SAVE[way](tensors, path)
    found = record.read(path).tensors
    assert {type(tensor) for tensor in found.values()} == {torch.Tensor}
    assert_identical(found, {name: tensor.detach().as_subclass(torch.Tensor) for name, tensor in tensors.items()})


def test_files_without_checksums_and_from_big_endian_machines_are_read(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"a": torch.arange(3.0)}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert record.read(path).tensors["a"].tolist() == [0, 1, 2]
    torch.save({"a": torch.arange(3.0)}, path)
    swapped = {"byteorder": b"big", "data/0": numpy.arange(3, dtype=">f4").tobytes()}
    rewrite(path, swapped.get)
    assert record.read(path).tensors["a"].tolist() == [0, 1, 2]


VALUES = {
    "scalars": [numpy.float32(0.4), numpy.float64(0.5), numpy.int64(-3), numpy.bool_(True), numpy.complex64(1j)],
    "texts": [numpy.str_("größe"), numpy.str_(""), b"\xff\0", b""],
    "arrays": [numpy.arange(6.0).reshape(2, 3).T, numpy.zeros((0, 2), "u1"), numpy.array(1), numpy.array(["a", "bc"])],
    "types": [numpy.dtype("float16"), torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), 1j],
    "arguments": [argparse.Namespace(rate=numpy.float32(2), out=Path("/a/b")), types.SimpleNamespace(a=1)],
    "collections": [{1, 2}, frozenset("a"), collections.Counter([1, 1]), argparse.Namespace(), (1, [2])],
}


@pytest.mark.parametrize("way", [*WAYS_TO_SAVE, "numpy.core", "numpy._core"])
def test_what_scripts_keep_beside_the_weights_comes_back_as_extra(path, way):
    WAYS_TO_SAVE.get(way, torch.save)({"model": nn.Linear(1, 1).state_dict(), **VALUES}, path)
    if way.startswith("numpy"):
        module = way.encode()
        rewrite(path, lambda _, content: content.replace(b"numpy._core", module).replace(b"numpy.core", module))
    extra = record.load(path, nn.Linear(1, 1))
    numpy.testing.assert_equal(extra, VALUES)
    assert repr(extra) == repr(VALUES)
    assert record.read(path).scalars["arguments.0.rate"] == 2

    record.convert(path, ours := path.with_suffix(".safetensors"))
    extra = record.load(ours, nn.Linear(1, 1))
    assert extra["arguments"][0] == {"rate": 2, "out": Path("/a/b")} and extra["types"][2] == "cuda:1"


def test_subclasses_come_back_as_their_base(path):
    saved = [Settings(a=1), collections.defaultdict(list), collections.deque([1]), numpy.arange(2, dtype=">i4")]
    torch.save({"weight": torch.ones(1), "rest": [*saved, PurePosixPath("a/b"), PureWindowsPath(r"c\d")]}, path)
    numpy.testing.assert_equal(record.load(path), {"rest": [{"a": 1}, {}, [1], [0, 1], Path("a/b"), Path("c/d")]})


def test_other_objects_are_left_out_and_nothing_is_run(path, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, other = nn.Linear(1, 1), nn.Linear(1, 1)
    odd = argparse.Namespace(run=Runs(), mode=Mode.FAST, layer=nn.ReLU, objects=numpy.array([Runs()]), kept=1)
    torch.save({"state_dict": model.state_dict(), "odd": odd}, path)
    with pytest.warns(record.RecordWarning, match=r"odd.run \(a pickled \w+.mkdir\), odd.mode.*odd.layer.*odd.objects"):
        extra = record.load(path, other)
    assert extra == {"odd": argparse.Namespace(run=None, mode=None, layer=None, objects=None, kept=1)}
    assert torch.equal(other.weight, model.weight) and not (tmp_path / "ran").exists()


def test_a_function_that_the_process_has_a_code_for_is_not_run_either(path, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    copyreg.add_extension(*(entry := (os.mkdir.__module__, "mkdir", 240)))
    try:
        pickle.loads(pickle.dumps(os.mkdir))
        torch.save({"weight": torch.ones(1), "run": Runs()}, path)
        with pytest.raises(record.RecordError, match="by the code 240"):
            record.load(path)
    finally:
        copyreg.remove_extension(*entry)
    assert not (tmp_path / "ran").exists()


def test_what_is_asked_for_must_be_whole(path, new_run):
    run = new_run(scheduler=STEP).train(1)
    before, good = run.snapshot(), run.snapshot()
    group = good["optimizer"]["param_groups"][0] | {"betas": Mode.FAST}
    for content, message in [
        (run.model, "holds only .*Sequential.*weights_only=False"),
        (good | {"model": run.model}, r"its model has .* model \(a pickled torch.*Sequential\)"),
        (good | {"model": good["model"] | {"_extra_state": [Mode.FAST]}}, r"its model has .*_extra_state\.0"),
        (good | {"optimizer": good["optimizer"] | {"param_groups": [group]}}, "its optimizer has .*betas"),
        (good | {"optimizer": good["optimizer"] | {"slow_state": {}}}, "an optimizer with a layout of its own"),
        (good | {"scheduler": good["scheduler"] | {"gamma": Mode.FAST}}, "its scheduler has .*gamma"),
        (good | {"second": good["optimizer"]}, "2 optimizers, under optimizer, second; leave out optimizer="),
        (good | {"optimizer": run.optimizer}, r"its optimizer has .* optimizer \(a pickled torch.optim"),
        (good | {"scheduler": run.parts["scheduler"]}, r"its scheduler has .*StepLR"),
        (good | {"optimizer": {}}, "holds no optimizer"),
        (good | {"mask": torch.ones(2).to_sparse()}, "mask is sparse"),
        ([torch.ones(1)], "it holds a list"),
    ]:
        torch.save(content, path)
        with pytest.raises(record.RecordError, match=message):
            record.load(path, **run.parts)
    run.assert_is(before)


def test_what_only_its_name_marks_as_a_scheduler_is_extra_unless_one_is_loaded(path):
    class Warmup:
        steps = 0

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]

    torch.save({"weight": torch.ones(1), "scheduler": {"steps": 5}}, path)
    assert record.load(path) == {"scheduler": {"steps": 5}}
    assert record.load(path, scheduler=(warmup := Warmup())) == {} and warmup.steps == 5


def test_several_optimizers_come_back_in_extra(path, new_run, assert_identical):
    run = new_run().train(1)
    torch.save(run.model.state_dict() | {"optimizers": (states := [run.optimizer.state_dict()] * 2)}, path)
    assert_identical(record.load(path, new_run(1).model), {"optimizers": states})


@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        (partial(optim.SGD, lr=0.01, momentum=0.9, nesterov=True), partial(lr_scheduler.MultiStepLR, milestones=[3])),
        (partial(optim.AdamW, amsgrad=True), partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9)),
        (optim.Adam, partial(lr_scheduler.ReduceLROnPlateau, patience=0)),
        (optim.RMSprop, lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), STEP(o)], [3])),
        (optim.Adafactor, partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: numpy.cos(epoch / 9))),
        (optim.NAdam, lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), STEP(o)])),
        (partial(optim.LBFGS, max_iter=2), STEP),
    ],
)
@pytest.mark.parametrize("converted", [False, True])
def test_a_run_resumes_bit_for_bit(path, new_run, optimizer, scheduler, converted):
    run, resumed = new_run(0, optimizer, scheduler).train(2), new_run(1, optimizer, scheduler)
    torch.save({f"{name}_state_dict": state for name, state in run.snapshot().items()} | {"epoch": 2}, path)
    if converted:
        record.convert(path, path := path.with_suffix(".safetensors"))
    assert record.load(path, **resumed.parts) == {"epoch": 2}
    for each in (run, resumed):
        torch.manual_seed(2)
        each.train(3)
    resumed.assert_is(run.snapshot())


def test_sections_load_from_files_of_their_own_and_beside_weights_under_any_key(path, new_run):
    run, resumed = new_run(scheduler=STEP).train(3), new_run(1, scheduler=STEP)
    for name, state in run.snapshot().items():
        torch.save(state, path)
        assert record.load(path, **{name: resumed.parts[name]}) == {}
    resumed.assert_is(run.snapshot())
    torch.save({"net": run.model.state_dict(), "training": {"adam": run.optimizer.state_dict(), "step": 3}}, path)
    assert record.load(path, resumed.model, resumed.optimizer, rename={"net": ""}) == {"training": {"step": 3}}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"optimizer": partial(optim.SGD, lr=1)}, "the file has Adam, you gave SGD"),
        ({"optimizer": optim.AdamW}, "the file has Adam, you gave AdamW"),
        ({"optimizer": optim.Adamax}, "the file has Adam, you gave Adamax"),
        ({"optimizer": lambda parameters: optim.Adam(list(parameters)[::-1])}, "misshapen in the optimizer's"),
        ({"optimizer": lambda parameters: optim.Adam(list(parameters)[1:])}, "missing from the optimizer's"),
        ({"scheduler": partial(lr_scheduler.ExponentialLR, gamma=1)}, "your ExponentialLR differ in step_size"),
    ],
)
def test_another_optimizer_or_scheduler_is_refused(path, new_run, other, message):
    torch.save(new_run(scheduler=STEP).train(1).snapshot(), path)
    before = (run := new_run(1, **{"scheduler": STEP} | other)).snapshot()
    with pytest.raises(record.RecordError, match=message):
        record.load(path, **run.parts)
    run.assert_is(before)


def test_an_optimizer_without_names_cannot_go_to_burn(path, new_run):
    torch.save(new_run().train(1).snapshot(), path)
    with pytest.raises(record.RecordError, match=r"names neither its kind.*record\.burn\.save"):
        record.convert(path, path.with_name("m.bpk"), optimizer_destination=path.with_name("o.bpk"))


def test_a_checkpoint_with_the_keys_of_nnunet_loads(path, new_run):
    sgd = partial(optim.SGD, lr=0.01, momentum=0.99, nesterov=True)
    run, resumed = new_run(0, sgd).train(2), new_run(1, sgd)
    rest = {
        "grad_scaler_state": None,
        "logging": {"train_losses": [numpy.float32(0.4)], "dice_per_class_or_region": [[numpy.float64(0.5)]]},
        "_best_ema": numpy.float64(0.5),
        "init_args": {"plans": {"spacing": [1.0, 2.0]}, "device": torch.device("cuda")},
        "inference_allowed_mirroring_axes": (0, 1, 2),
    }
    torch.save({"network_weights": run.model.state_dict(), "optimizer_state": run.optimizer.state_dict(), **rest}, path)
    assert record.load(path, **resumed.parts) == rest
    resumed.assert_is(run.snapshot())


@pytest.mark.parametrize("averages", [False, True])
def test_a_checkpoint_that_lightning_wrote_loads(tmp_path, assert_identical, averages):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self, arguments, folder=tmp_path):
            super().__init__()
            self.save_hyperparameters()
            self.layer = nn.Linear(2, 1)

        def training_step(self, x):
            return self.layer(x).square().mean()

        def configure_optimizers(self):
            optimizer = optim.AdamW(self.parameters(), self.hparams.arguments.rate)
            return [optimizer], [STEP(optimizer)]

    arguments = argparse.Namespace(rate=numpy.float64(0.1))
    callbacks = [lightning.pytorch.callbacks.StochasticWeightAveraging(0.01, 2)] * averages
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    with warnings.catch_warnings(action="ignore"):
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=3, callbacks=callbacks, default_root_dir=tmp_path, **quiet
        )
        trainer.fit(task := Task(arguments), torch.utils.data.DataLoader(torch.randn(4, 2), 4))
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    other = Task(arguments)
    (optimizer,), (scheduler,) = other.configure_optimizers()
    extra = record.load(path, other, optimizer) if averages else record.load(path, other, optimizer, scheduler)
    assert_identical(other.state_dict(), task.state_dict())
    assert_identical(optimizer.state_dict(), trainer.optimizers[0].state_dict())
    assert (extra["global_step"], extra["hyper_parameters"]) == (3, {"arguments": arguments, "folder": tmp_path})
    assert not {"state_dict", "optimizer_states", "lr_schedulers"} & extra.keys()
    assert averages or scheduler.state_dict() == trainer.lr_scheduler_configs[0].scheduler.state_dict()


def test_damaged_pickles_give_their_contents_or_a_record_error(path, new_run):
    warnings.simplefilter("ignore", record.RecordWarning)
    run, chance, refused = new_run(scheduler=STEP).train(1), random.Random(0), 0
    WAYS_TO_SAVE["before 1.6"](run.snapshot() | VALUES, path)
    whole = path.read_bytes()
    for at in (chance.randrange(len(whole)) for _ in range(int(os.environ.get("HYPOTHESIS_EXAMPLES", "0")) or 60)):
        path.write_bytes(whole[:at] + chance.randbytes(1) + whole[at + 1 :])
        try:
            record.read(path)
            record.load(path, run.model)
        except record.RecordError:
            refused += 1
    assert refused
    path.write_bytes(whole[:-1])
    with pytest.raises(record.RecordError, match="ends early"):
        record.read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x80\x02}r\xff\xff\xff\x0f.", "comes before"),
        (b"\x80\x02c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R.", "damaged"),
        (b"\x80\x02]q\x00h\x00a.", "nested"),
        (pickle.dumps({"a": [numpy.zeros(10_000)] * 1000}, 2), "unpacks"),
    ],
    ids=["memo", "bytearray", "cycle", "repeats"],
)
def test_a_small_pickle_cannot_take_much_memory(path, content, message):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", content)
    with pytest.raises(record.RecordError, match=message):
        record.read(path)


def test_a_tensor_cannot_reach_past_its_storage(path):
    torch.save({"a": torch.ones(4)}, path)
    rewrite(path, lambda name, content: content[:8] if name == "data/0" else content)
    with pytest.raises(record.RecordError, match="damaged"):
        record.read(path)

"""Whatever is in a file, the answer is its contents or a `RecordError`, soon and with little memory."""

import gzip
import json
import os
import random
import struct
import tracemalloc
import zipfile
from contextlib import suppress

import cbor2
import msgpack
import pytest
import torch
from torch import nn

from fuseline import record
from fuseline.record.container import Container, Outline, write_container

pytestmark = pytest.mark.filterwarnings("ignore::fuseline.record.RecordWarning")

ROUNDS = int(os.environ.get("HYPOTHESIS_EXAMPLES", "0")) or 40
HEADER = dict.fromkeys(("float", "int", "format", "version", "settings"), "f32")
ODD_BYTES = [b"\xff" * 9, b"\xfd" + b"\x7f" * 8, b"\xdd\x7f\xff\xff\xff", b"\x9b" + b"\x7f" * 8, b"\0", b"[[", b"null"]
ODD_VALUES = [None, True, -1, 0, 2**63, 1.5, "", "F64", "\x1b[2J", [], [[]], [2**62, 0], {}, {"V1": {}}, {"$tuple": 1}]


def build():
    model = nn.ModuleDict({"conv": nn.Conv2d(1, 1, 1), "norm": nn.BatchNorm2d(1), "gru": nn.GRU(1, 1, bias=False)})
    optimizer = torch.optim.Adam(model.parameters())
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return model, optimizer


def burnpack(index):
    content = index if isinstance(index, bytes) else cbor2.dumps(index)
    return b"NRUB" + struct.pack("<HI", 1, len(content)) + content


def with_other_bytes(content, chance):
    at, other = chance.randrange(len(content)), chance.randrange(len(content))
    piece = chance.choice([chance.randbytes(1), chance.randbytes(1), chance.choice(ODD_BYTES), content[other:][:20]])
    return content[:at] + chance.choice([piece + content[at + len(piece) :]] * 4 + [piece + content[at:], b""])


def with_other_value(value, chance):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.15:
        return chance.choice(ODD_VALUES)
    key, copy = chance.choice(list(value) if isinstance(value, dict) else range(len(value))), value.copy()
    copy[key] = with_other_value(value[key], chance)
    if chance.random() < 0.05:
        del copy[key]
    return copy


def mutated(content, ending, chance):
    """Half are well-formed in their container, so that they get past its parser."""
    if chance.random() < 0.5 or ending not in (".mpk", ".json", ".bpk"):
        return with_other_bytes(content, chance)
    if ending == ".bpk":
        end = 10 + struct.unpack_from("<I", content, 6)[0]
        head = burnpack(with_other_value(cbor2.loads(content[10:end]), chance))
        return head + bytes(-len(head) % 256) + content[end + -end % 256 :]
    if ending == ".mpk":
        return msgpack.packb(with_other_value(msgpack.unpackb(content), chance))
    return json.dumps(with_other_value(json.loads(content), chance)).encode()


@pytest.mark.parametrize(
    ("ending", "version"),
    [
        (".mpk", "0.12"),
        (".mpk", "0.21"),
        (".json", "0.13"),
        (".bin", "0.11"),
        (".bin", "0.21"),
        (".bpk", "0.22"),
        (".json.gz", "0.20"),
    ],
)
def test_burns_readers_are_fuzzed(tmp_path, ending, version):
    (model, optimizer), chance, refused = build(), random.Random(0), 0
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    paths = {name: tmp_path / f"{name}{ending}" for name in ("path", "optimizer_path", "scheduler_path")}
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    record.burn.save(**paths, **parts, version=version, precision=record.HalfPrecisionSettings)
    for _ in range(ROUNDS):
        name = chance.choice(list(paths))
        (damaged := tmp_path / "damaged").write_bytes(mutated(paths[name].read_bytes(), ending, chance))
        try:
            record.read(damaged)
        except record.RecordError:
            refused += 1
            continue
        with suppress(record.RecordError):
            record.burn.load(**paths | {name: damaged}, **parts)
        with suppress(record.RecordError):
            record.convert(damaged, tmp_path / f"out{chance.choice(['.bpk', '.bin', '.mpk', '.json', '.safetensors'])}")
    assert 0 < refused <= ROUNDS


@pytest.mark.parametrize("name", ["weights.pt", "weights.safetensors"])
def test_the_readers_of_weights_are_fuzzed(tmp_path, path, name):
    model, chance, refused = build()[0], random.Random(0), 0
    record.save(path, model)
    record.convert(path, tmp_path / name, plain=name.endswith("safetensors"))
    for number in range(ROUNDS):
        (damaged := tmp_path / str(number)).write_bytes(with_other_bytes((tmp_path / name).read_bytes(), chance))
        try:
            record.load(damaged, model)
        except record.RecordError:
            refused += 1
    assert refused


def rewritten(source, destination, change):
    """With right checksums, as an attacker would."""
    original = Container(source)
    metadata = {key: original.metadata[key] for key in ("fuseline.version", "fuseline.structure")}
    metadata["fuseline.structure"] = change(metadata["fuseline.structure"])
    outlines = {name: Outline(tensor.dtype, tuple(tensor.shape)) for name, tensor in original.tensors.items()}
    with destination.open("wb") as file:
        write_container(file, outlines, original.tensors.items(), metadata, checksums=True)
    return destination


def test_our_structure_is_fuzzed(path):
    chance, refused = random.Random(0), 0
    record.save(path, *build(), extra={"a": (1, {2})})
    for number in range(2 * ROUNDS):
        damaged = rewritten(
            path, path.with_name(str(number)), lambda s: json.dumps(with_other_value(json.loads(s), chance))
        )
        try:
            record.read(damaged)
            record.load(damaged, *build())
        except record.RecordError:
            refused += 1
    assert refused
    for depth in (70, 100_000):
        with pytest.raises(record.RecordError, match="nested more than 64"):
            record.read(
                rewritten(path, path.with_name(f"deep{depth}"), lambda _, n=depth: f'{{"extra":{"[" * n}{"]" * n}}}')
            )


def test_a_tensor_that_is_named_many_times_is_copied_once(path):
    record.save(path, extra=[torch.zeros(1000)] * 100)
    assert len({tensor.data_ptr() for tensor in record.read(path).extra}) == 1


def messagepack(item):
    return b"\x82\xa8metadata" + msgpack.packb(HEADER) + b"\xa4item" + item


def tensor(shape, dtype="F32"):
    return messagepack(msgpack.packb({"bytes": b"", "shape": shape, "dtype": dtype}))


def overlapping():
    entry = {"dtype": "U8", "shape": [9], "data_offsets": [0, 9]}
    return burnpack({"tensors": {"a": entry, "b": entry}}) + bytes(9)


BOMBS = {
    "unpacks to more than": lambda: gzip.compress(b"{" + bytes(40 << 20), 1),
    "holds gzip": lambda: gzip.compress(gzip.compress(b"{}")),
    "nested more than 64": lambda: messagepack(b"\x91" * 100 + b"\xc0"),
    "is nested": lambda: messagepack(b"\x91" * 100_000 + b"\xc0"),
    "64 deep": lambda: b'{"item":' + b"[" * 100_000,
    "deep, which is": lambda: burnpack(b"\x81" * 100_000),
    "more than 1,000,000 values": lambda: gzip.compress(b'{"item":[' + b"[]," * 1_200_000, 1),
    "values outside": lambda: burnpack(b"\x9b" + b"\x7f" * 8),
    "ends early": lambda: messagepack(b"\xdd\x00\x00\xff\xff" * 500 + bytes(70_000)),
    "not what Burn writes": lambda: burnpack(b"\xd8\x1c\x81\xd8\x1d\x00"),
    "overlaps": overlapping,
    "has 0 bytes": lambda: tensor([2**20, 2**20]),
    "no memory could hold": lambda: tensor([0, 2**63]),
    "quantized": lambda: tensor([0], {"QFloat": {}}),
    "ends before": lambda: b"\x03f32" * 5 + b"\x0d0400000000000\xfd" + b"\x7f" * 8,
    "does not describe": lambda: b"\xff\xff\xff\x7f\0\0\0\0{}",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1",
    "config.json is not one": lambda: b'{"seed": 42}',
}


@pytest.mark.parametrize("message", BOMBS)
def test_limits_refuse_a_small_file_before_it_takes_memory(path, message):
    path.write_bytes(BOMBS[message]())
    tracemalloc.start()
    try:
        with pytest.raises(record.RecordError, match=message):
            record.read(path)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_pytorch_files_run_nothing_and_cannot_expand(path, tmp_path):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shared = []
    for _ in range(70):
        shared = [shared, shared]
    for content, message in [(Runs(), "weights alone"), (torch.zeros(1).expand(2**40), "unpacks"), (shared, "nested")]:
        torch.save({"a": content}, path)
        with pytest.raises(record.RecordError, match=message):
            record.read(path)
    assert not (tmp_path / "ran").exists()
    with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("archive/data.pkl", bytes(17 << 20))
    with pytest.raises(record.RecordError, match="unpacks to more than"):
        record.read(path)

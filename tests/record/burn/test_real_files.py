"""Files that Burn wrote, against what an independent decoder found in them."""

import gzip
import json
from dataclasses import replace

import pytest
import torch
from torch import nn

from fuseline import record
from fuseline.record.burn import storage
from fuseline.record.burn.schema import parse_schema

pytestmark = pytest.mark.filterwarnings("error::fuseline.record.RecordWarning")

BLOCK_A = {"conv": "Conv2d", "norm": "BatchNorm", "activation": "constant"}
BLOCK_B = {"conv": "Conv2d", "norm": "BatchNorm", "pool": "constant?", "activation": "constant"}
HEAD = {"dropout": "constant", "fc1": "Linear", "fc2": "Linear"}
SCHEMA_A = {"conv1": BLOCK_A, "conv2": BLOCK_A, "conv3": BLOCK_A, **HEAD, "activation": "constant"}
SCHEMA_B = {"conv1": BLOCK_B, "conv2": BLOCK_B, **HEAD, "fc3": "Linear", "activation": "constant"}
DTYPES = {"F16": torch.float16, "F32": torch.float32}


class Block(nn.Module):
    def __init__(self, inputs, outputs, activation, pool):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.activation, self.pool = activation, pool

    def forward(self, x):
        x = self.activation(self.norm(self.conv(x)))
        return self.pool(x) if self.pool else x


class NetworkA(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (Block(i, o, nn.GELU(), None) for i, o in [(1, 8), (8, 16), (16, 24)])
        self.dropout = nn.Dropout(0.5)
        self.fc1, self.fc2 = nn.Linear(11616, 32, bias=False), nn.Linear(32, 10, bias=False)
        self.activation = nn.GELU()

    def forward(self, x):
        return self.fc2(self.activation(self.fc1(self.dropout(self.conv3(self.conv2(self.conv1(x))).flatten(1)))))


class NetworkB(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.conv1, self.conv2 = (Block(inputs, 64, nn.ReLU(), nn.MaxPool2d(2)) for inputs in (1, 64))
        self.fc1, self.fc2, self.fc3 = nn.Linear(1600, width), nn.Linear(width, 128), nn.Linear(128, 10)

    def forward(self, x):
        gelu = nn.functional.gelu
        return self.fc3(gelu(self.fc2(gelu(self.fc1(self.conv2(self.conv1(x)).flatten(1))))))


def schema_for(name):
    return (SCHEMA_A if "mnist-a" in name else SCHEMA_B) if name.endswith(".bin") else None


def unpacked(content):
    return gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content


@pytest.fixture(scope="module")
def expected(burn_files):
    files = json.loads((burn_files / "expected.json").read_bytes())
    assert len(files) >= 17
    return files


@pytest.fixture
def digits(burn_files):
    pixels = torch.frombuffer(bytearray((burn_files / "mnist-digits-0-9.u8").read_bytes()), dtype=torch.uint8)
    return (pixels.view(10, 1, 28, 28) / 255 - 0.1307) / 0.3081


def test_every_file_reads_to_the_expected_values(burn_files, expected):
    for name, facts in expected.items():
        contents = record.read(burn_files / name, schema=schema_for(name))
        assert (contents.metadata, contents.scalars) == (facts["metadata"] or {}, facts["scalars"])
        assert list(contents.tensors) == list(facts["tensors"])
        for key, tensor in contents.tensors.items():
            stated = facts["tensors"][key]
            assert (list(tensor.shape), tensor.dtype) == (stated["shape"], DTYPES[stated["dtype"]])
            assert tensor.double().sum().item() == pytest.approx(stated["sum"], rel=1e-9, abs=1e-12)
            assert contents.ids.get(key) == stated.get("id")
        if name.endswith(".bin"):
            nameless = record.read(burn_files / name)
            assert list(nameless.ids.values()) == list(contents.ids.values())
            assert all(map(torch.equal, nameless.tensors.values(), contents.tensors.values()))


def test_every_file_encodes_to_the_same_bytes(burn_files, expected):
    for name in expected:
        content, schema = (burn_files / name).read_bytes(), schema_for(name)
        document = storage.decode(content, schema and parse_schema(schema))
        assert unpacked(b"".join(storage.encode(document))) == unpacked(content), name


@pytest.mark.filterwarnings("ignore:.*too small for float16")
def test_converting_a_file_to_its_own_format_changes_nothing(burn_files, expected, tmp_path):
    # These two name a release whose layout they do not have, or that is not supported.
    for name in expected.keys() - {"burn/mnist-a-0.8.0.bin", "burn/mnist-a-pre0.14-values.bin"}:
        source = burn_files / name
        record.convert(source, tmp_path / source.name, schema=schema_for(name))
        assert unpacked((tmp_path / source.name).read_bytes()) == unpacked(source.read_bytes()), name


@pytest.mark.parametrize(("old", "new"), [("0.19.0", "0.21.0"), ("0.21.0", "0.19.0")])
def test_one_version_converts_to_exactly_the_other(burn_files, tmp_path, old, new):
    record.convert(burn_files / f"burn/mnist-b-{old}.bin", tmp_path / "b.bin", schema=SCHEMA_B, burn_version=new[:4])
    assert (tmp_path / "b.bin").read_bytes() == (burn_files / f"burn/mnist-b-{new}.bin").read_bytes()


@pytest.mark.parametrize(
    ("name", "build", "schema", "version"),
    [
        ("mnist-a-0.14.0.bin", NetworkA, SCHEMA_A, "0.14"),
        ("mnist-b-0.19.0.bin", NetworkB, SCHEMA_B, "0.19"),
        ("mnist-c-0.22.bpk", lambda: NetworkB(128), None, None),
    ],
)
def test_a_model_is_saved_to_the_bytes_that_it_was_loaded_from(burn_files, tmp_path, name, build, schema, version):
    record.burn.load(burn_files / "burn" / name, model := build())
    record.burn.save(tmp_path / name, model, schema=schema, version=version)
    assert (tmp_path / name).read_bytes() == (burn_files / "burn" / name).read_bytes()


@pytest.mark.parametrize(("name", "version"), [("0.8.0", "0.11"), ("pre0.14-values", "0.13"), ("0.14.0", "0.14")])
def test_a_model_that_mirrors_the_struct_is_all_the_schema_that_bincode_needs(burn_files, name, version, tmp_path):
    original = (burn_files / f"burn/mnist-a-{name}.bin").read_bytes()
    record.burn.load(burn_files / f"burn/mnist-a-{name}.bin", model := NetworkA())
    with pytest.warns(record.RecordWarning, match="exactly these fields"):
        record.burn.save(tmp_path / "a.bin", model, version=version)
    document = storage.read_document(tmp_path / "a.bin", parse_schema(SCHEMA_A))
    claimed = document.metadata | {"version": storage.decode(original).metadata["version"]}
    assert b"".join(storage.encode(replace(document, metadata=claimed))) == original


@pytest.mark.parametrize(
    ("name", "build", "predictions"),
    [
        ("burn/mnist-a-0.8.0.bin", NetworkA, "0128456789"),
        ("burn/mnist-a-pre0.14-values.bin", NetworkA, "0123466789"),
        ("burn/mnist-a-0.14.0.bin", NetworkA, "0123466789"),
        ("burn/mnist-b-0.19.0.bin", NetworkB, "0123466789"),
        ("burn/mnist-b-0.21.0.bin", NetworkB, "0123466789"),
        ("burn/mnist-c-0.22.bpk", lambda: NetworkB(128), "0123466789"),
        ("mnist-bn-0.12.1/model-6.mpk", NetworkA, "0123456789"),
    ],
)
def test_the_networks_predict_as_stated(burn_files, digits, tmp_path, name, build, predictions):
    direct, converted = build().eval(), build().eval()
    record.burn.load(burn_files / name, direct)
    record.convert(burn_files / name, tmp_path / "weights.pt", schema=schema_for(name))
    converted.load_state_dict(torch.load(tmp_path / "weights.pt"))
    assert "".join(map(str, direct(digits).argmax(1).tolist())) == predictions
    assert torch.equal(direct(digits), converted(digits))


def test_training_resumes_with_adams_state(burn_files, expected, digits):
    folder, model = burn_files / "mnist-bn-0.12.1", NetworkA()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, eps=1e-5, weight_decay=5e-5)
    with pytest.warns(record.RecordWarning, match="second moments are zero"):
        record.burn.load(folder / "model-6.mpk", model, optimizer=optimizer, optimizer_path=folder / "optim-6.mpk")
    stored = record.read(folder / "optim-6.mpk").tensors
    for key, facts in expected["mnist-bn-0.12.1/optim-6.mpk"]["tensors"].items():
        state = optimizer.state[model.get_parameter(facts["param"].replace("gamma", "weight").replace("beta", "bias"))]
        moment = state["exp_avg" if key.endswith("1") else "exp_avg_sq"]
        assert state["step"] == 5640 and torch.equal(moment.T if moment.dim() == 2 else moment, stored[key].float())

    def loss():
        return nn.functional.cross_entropy(model.eval()(digits), torch.arange(10))

    before = loss().item()
    for _ in range(5):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    assert loss().item() < before and optimizer.state[model.fc1.weight]["step"] == 5645


def test_an_old_run_moves_to_burnpack_with_no_model(burn_files, tmp_path):
    folder, new = burn_files / "mnist-bn-0.12.1", {"optimizer_destination": tmp_path / "optim.bpk"}
    record.convert(folder / "model-6.mpk", tmp_path / "model.bpk", optimizer_source=folder / "optim-6.mpk", **new)
    old, model, states = map(record.read, (folder / "model-6.mpk", tmp_path / "model.bpk", tmp_path / "optim.bpk"))
    for name, tensor in old.tensors.items():
        assert model.tensors[name].dtype is torch.float32 and torch.equal(model.tensors[name], tensor.float())
    assert len(states.metadata) == 14
    for number, name in states.metadata.items():
        assert states.ids[f"{number}.momentum.moment_1"] == model.ids[name]
        assert states.scalars[f"{number}.momentum.time"] == 5640
        assert states.scalars[f"{number}.__rank"] == model.tensors[name].dim()


def test_an_optimizer_is_saved_as_burn_saved_it(burn_files, tmp_path):
    folder = burn_files / "tiny-0.18.0"
    model = nn.ModuleDict({"linear1": nn.Linear(1, 2), "linear2": nn.Linear(2, 1), "activation": nn.ReLU()})
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5)
    record.burn.load(folder / "model-100.mpk", model, optimizer=optimizer, optimizer_path=folder / "optim-100.mpk")
    burns_half = type("Half", (record.PrecisionSettings,), {"weights": torch.float16, "moments": torch.float16})
    paths = {"optimizer_path": tmp_path / "optim-100.mpk", "scheduler_path": tmp_path / "scheduler-100.mpk"}
    record.burn.save(
        tmp_path / "model-100.mpk", model, optimizer=optimizer, version="0.18", precision=burns_half, **paths
    )
    for name in ("model-100.mpk", "scheduler-100.mpk"):
        assert (tmp_path / name).read_bytes() == (folder / name).read_bytes()
    # Burn's order of states is arbitrary.
    ours, theirs = (storage.read_document(place / "optim-100.mpk") for place in (tmp_path, folder))
    ordered = replace(ours, item={key: ours.item[key] for key in theirs.item})
    assert b"".join(storage.encode(ordered)) == (folder / "optim-100.mpk").read_bytes()

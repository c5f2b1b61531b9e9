"""Layers, against their formulas in Burn's terms, and through every release and format."""

import gzip
import json
import struct
import warnings
from functools import partial

import cbor2
import msgpack
import pytest
import torch
from torch import nn

from fuseline import record
from fuseline.nn import FusedBatchNorm2d

pytestmark = [
    pytest.mark.filterwarnings("ignore:up to Burn", "ignore:Burn reads this bincode", "ignore:enable_nested_tensor"),
    pytest.mark.filterwarnings("ignore:Burn.s transformer layers"),
]

FILES = [
    *((".bin", f"0.{release}") for release in range(11, 22)),
    *((".mpk", f"0.{release}") for release in (11, 13, 14, 20, 21)),
    *((ending, version) for ending in (".json", ".json.gz", ".mpk.gz", ".bin.gz") for version in ("0.12", "0.21")),
    *((".bpk", f"0.{release}") for release in range(19, 23)),
]


def randomized(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.1, 1).mul_(1 if tensor.dim() < 2 else torch.randn_like(tensor).sign())
    return model.eval()


def zoo(release):
    layers = {
        "stem": nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), FusedBatchNorm2d(3), nn.Dropout()),
        "heads": nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 2, bias=False)]),
        "up": nn.ConvTranspose1d(2, 3, 2),
        "table": nn.Embedding(3, 3),
        "group": nn.GroupNorm(1, 2),
        "lstm": nn.LSTM(2, 3, num_layers=2),
        "gru": nn.GRU(2, 3, bias=False),
        "encoder": nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 3, norm_first=True), 2),
        "own": nn.ParameterDict({"scale": torch.zeros(()), "table": torch.zeros(2, 3)}),
    }
    if release >= 13:
        layers |= {"instance": nn.InstanceNorm2d(2, affine=True), "rms": nn.RMSNorm(2), "slope": nn.PReLU()}
    if release >= 14:
        layers |= {"volume": nn.Conv3d(1, 2, 1), "both": nn.LSTM(2, 2, bidirectional=True)}
    if release >= 21:
        layers |= {"rnn": nn.RNN(2, 2, nonlinearity="relu", bidirectional=True), "bare": nn.LayerNorm(2, bias=False)}
    return randomized(nn.ModuleDict(layers))


@pytest.mark.parametrize(("ending", "version"), FILES)
def test_every_layer_survives_every_release_and_format(tmp_path, assert_identical, ending, version):
    model, other = zoo(int(version[2:])), zoo(int(version[2:]))
    record.burn.save(tmp_path / f"model{ending}", model, version=version)
    (tmp_path / f"model{ending}").rename(tmp_path / "nameless")
    record.burn.load(tmp_path / "nameless", other)
    assert_identical(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("old", "new"), [(11, 21), (21, 11), (13, 14), (14, 13), (19, 20), (20, 21), (21, 20), (13, 22)]
)
def test_converting_gives_what_the_other_release_would_have_written(tmp_path, old, new):
    model, ending = zoo(min(old, new)), ".bpk" if new == 22 else ".mpk"
    record.burn.save(tmp_path / "old.mpk", model, version=f"0.{old}")
    record.burn.load(tmp_path / "old.mpk", model)
    record.burn.save(tmp_path / f"direct{ending}", model, version=f"0.{new}")
    record.convert(tmp_path / "old.mpk", tmp_path / f"converted{ending}", burn_version=f"0.{new}")
    assert (tmp_path / f"converted{ending}").read_bytes() == (tmp_path / f"direct{ending}").read_bytes()


class InBurn:
    """A saved module's layers, computed from the file's tensors as Burn does."""

    def __init__(self, module, folder):
        record.burn.save(folder / "module.bpk", nn.ModuleDict({"m": randomized(module.double())}))
        self.tensors = {name[2:]: tensor for name, tensor in record.read(folder / "module.bpk").tensors.items()}

    def linear(self, path, x):
        return x @ self.tensors[f"{path}.weight"] + self.tensors[f"{path}.bias"]

    def gate(self, path, x, hidden):
        return self.linear(f"{path}.input_transform", x) + self.linear(f"{path}.hidden_transform", hidden)

    def lstm(self, path, x, hidden, cell):
        admit, forget, emit = (
            self.gate(f"{path}.{n}_gate", x, hidden).sigmoid() for n in ("input", "forget", "output")
        )
        return emit * (forget * cell + admit * self.gate(f"{path}.cell_gate", x, hidden).tanh()).tanh()

    def norm(self, number, x):
        return nn.functional.layer_norm(x, [4], *(self.tensors[f"norm_{number}.{name}"] for name in ("gamma", "beta")))

    def attention(self, path, x, memory):
        inputs = {"query": x, "key": memory, "value": memory}
        heads = [self.linear(f"{path}.{name}", v).unflatten(1, (2, 2)).transpose(0, 1) for name, v in inputs.items()]
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.linear(f"{path}.output", mixed.transpose(0, 1).flatten(1))

    def feed_forward(self, x):
        return self.linear("pwff.linear_outer", self.linear("pwff.linear_inner", x).relu())


def test_lstm_gates_and_directions(tmp_path):
    burn = InBurn(lstm := nn.LSTM(3, 3, bidirectional=True), tmp_path)
    x, hidden, cell = torch.randn(1, 3).double(), *torch.randn(2, 2, 3).double()
    expected = [burn.lstm(path, x[0], hidden[n], cell[n]) for n, path in enumerate(("forward", "reverse"))]
    torch.testing.assert_close(lstm(x, (hidden, cell))[0][0], torch.cat(expected))


def test_gru_gates(tmp_path):
    burn, (x, hidden) = InBurn(gru := nn.GRU(3, 3), tmp_path), torch.randn(2, 1, 3).double()
    update, reset = (burn.gate(f"{name}_gate", x, hidden).sigmoid() for name in ("update", "reset"))
    new = burn.linear("new_gate.input_transform", x) + reset * burn.linear("new_gate.hidden_transform", hidden)
    torch.testing.assert_close(gru(x, hidden)[0], (1 - update) * new.tanh() + update * hidden)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("decodes", [False, True])
def test_attention_and_the_numbering_of_norms(tmp_path, norm_first, decodes):
    kind = nn.TransformerDecoderLayer if decodes else nn.TransformerEncoderLayer
    burn, (x, memory) = InBurn(layer := kind(4, 2, 4, norm_first=norm_first), tmp_path), torch.randn(2, 3, 4).double()
    steps = [lambda y: burn.attention("self_attn" if decodes else "mha", y, y)]
    steps += [lambda y: burn.attention("cross_attn", y, memory)] * decodes + [burn.feed_forward]
    y = x
    for number, step in enumerate(steps):
        # With the norm first, Burn starts with its last one.
        y = y + step(burn.norm(number or len(steps), y)) if norm_first else burn.norm(number + 1, y + step(y))
    torch.testing.assert_close(layer(x, memory) if decodes else layer(x), y)


def item_of(tmp_path, model, version, **options):
    record.burn.save(tmp_path / "model.mpk", model, version=version, **options)
    return msgpack.unpackb((tmp_path / "model.mpk").read_bytes())["item"]


def test_fields_follow_the_release(tmp_path):
    group, instance = nn.GroupNorm(1, 2), nn.InstanceNorm1d(2)
    assert list(item_of(tmp_path, group, "0.13"))[:3] == ["num_groups", "num_channels", "gamma"]
    assert list(item_of(tmp_path, group, "0.14"))[:3] == ["gamma", "beta", "num_groups"]
    assert list(item_of(tmp_path, instance, "0.13")) == ["group_norm"]
    assert [item_of(tmp_path, nn.Conv2d(1, 1, 1), v)["stride"] for v in ("0.20", "0.21")] == [[None, None], None]
    assert "gate_activation" not in item_of(tmp_path, nn.LSTM(1, 1), "0.19")
    assert item_of(tmp_path, nn.LSTM(1, 1), "0.20")["gate_activation"] == {"Sigmoid": None}
    assert item_of(tmp_path, nn.RNN(1, 1, nonlinearity="relu"), "0.21")["hidden_activation"] == {"Relu": None}
    assert [len(item_of(tmp_path, group, v)["gamma"]["id"]) for v in ("0.13", "0.14", "0.15")] == [36, 10, 13]


@pytest.mark.parametrize(
    ("value", "version", "ending"),
    [
        (torch.ones(1).half(), "0.13", b"\x01\xfb\x00\x3c\x01\x01"),
        (torch.ones(1).half(), "0.16", b"\x02\x00\x3c\x01\x01\x02"),
        (torch.ones(1).half(), "0.17", b"\x02\x00\x3c\x01\x01\x03"),
        (torch.ones(1).byte(), "0.15", b"\x01\x01\x01\x01\x0a"),
        (torch.ones(1).byte(), "0.16", b"\x01\x01\x01\x01\x0b"),
        (torch.ones(1).bool(), "0.20", b"\x01\x01\x01\x01\x0d"),
        (torch.ones(1).bool(), "0.21", b"\x01\x01\x01\x01\x0d\x00"),
    ],
)
def test_bincode_numbers_dtypes_by_release(tmp_path, assert_identical, value, version, ending):
    (model := nn.Module()).register_buffer("value", value)
    record.burn.save(tmp_path / "model.bin", model, version=version)
    assert (tmp_path / "model.bin").read_bytes().endswith(ending)
    assert_identical(record.read(tmp_path / "model.bin", schema={"value": "Param"}).tensors, {"value": value})


@pytest.mark.parametrize(("version", "offsets"), [("0.19", [24, 32]), ("0.20", [256, 264])])
def test_burnpack_is_aligned_from_0_20(tmp_path, version, offsets):
    record.burn.save(tmp_path / "model.bpk", layer := nn.Linear(3, 2), version=version)
    content = (tmp_path / "model.bpk").read_bytes()
    index = cbor2.loads(content[10 : 10 + struct.unpack_from("<I", content, 6)[0]])
    assert index["metadata"] == {"format": "burnpack", "producer": "burn", "version": f"{version}.0"}
    assert index["tensors"]["bias"]["data_offsets"] == offsets and content[-8:] == layer.bias.detach().numpy().tobytes()


def test_json_is_indented_unless_compressed(tmp_path):
    for name in ("model.json", "model.json.gz"):
        record.burn.save(tmp_path / name, nn.Linear(1, 1))
    assert (tmp_path / "model.json").read_bytes().startswith(b'{\n  "metadata": {\n    "float": "f32",')
    assert gzip.decompress((tmp_path / "model.json.gz").read_bytes()).endswith(b'"F32"}}},"_b":null}')


@pytest.mark.parametrize("ending", [".mpk", ".bin", ".bpk"])
def test_enums_take_their_variants_from_a_schema(tmp_path, assert_identical, ending):
    def build():
        blocks = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Conv1d(2, 2, 1))
        return randomized(nn.ModuleDict({"norm": nn.LayerNorm(2), "blocks": blocks, "act": nn.Tanh()}))

    layer = {"$enum": {"Conv": "Conv1d", "Dense": "Linear", "Relu": "constant"}}
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"norm": "Normalization", "blocks": [layer], "act": "Activation.Tanh"}), "utf-8-sig")
    record.burn.save(path := tmp_path / f"model{ending}", model := build(), schema=schema)
    names = record.read(path, schema=schema).tensors.keys()
    assert names >= {"norm.Layer.gamma", "blocks.0.Dense.weight", "blocks.2.Conv.bias"}
    record.burn.load(path, other := build())
    assert_identical(other.state_dict(), model.state_dict())


def test_renaming_and_the_column_layout(tmp_path, assert_identical):
    model, other = (nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2)) for _ in range(2))
    record.burn.save(
        path := tmp_path / "m.mpk", model, rename={"0": "fc1", "1": "relu", "2": "fc2"}, column_layout=["2"]
    )
    tensors = record.read(path).tensors
    assert torch.equal(tensors["fc1.weight"], model[0].weight.T) and torch.equal(tensors["fc2.weight"], model[2].weight)
    with pytest.raises(record.RecordError, match=r"missing: 0\.weight.*\n  unexpected: fc1\.weight"):
        record.burn.load(path, other)
    record.burn.load(path, other, rename={"fc1": "0", "fc2": "2"}, column_layout=["2"])
    assert_identical(other.state_dict(), model.state_dict())


def test_half_precision_leaves_batch_norms_alone_where_it_can(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model[1].running_var.fill_(1e5)
    record.burn.save(tmp_path / "model.bpk", model, precision=record.HalfPrecisionSettings)
    assert [tensor.itemsize for tensor in record.read(tmp_path / "model.bpk").tensors.values()] == [2, 2, 4, 4, 4, 4]
    with pytest.raises(record.RecordError, match=r"1\.running_var reaches 1e\+05"):
        record.burn.save(tmp_path / "model.mpk", model, precision=record.HalfPrecisionSettings, version="0.13")


def test_layers_that_burn_computed_otherwise_are_warned_of(tmp_path):
    with pytest.warns(record.RecordWarning, match=r"up to Burn 0\.16, Gru applies the reset gate"):
        record.burn.save(tmp_path / "model.mpk", nn.GRU(1, 1), version="0.16")
    with pytest.warns(record.RecordWarning, match="Gru applies the reset gate"):
        record.burn.load(tmp_path / "model.mpk", nn.GRU(1, 1))


@pytest.mark.parametrize(
    ("model", "name", "options", "message"),
    [
        (nn.Conv3d(1, 1, 1), "m.mpk", {"version": "0.13"}, "Conv3d, which came with Burn 0.14"),
        (nn.BatchNorm1d(1, affine=False), "m.mpk", {}, "has Param at gamma, and this record has nothing"),
        (nn.LSTM(2, 2, proj_size=1), "m.mpk", {}, "no counterpart to weight_hr_l0"),
        (nn.Linear(1, 1), "m.mpk", {"version": "0.22"}, "0.22 does not know burn-msgpack"),
        (nn.Linear(1, 1), "m.bpk", {"version": 0.2}, "name one from '0.11' to '0.22'"),
        (nn.Linear(1, 1), "m.txt", {}, "names none of Burn's formats"),
        (nn.Linear(1, 1), "m.bin", {"schema": {"weight": "Param"}}, "no place for bias"),
        (nn.Linear(1, 1), "m.bin", {"schema": {"a": {"b": "Dense"}}}, "schema of a.b: 'Dense' is not a known type"),
        (nn.Linear(1, 1), "m.bpk", {"column_layout": ["fc"]}, "column_layout names fc"),
    ],
)
def test_what_burn_could_not_load_is_not_written(tmp_path, model, name, options, message):
    with pytest.raises(record.RecordError, match=message):
        record.burn.save(tmp_path / name, model, **options)
    assert list(tmp_path.iterdir()) == []


def test_bincode_says_what_it_needs(tmp_path):
    record.burn.save(path := tmp_path / "model.bin", nn.ModuleDict({"fc": nn.Linear(1, 1), "relu": nn.ReLU()}))
    with pytest.raises(record.RecordError, match=r"holds 2 tensors and the model takes 1.*give a schema"):
        record.burn.load(path, nn.Linear(1, 1, bias=False))
    with pytest.raises(record.RecordError, match=r"1 bytes are left.*activations, dropouts"):
        record.read(path, schema={"fc": "Linear"})
    with pytest.raises(record.RecordError, match="bincode has no names; give the schema"):
        record.convert(path, tmp_path / "model.bpk")
    with pytest.raises(record.RecordError, match=r"use record\.burn\.load"):
        record.load(path, nn.Linear(1, 1))


def test_a_matrix_that_only_shares_its_name_is_not_loaded_untransposed(tmp_path):
    record.burn.save(path := tmp_path / "model.bpk", nn.ModuleDict({"out_proj": nn.Linear(2, 2, bias=False)}))
    before = (attention := nn.MultiheadAttention(2, 1)).out_proj.weight.clone()
    with pytest.warns(record.RecordWarning, match=r"unexpected: out_proj\.weight \(in Burn\)"):
        record.burn.load(path, attention, strict=False)
    assert torch.equal(attention.out_proj.weight, before)


def test_a_transformer_without_gelu_is_warned_of(tmp_path):
    path = tmp_path / "model.mpk"
    with warnings.catch_warnings(action="error"):
        record.burn.save(path, nn.TransformerEncoderLayer(2, 1, 2, activation="gelu"), version="0.20")
    for carry in (partial(record.burn.save, version="0.20"), record.burn.load):
        with pytest.warns(record.RecordWarning, match="GELU"):
            carry(path, nn.TransformerEncoderLayer(2, 1, 2))

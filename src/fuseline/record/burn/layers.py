"""Finds the layers, by path and in order, in a PyTorch module, in a state dict, or in a tree of Burn's."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from fuseline.frontends.pytorch.torch_internals import EXTRA_STATE
from fuseline.record.burn import catalog
from fuseline.record.burn.inference import sequence
from fuseline.record.burn.links import GATES, LINKED_KINDS, STACKS, Layer
from fuseline.record.burn.releases import LAST
from fuseline.record.burn.schema import (
    Builtin,
    Enum,
    Leaf,
    Members,
    Node,
    Option,
    Repeated,
    Struct,
    resolve,
)
from fuseline.record.burn.trees import nest
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, listed, warn
from fuseline.record.names import Names
from fuseline.record.records import is_batch_norm

_KINDS: dict[type[nn.Module], str] = {
    nn.Linear: "Linear",
    nn.Embedding: "Embedding",
    **{getattr(nn, kind): kind for kind in catalog.WEIGHT_RANKS if kind.startswith("Conv")},
    **dict.fromkeys((nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d), "InstanceNorm"),
    nn.LayerNorm: "LayerNorm",
    nn.RMSNorm: "RmsNorm",
    nn.GroupNorm: "GroupNorm",
    nn.PReLU: "PRelu",
    nn.LSTM: "Lstm",
    nn.GRU: "Gru",
    nn.RNN: "Rnn",
    nn.MultiheadAttention: "MultiHeadAttention",
    **{getattr(nn, kind): kind for kind in (*STACKS, *STACKS.values())},
}
_PARAM, _CONSTANT = Layer("Param"), Layer("constant")


def layers_of_module(model: nn.Module) -> dict[str, Layer]:
    names = Names(model)
    keys = [names.stored(key) for key in model.state_dict() if key.rpartition(".")[2] != EXTRA_STATE]
    modules = {path: _layer_of(module) for path, module in names.modules.items()}
    inside: dict[str, list[str]] = {}
    for path in (*keys, *list(modules)[1:]):
        inside.setdefault(path.rpartition(".")[0], []).append(path)

    def walk(path: str) -> Iterator[tuple[str, Layer]]:
        if layer := modules.get(path, _PARAM):
            yield path, layer
            return
        found = [entry for member in inside.get(path, []) for entry in walk(member)]
        yield from found if any(layer != _CONSTANT for _, layer in found) else [(path, _CONSTANT)]

    return dict(walk(""))


def _layer_of(module: Any) -> Layer | None:
    kind = next((_KINDS[base] for base in type(module).__mro__ if base in _KINDS), None)
    if kind in GATES:
        return Layer("Bi" * module.bidirectional + kind, module.num_layers, rectified=module.mode == "RNN_RELU")
    if kind in STACKS:
        # Burn's has no final norm, so one that has is a module of the user's own.
        if module.norm is not None or len({layer.norm_first for layer in module.layers}) != 1:
            return None
        lacks_gelu = any(map(_lacks_gelu, module.layers))
        return Layer(kind, len(module.layers), module.layers[0].norm_first, lacks_gelu=lacks_gelu)
    if kind is None:
        return Layer("BatchNorm") if is_batch_norm(module) else None
    if kind in STACKS.values():
        return Layer(kind, norm_first=module.norm_first, lacks_gelu=_lacks_gelu(module))
    return Layer(kind)


def _lacks_gelu(layer: Any) -> bool:
    activation = getattr(layer, "activation", nn.functional.gelu)
    return activation is not nn.functional.gelu and not isinstance(activation, nn.GELU)


def layers_of_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Layer]:
    """Goes by names and shapes, and warns of each layer that they leave open."""
    owned: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        path, _, name = key.rpartition(".")
        owned.setdefault(path, {})[name] = tensor
    layers: dict[str, Layer] = {}
    guesses = []
    for path, own in owned.items():
        if "in_proj_weight" in owned.get(path.rpartition(".")[0], {}) and path:
            continue
        if (layer := _guessed_layer(own)) is None:
            layers |= {join(path, name): _PARAM for name in own}
            continue
        layers[path] = layer
        if path.endswith("self_attn"):
            guesses.append(f"{path} for attention in a module of your own, and not in one of Burn's transformer layers")
        elif set(own) == {"weight"} and own["weight"].dim() <= 2:
            guesses.append(f"{path or 'the model'} for a {layer.kind}")
    _warn_of(guesses)
    return layers


def _guessed_layer(own: Mapping[str, Tensor]) -> Layer | None:
    if "running_var" in own:
        return Layer("BatchNorm")
    if "in_proj_weight" in own:
        return Layer("MultiHeadAttention")
    if (hidden := own.get("weight_hh_l0")) is not None and hidden.dim() == 2:
        kinds = [kind for kind, gates in GATES.items() if hidden.shape[0] == len(gates) * hidden.shape[1]]
        depth = sum(name.startswith("weight_hh_l") and not name.endswith("_reverse") for name in own)
        return Layer("Bi" * ("weight_hh_l0_reverse" in own) + kinds[0], depth) if kinds else None
    if "weight" not in own or own.keys() - {"weight", "bias"}:
        return None
    by_rank = {1: "LayerNorm" if "bias" in own else "RmsNorm", 2: "Linear", 3: "Conv1d", 4: "Conv2d", 5: "Conv3d"}
    return Layer(kind) if (kind := by_rank.get(own["weight"].dim())) else None


def layers_of_tree(tree: Any, schema: Node, is_guessed: bool) -> dict[str, Layer]:
    """For a tree that conforms to the last release. An enum's variant is not part of a path."""
    guesses = []

    def walk(value: Any, node: Node, path: str) -> Iterator[tuple[str, Layer]]:
        if isinstance(node, Builtin) and node.name in LINKED_KINDS:
            if node.name.startswith("Transformer"):
                guesses.append(f"{path or 'the model'} for a transformer without norm_first")
            elif is_guessed and node.name == "Linear" and value["bias"] is None:
                guesses.append(f"{path or 'the model'} for a Linear, and not an Embedding")
            yield path, Layer(node.name, len(value["layers"]) if node.name in STACKS else 1)
            return
        match node := resolve(node, LAST):
            case Leaf.PARAM | Leaf.TENSOR:
                yield path, _PARAM
            case Option(inner) if value is not None:
                yield from walk(value, inner, path)
            case Enum(variants):
                for variant, member in value.items():
                    yield from walk(member, variants[variant], path)
            case Struct(fields):
                for key, field in fields.items():
                    yield from walk(value[key], field, join(path, key))
            case Repeated() | Members():
                for index, member in enumerate(value):
                    inner = node.element if isinstance(node, Repeated) else node.members[index]
                    yield from walk(member, inner, join(path, index))

    layers = dict(walk(tree, schema, ""))
    _warn_of(guesses)
    return layers


def _warn_of(guesses: list[str]) -> None:
    if guesses:
        warn(f"the file does not say what its layers are, so it takes {listed(guesses)}; give the model to be sure")


def schema_of(layers: Mapping[str, Layer]) -> Node:
    """The Rust type that mirrors the layers: a field for each, in the same order."""
    if not layers:
        raise RecordError("there are no layers to write")
    return _schema(nest(layers))


def _schema(value: Any) -> Node:
    if isinstance(value, dict):
        return Struct({key: _schema(member) for key, member in value.items()})
    if isinstance(value, list):
        return sequence([_schema(member) for member in value])
    if value is None or value in (_PARAM, _CONSTANT):
        return Leaf.PARAM if value == _PARAM else Leaf.CONSTANT
    return Repeated(Builtin(value.kind)) if value.depth > 1 and value.kind not in STACKS else Builtin(value.kind)

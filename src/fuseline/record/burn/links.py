"""Which of Burn's tensors make up which of PyTorch's."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fuseline.record.burn import catalog
from fuseline.record.checkpoint import join
from fuseline.record.errors import RecordError, listed


@dataclass(frozen=True)
class Layer:
    """What is one module in both frameworks."""

    kind: str
    """Burn's name for it, or `Param` for a lone tensor and `constant` for a module that has none."""
    depth: int = 1
    """The layers of a transformer or a recurrent module. Burn has the latter as a list if there are several."""
    norm_first: bool = False
    rectified: bool = False
    """Whether an `Rnn` has a ReLU for its tanh."""
    lacks_gelu: bool = False
    """Whether a transformer is known to have another activation than Burn's, as PyTorch's has by default."""


@dataclass(frozen=True)
class Link:
    """PyTorch's tensor is Burn's, each transposed or not, one after another along the first axis."""

    key: str
    paths: tuple[str, ...]
    transposed: bool = False

    def fuse(self, pieces: Sequence[Tensor]) -> Tensor:
        if len({piece.shape for piece in pieces}) > 1 or (len(pieces) > 1 and pieces[0].dim() == 0):
            raise RecordError(f"{listed(self.paths)} differ in shape, so they cannot make up {self.key}")
        turned = self._turned(pieces)
        return torch.cat(turned) if len(turned) > 1 else turned[0]

    def split(self, tensor: Tensor) -> list[Tensor]:
        if len(self.paths) > 1 and (tensor.dim() == 0 or len(tensor) % len(self.paths)):
            raise RecordError(f"{self.key} of shape {list(tensor.shape)} does not split into {listed(self.paths)}")
        pieces = tensor.tensor_split(len(self.paths)) if len(self.paths) > 1 else [tensor]
        return self._turned(pieces)

    def for_weights(self, column_layout: Collection[str]) -> "Link":
        """A `Linear` in Burn's column layout stores its weight as PyTorch does, but not its optimizer's state."""
        in_columns = all(path.rpartition(".")[0] in column_layout for path in self.paths)
        return replace(self, transposed=False) if in_columns else self

    def _turned(self, pieces: Sequence[Tensor]) -> list[Tensor]:
        return [piece.T if self.transposed and piece.dim() == 2 else piece for piece in pieces]


_SAME = {"weight": "weight", "bias": "bias"}
_AFFINE = {"weight": "gamma", "bias": "beta"}
_NAMES: dict[str, dict[str, str]] = {
    **dict.fromkeys(catalog.WEIGHT_RANKS, _SAME),
    **dict.fromkeys(("LayerNorm", "RmsNorm", "GroupNorm", "InstanceNorm"), _AFFINE),
    "BatchNorm": _AFFINE | {"running_mean": "running_mean", "running_var": "running_var"},
    "PRelu": {"weight": "alpha"},
    "Param": {"": ""},
    "constant": {},
}
GATES = {
    "Lstm": ("input_gate", "forget_gate", "cell_gate", "output_gate"),
    "Gru": ("reset_gate", "update_gate", "new_gate"),
    "Rnn": ("gate",),
}
"""In PyTorch's order, which is not that of Burn's fields."""
_ATTENTIONS = {
    "TransformerEncoderLayer": {"self_attn": "mha"},
    "TransformerDecoderLayer": {"self_attn": "self_attn", "multihead_attn": "cross_attn"},
}
# Burn's number for each of PyTorch's norms, after the sublayer and before it.
_NORM_NUMBERS: dict[str, dict[bool, tuple[int, ...]]] = {
    "TransformerEncoderLayer": {False: (1, 2), True: (2, 1)},
    "TransformerDecoderLayer": {False: (1, 2, 3), True: (3, 1, 2)},
}
STACKS = {"TransformerEncoder": "TransformerEncoderLayer", "TransformerDecoder": "TransformerDecoderLayer"}
LINKED_KINDS = {*_NAMES, *GATES, *(f"Bi{kind}" for kind in GATES), "MultiHeadAttention", *_ATTENTIONS, *STACKS}


def links_of(layers: Mapping[str, Layer]) -> list[Link]:
    """All that the layers may have. The caller keeps those whose tensors exist."""
    return [link for path, layer in layers.items() for link in _links(layer, path, path)]


def _links(layer: Layer, key: str, path: str) -> Iterator[Link]:
    if layer.kind in _NAMES:
        for ours, theirs in _NAMES[layer.kind].items():
            yield Link(join(key, ours), (join(path, theirs),), (layer.kind, ours) == ("Linear", "weight"))
    elif layer.kind.removeprefix("Bi") in GATES:
        yield from _recurrent_links(layer, key, path)
    elif layer.kind == "MultiHeadAttention":
        for name in _SAME:
            projections = tuple(join(path, projection, name) for projection in ("query", "key", "value"))
            yield Link(join(key, f"in_proj_{name}"), projections, name == "weight")
        yield from _links(Layer("Linear"), join(key, "out_proj"), join(path, "output"))
    else:
        for ours, (theirs, inner) in _inner_layers(layer).items():
            yield from _links(inner, join(key, ours), join(path, theirs))


def _recurrent_links(layer: Layer, key: str, path: str) -> Iterator[Link]:
    gates = GATES[layer.kind.removeprefix("Bi")]
    for suffix, cell in _cells(layer, path).items():
        for name in _SAME:
            for side, transform in (("ih", "input_transform"), ("hh", "hidden_transform")):
                paths = tuple(join(cell, gate, transform, name) for gate in gates)
                yield Link(join(key, f"{name}_{side}_{suffix}"), paths, name == "weight")


def _cells(layer: Layer, path: str) -> dict[str, str]:
    """By the ending of PyTorch's keys, the path of each of Burn's single layers in one direction."""
    directions = {"": "forward", "_reverse": "reverse"} if layer.kind.startswith("Bi") else {"": ""}
    return {
        f"l{level}{suffix}": join(path, level if layer.depth > 1 else "", direction)
        for level in range(layer.depth)
        for suffix, direction in directions.items()
    }


def variants_of(layers: Mapping[str, Layer]) -> dict[str, None]:
    """The paths of the enum variants that are not Burn's default. It refuses a file with other ones than its own."""
    cells = (cell for path, layer in layers.items() if layer.rectified for cell in _cells(layer, path).values())
    return {join(cell, "hidden_activation", "Relu"): None for cell in cells}


def _inner_layers(layer: Layer) -> dict[str, tuple[str, Layer]]:
    if layer.kind in STACKS:
        inner = Layer(STACKS[layer.kind], norm_first=layer.norm_first)
        return {f"layers.{level}": (f"layers.{level}", inner) for level in range(layer.depth)}
    norms = enumerate(_NORM_NUMBERS[layer.kind][layer.norm_first], 1)
    return {
        **{ours: (theirs, Layer("MultiHeadAttention")) for ours, theirs in _ATTENTIONS[layer.kind].items()},
        "linear1": ("pwff.linear_inner", Layer("Linear")),
        "linear2": ("pwff.linear_outer", Layer("Linear")),
        **{f"norm{ours}": (f"norm_{theirs}", Layer("LayerNorm")) for ours, theirs in norms},
    }


def kinds_within(layer: Layer) -> set[str]:
    inner = _inner_layers(layer).values() if layer.kind in (*STACKS, *_ATTENTIONS) else []
    return {layer.kind.removeprefix("Bi")}.union(*(kinds_within(member) for _, member in inner))

"""Optimizers' records. They hold a state for each parameter id, and neither names nor hyperparameters."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuseline.record.burn import catalog
from fuseline.record.burn.conformance import conform
from fuseline.record.burn.destinations import Destination
from fuseline.record.burn.documents import Document
from fuseline.record.burn.ids import id_number, id_text
from fuseline.record.burn.inference import fits
from fuseline.record.burn.links import Link
from fuseline.record.burn.modules import Pairing
from fuseline.record.burn.schema import Builtin, Map, Ranked
from fuseline.record.burn.trees import Param, flatten, nest, params
from fuseline.record.checkpoint import OptimizerState, join, state_record
from fuseline.record.errors import RecordError, listed, warn
from fuseline.record.formats import Format
from fuseline.record.health import underflowed_moments
from fuseline.record.limits import is_count
from fuseline.record.precision import Role
from fuseline.record.records import ADAM_KEYS

_RANK = "__rank"
_ADAM = {"step": "momentum.time"} | {key: f"momentum.{field}" for field, key in ADAM_KEYS.items()}
_COUNTERPARTS = {
    "Adam": ("AdamState", _ADAM),
    "AdamW": ("AdamState", _ADAM),
    "SGD": ("SgdState", {"momentum_buffer": "momentum.velocity"}),
    "RMSprop": (
        "RmsPropState",
        {"square_avg": "square_avg.square_avg", "grad_avg": "centered.grad_avg", "momentum_buffer": "momentum.buf"},
    ),
    "Adagrad": ("AdaGradState", {"step": "lr_decay.time", "sum": "lr_decay.sum"}),
}
"""For each of PyTorch's optimizers, Burn's state and the path in it of each key."""
_EPSILON = 1e-5
_SWITCHES = {"max_exp_avg_sq": "amsgrad", "grad_avg": "centered", "momentum_buffer": "momentum"}
"""The state that exists only if a hyperparameter is set."""


@dataclass(frozen=True)
class States:
    kind: str
    by_id: dict[str, tuple[int, Any]]
    """The parameter's number of axes, and the tree of its state."""
    paths: Mapping[str, str]
    """By id, where known. Burnpack chooses a parameter group by it."""


def counterpart_of(kind: str) -> tuple[str, dict[str, str]]:
    if kind not in _COUNTERPARTS:
        raise RecordError(f"Burn has no counterpart to {kind}; only {listed(_COUNTERPARTS)} carry over")
    return _COUNTERPARTS[kind]


def holds_optimizer(document: Document) -> bool:
    if document.format is Format.BURNPACK:
        return any(name.endswith("." + _RANK) for name in document.scalars)
    states = list(document.item.values()) if isinstance(document.item, dict) else []
    return bool(states) and all(isinstance(state, dict) and list(state) == ["V1"] for state in states)


def read_states(document: Document, expected: str = "AdamState") -> States:
    """`expected` is the kind of a record that is empty, as it is before the first step."""
    if not holds_optimizer(document) and (document.item not in ({}, [], None) or document.scalars):
        raise RecordError("it is not the record of an optimizer with a state for each parameter")
    by_id = _burnpack_states(document) if document.format is Format.BURNPACK else _serde_states(document.item or {})
    for kind in (expected, *catalog.OPTIMIZER_STATES):
        if all(fits(state, Builtin(kind), has_constants=False) for _, state in by_id.values()):
            paths = {key: document.metadata.get(str(id_number(key))) for key in by_id}
            return States(kind, by_id, {key: path for key, path in paths.items() if path})
    raise RecordError(f"its states are none of {listed(catalog.OPTIMIZER_STATES)}")


def _serde_states(item: dict[str, Any]) -> dict[str, tuple[int, Any]]:
    by_id = {}
    for key, versioned in item.items():
        tag, state = (
            next(iter(versioned["V1"].items()), ("", None)) if isinstance(versioned["V1"], dict) else ("", None)
        )
        if tag not in (f"Rank{rank}" for rank in range(9)):
            raise RecordError(f"it is damaged: the state of {key} has no rank")
        by_id[key] = next((param.tensor.dim() for param in params(state).values()), int(tag[-1])), state
    return by_id


def _burnpack_states(document: Document) -> dict[str, tuple[int, Any]]:
    grouped: dict[str, dict[str, Any]] = {}
    for name, value in (*((name, param.tensor) for name, param in document.item.items()), *document.scalars.items()):
        number, _, path = name.partition(".")
        grouped.setdefault(number, {})[path] = value
    for number, entries in grouped.items():
        if not (number.isdecimal() and len(number) <= 20 and is_count(int(number)) and is_count(entries.get(_RANK))):
            raise RecordError(f"it is damaged: {number} is not a parameter's id with a rank")
    return {id_text(int(number)): (entries.pop(_RANK), nest(entries)) for number, entries in grouped.items()}


def states_document(states: States, destination: Destination) -> Document:
    destination.require_records("optimizer")
    if destination.format is not Format.BURNPACK:
        tree = {key: {"V1": {f"Rank{rank}": state}} for key, (rank, state) in states.by_id.items()}
        return destination.document(tree, Map(Ranked(Builtin(states.kind))), Role.MOMENT)
    tensors, scalars = {}, {}
    for key, (rank, state) in states.by_id.items():
        state = destination.cast(conform(state, Builtin(states.kind), destination.release), Role.MOMENT, torch.float32)
        for path, value in flatten(state | {_RANK: rank}, str(id_number(key))):
            if isinstance(value, Tensor):
                tensors[path] = Param(key, value)
            else:
                scalars[path] = value
    metadata = {str(id_number(key)): states.paths[key] for key in states.by_id if key in states.paths}
    return Document(Format.BURNPACK, destination.release, metadata, tensors, scalars)


def with_paths(states: States, model: Mapping[str, Param]) -> States:
    """Names the states after the model's parameters, and warns of those that belong to none."""
    paths = {id_number(param.id): path for path, param in model.items() if param.id is not None}
    if orphans := [key for key in states.by_id if id_number(key) not in paths]:
        if len(orphans) == len(states.by_id):
            raise RecordError("none of its ids is in the model's file; give the two files of one run")
        warn(f"the optimizer's states {listed(orphans)} belong to no parameter of the model, and are left out")
    by_id = {key: state for key, state in states.by_id.items() if id_number(key) in paths}
    return States(states.kind, by_id, {key: paths[id_number(key)] for key in by_id})


def states_to_pytorch(states: States, pairing: Pairing) -> OptimizerState:
    """It has one group without hyperparameters, of the parameters that have a state."""
    kind = next((kind for kind, (theirs, _) in _COUNTERPARTS.items() if theirs == states.kind), None)
    if kind is None:
        raise RecordError(f"PyTorch has no counterpart to {states.kind}; only {listed(_COUNTERPARTS)} carry over")
    by_number = {
        id_number(key): dict(flatten(state)) for key, (_, state) in with_paths(states, pairing.params).by_id.items()
    }
    result = OptimizerState(kind, [{"params": []}], {})
    for link in pairing.links:
        pieces = [by_number.get(id_number(pairing.params[path].id or "")) for path in link.paths]
        if found := [piece for piece in pieces if piece is not None]:
            if len(found) < len(pieces) or any(piece.keys() != found[0].keys() for piece in found):
                raise RecordError(f"{listed(link.paths)} are one parameter in PyTorch, but their states are not alike")
            result.groups[0]["params"].append(link.key)
            if state := _fused(found, link, kind):
                shape = next(value.shape for key, value in state.items() if key != "step")
                result.states[link.key] = state_record(state, shape)
    _warn_of_lost_moments(by_number.values())
    return result


def _fused(pieces: list[dict[str, Any]], link: Link, kind: str) -> dict[str, Tensor]:
    # RMSprop counts its steps only in PyTorch, and makes no use of the count.
    state = {"step": torch.zeros((), device="cpu")} if kind == "RMSprop" else {}
    for key, path in _COUNTERPARTS[kind][1].items():
        values = [piece[path] for piece in pieces if path in piece]
        if values and key != "step":
            state[key] = link.fuse(values)
        elif len(set(values)) > 1:
            raise RecordError(f"{listed(link.paths)} are one parameter in PyTorch, but have taken {values} steps")
        elif values:
            state[key] = torch.tensor(
                float(values[0]), dtype=torch.float64 if values[0] > 2**24 else None, device="cpu"
            )
    return state


def _warn_of_lost_moments(states: Iterable[dict[str, Any]]) -> None:
    if lost := sum(sum(underflowed_moments(state).values()) for state in states):
        warn(
            f"{lost:,} of Adam's second moments are zero beside a first moment that is not, as float16 leaves them. "
            f"Each will move by about lr × moment / eps, so keep Burn's eps of {_EPSILON}"
        )


def warn_of_epsilon(groups: Iterable[Mapping[str, Any]], action: str) -> None:
    if others := sorted({float(group["eps"]) for group in groups if "eps" in group} - {_EPSILON}):
        warn(
            f"Burn's files hold no hyperparameters. Its default epsilon is {_EPSILON} and this optimizer's is "
            f"{listed(map(str, others))}; {action}"
        )


def warn_of_ignored_state(saved: OptimizerState, groups: Collection[Mapping[str, Any]]) -> None:
    used = {_SWITCHES[key] for name in saved.states for key in saved.state_of(name) if key in _SWITCHES}
    if unset := sorted(setting for setting in used if not any(group.get(setting) for group in groups)):
        warn(f"Burn's optimizer ran with {listed(unset)}, and this one does not; set that to continue the same run")


def states_to_burn(saved: OptimizerState, pairing: Pairing, paths: Mapping[str, Param]) -> States:
    """`paths` are the model's parameters under their names in its file."""
    kind, keys = counterpart_of(saved.kind)
    links = {link.key: link for link in pairing.links}
    if strays := [name for name in saved.states if name not in links]:
        warn(f"the optimizer's states of {listed(strays)} are left out, as the model's file lacks those parameters")
    by_id = {}
    for link in (link for name, link in links.items() if name in saved.states):
        state = {key: value for key, value in saved.state_of(link.key).items() if value is not None}
        if "square_avg" in state:
            state["avg"] = (
                state["square_avg"] - state["grad_avg"].square() if "grad_avg" in state else state["square_avg"]
            )
        if unknown := state.keys() - {*keys, "step", "avg"}:
            raise RecordError(f"Burn's {kind} has no place for {listed(join(link.key, key) for key in unknown)}")
        named = {(keys | {"avg": "centered.avg"}).get(key): value for key, value in state.items()}
        columns = {
            path: link.split(value) if path != keys.get("step") else [int(value)] * len(link.paths)
            for path, value in named.items()
            if path is not None
        }
        for number, path in enumerate(link.paths):
            param = pairing.params[path]
            by_id[param.id or ""] = param.tensor.dim(), nest({key: pieces[number] for key, pieces in columns.items()})
    warn_of_epsilon(saved.groups, "set it, and the other hyperparameters, in Burn")
    return with_paths(States(kind, by_id, {}), paths)

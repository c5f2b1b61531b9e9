"""Rows of states, with equal ones merged."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy
import torch
from torch import Tensor

from fuseline.concepts.evidence import UNSEEN, Value, read_value
from fuseline.concepts.given import States
from fuseline.concepts.network import Network

LARGEST_KEY = 2**62


@dataclass(frozen=True)
class DistinctRows:
    columns: dict[str, Tensor]
    """The positions of the states, for each variable that some row gives."""
    repeats: Tensor
    """How many of the given rows each stands for."""
    places: Tensor
    """For each given row, which of these it is."""

    def count(self, family: Sequence[str], shape: torch.Size) -> Tensor:
        """How often each combination of states occurs, in the rows that give all of these variables."""
        counts = self.repeats.new_zeros(shape)
        if not self.columns.keys() >= set(family):
            return counts
        states = torch.stack([self.columns[name] for name in family])
        whole = (states != UNSEEN).all(0)
        return counts.index_put(tuple(states[:, whole]), self.repeats[whole], accumulate=True)


def distinct_rows(network: Network, values: Mapping[str, Value]) -> DistinctRows:
    columns = {name: _positions(network, name, value) for name, value in values.items()}
    longest = max(columns, key=lambda name: len(columns[name]), default="")
    rows = len(columns.get(longest, ()))
    for name, column in columns.items():
        if len(column) not in (1, rows):
            raise ValueError(f"{longest!r} has {rows} rows but {name!r} has {len(column)}; give the same number")
    columns = {name: column.expand(rows) for name, column in columns.items() if (column != UNSEEN).any()}
    if not columns:
        raise ValueError("the rows give no state of any variable, so there is nothing to fit")
    # A row's states are the digits of its key, which sorts far faster than the row.
    keys, bound = numpy.zeros(rows, numpy.int64), 1
    for name, column in columns.items():
        base = len(network.states(name)) + 1
        if bound * base > LARGEST_KEY:
            keys, bound = numpy.unique(keys, return_inverse=True)[1], rows
        keys, bound = keys * base + column.numpy() - UNSEEN, bound * base
    _, firsts, places, repeats = numpy.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    device = network.empty.device
    return DistinctRows(
        {name: column[torch.from_numpy(firsts)].to(device) for name, column in columns.items()},
        torch.from_numpy(repeats).to(device, torch.float64),
        torch.from_numpy(places).to(device),
    )


def _positions(network: Network, name: str, value: Value) -> Tensor:
    given = read_value(network.variables[name], value, torch.empty(0, device="cpu"))
    if isinstance(given, States):
        return torch.as_tensor(given.positions, device="cpu").view(-1)
    if (uncertain := given.present & ~given.certain).any():
        raise ValueError(
            f"fitting needs a state or a gap in each row, but row {int(uncertain.nonzero()[0])} of {name!r} is "
            "uncertain; to train on probabilities, maximise an engine's log_evidence with an optimizer"
        )
    positions = torch.arange(given.value.shape[1], dtype=given.value.dtype, device="cpu")
    return (given.value.detach() @ positions).long().masked_fill(~given.present, UNSEEN)

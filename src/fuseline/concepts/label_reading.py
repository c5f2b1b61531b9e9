"""Reads labels for variables that are not in a network."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fuseline.concepts.evidence import Values, read_value
from fuseline.concepts.members import member_values
from fuseline.concepts.names import listing, require_distinct
from fuseline.concepts.plates import members_of
from fuseline.concepts.variables import Variable


def read_labels(variables: Sequence[Variable], labels: Values) -> list[tuple[Tensor, Tensor]]:
    """For each variable or member of a plate, its float64 values [rows, ...] and the mask of the rows that have one."""
    members = members_of(variables)
    require_distinct([member.name for member in members], "the names of the variables")
    by_name = {variable.name: variable for variable in (*variables, *members)}
    if isinstance(labels, Mapping):
        # Labels of other variables do no harm: a misspelt name leaves its variable without any, which is an error.
        labels = {name: value for name, value in labels.items() if name in by_name}
    values = member_values(labels, by_name, "labels")
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    read = {each.name: read_value(each, values[each.name], like) for each in members if each.name in values}
    if unlabelled := [each.name for each in members if each.name not in read or not read[each.name].present.any()]:
        raise ValueError(f"no row has a label for {listing(unlabelled)}; give some, or leave the variable out")
    longest = max(read, key=lambda name: len(read[name].value))
    rows = len(read[longest].value)
    for name, given in read.items():
        if len(given.value) != rows:
            raise ValueError(
                f"{longest!r} has {rows} labels but {name!r} has {len(given.value)}; give one for each row"
            )
    return [(given.value.detach(), given.present) for given in read.values()]

"""Learns a sparse graph from labels."""

import math
import numbers
from collections.abc import Mapping, Sequence

import numpy
import torch

from fuseline.concepts.evidence import Values
from fuseline.concepts.label_reading import read_labels
from fuseline.concepts.models.base import Variables, as_variables, names_of
from fuseline.concepts.names import unknown
from fuseline.concepts.plates import Plate
from fuseline.concepts.structure.families import Column
from fuseline.concepts.structure.gaps import first_column, redraw_gaps
from fuseline.concepts.structure.orders import parents_under, search_order
from fuseline.concepts.structure.parents import Group, ParentChoice
from fuseline.concepts.variables import Discrete

ATTEMPTS = 40
"""How often a search tries to improve on its best order."""
PENALTY_SHARES = (0.25, 0.25, 0.25, 0.5, 0.5, 1, 1)
"""One for each graph that is learned only to fill the gaps. Gaps that are filled without an edge weaken the evidence
for it, so edges start cheap."""
DRAWS = 15
"""How often the gaps are redrawn between rounds."""
COPIES, COPIED_ROWS = 8, 10_000
"""Uncertain rows are drawn several times, to average the noise out, unless there are enough rows to do that."""


def learn_graph(
    variables: Variables,
    labels: Values,
    *,
    priorities: Mapping[str, float] | None = None,
    penalty: float = 1.0,
    seed: int = 0,
) -> dict[str, list[str]]:
    """The parents of each variable, parents first, as `GraphBottleneck` and `CausalBottleneck` take them.

    It learns an order, so there is never a cycle, and keeps the edges that pay for their parameters under the Bayesian
    information criterion. A larger `penalty` keeps fewer. Labels take the forms of `do`, and may have gaps.

    `priorities` holds what is known of the order: no variable has a parent with a higher number, and those left out
    have 0. Directions that `equivalence_class` leaves open are otherwise arbitrary.
    """
    if not 0 < penalty < math.inf:
        raise ValueError(f"the penalty is a number above zero, such as 1, not {penalty!r}")
    listed = as_variables(variables)
    for plate in listed:
        if isinstance(plate, Plate):
            raise TypeError(
                f"the members of the plate {plate.name!r} share their parents, so none can have its own; give "
                "plate.members in its place, here and to the model"
            )
    read, allowed = read_labels(listed, labels), _allowed_parents(names_of(listed), priorities or {})
    labelled = torch.stack([present for _, present in read]).any(0).nonzero().flatten().numpy()
    if (rows := len(labelled)) < 2:
        raise ValueError("a graph is learned from many rows, and these labels have one; give a column for each name")
    complete = all(present[labelled].all() for _, present in read)
    certain = all(
        ((value == 0) | (value == 1)).all()
        for variable, (value, _) in zip(listed, read, strict=True)
        if isinstance(variable, Discrete)
    )
    taken = labelled.repeat(1 if complete and certain else min(COPIES, math.ceil(COPIED_ROWS / rows)))
    random = numpy.random.default_rng(seed)
    columns = [
        first_column(value.numpy()[taken], present.numpy()[taken], isinstance(variable, Discrete), random)
        for variable, (value, present) in zip(listed, read, strict=True)
    ]
    parents = _search(columns, allowed, rows, penalty, random)
    return {listed[child].name: [listed[parent].name for parent in own] for child, own in parents.items()}


def _search(
    columns: Sequence[Column], allowed: Sequence[Group], rows: int, penalty: float, random: numpy.random.Generator
) -> dict[int, list[int]]:
    def choose(share: float, filled: bool = True) -> list[ParentChoice]:
        return [ParentChoice(child, columns, own, rows, share * penalty, filled) for child, own in enumerate(allowed)]

    order = list(range(len(columns)))
    if all(column.labelled.all() for column in columns):
        choices = choose(1)
        return parents_under(choices, search_order(choices, order, ATTEMPTS, random))
    for done, share in enumerate(PENALTY_SHARES):
        choices = choose(share, filled=done > 0)
        order = search_order(choices, order, ATTEMPTS, random)
        parents = parents_under(choices, order)
        for _ in range(DRAWS):
            redraw_gaps(columns, parents, done > 0, random)
    choices = choose(1)
    parents = parents_under(choices, search_order(choices, order, ATTEMPTS, random))
    return {child: choices[child].borne_out(own) for child, own in parents.items()}


def _allowed_parents(names: Sequence[str], priorities: Mapping[str, float]) -> list[Group]:
    if not isinstance(priorities, Mapping):
        raise TypeError(f"priorities is a dict from names to numbers, such as {{'task': 1}}, not {priorities!r}")
    for name, priority in priorities.items():
        if name not in names:
            raise unknown("variable of this graph", name, names)
        if not isinstance(priority, numbers.Real) or math.isnan(priority):
            raise ValueError(f"the priority of {name!r} is a number, higher for later variables, not {priority!r}")
    levels = [priorities.get(name, 0) for name in names]
    return [
        frozenset(parent for parent, level in enumerate(levels) if parent != child and level <= own)
        for child, own in enumerate(levels)
    ]

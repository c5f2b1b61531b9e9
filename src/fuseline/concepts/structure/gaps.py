"""Fills the gaps in labels with draws from the graph learned so far, as in structural EM (Friedman, 1997)."""

from collections.abc import Mapping, Sequence

import numpy

from fuseline.concepts.structure.families import Array, Column, draw_states, fit_family, without_gaps


def first_column(values: Array, present: Array, discrete: bool, random: numpy.random.Generator) -> Column:
    """From probabilities or numbers [rows, ...]. Each gap gets the label of another row."""
    values = values.copy()
    values[~present] = random.choice(values[present], int((~present).sum()))
    if discrete:
        # States that never occur would count as parameters, and so make edges dearer.
        occurring, positions = numpy.unique(draw_states(values, random), return_inverse=True)
        return Column(positions, present, len(occurring))
    varying = values[:, numpy.ptp(values, axis=0) > 0]
    return Column((varying - varying.mean(0)) / varying.std(0), present)


def redraw_gaps(
    columns: Sequence[Column], parents: Mapping[int, Sequence[int]], filled: bool, random: numpy.random.Generator
) -> None:
    """Fits the graph, and takes one Metropolis step in each gap, in place. The fit reads gaps only once `filled`.

    A value is proposed given its parents, so only its children decide whether it is taken.
    """
    families = {}
    for variable, own in parents.items():
        family = [columns[each] for each in (variable, *own)]
        first, *rest = family if filled else without_gaps(family)
        families[variable] = fit_family(first, rest)

    def support(variable: int, rows: Array) -> Array:
        total = numpy.zeros(len(rows))
        for child, own in parents.items():
            if variable in own:
                total += families[child].log_density(columns[child].take(rows), [columns[p].take(rows) for p in own])
        return total

    for variable, own in parents.items():
        rows, values = numpy.flatnonzero(~columns[variable].labelled), columns[variable].values
        old, old_support = values[rows], support(variable, rows)
        values[rows] = families[variable].draw(len(rows), [columns[parent].take(rows) for parent in own], random)
        refused = support(variable, rows) - old_support < -random.exponential(size=len(rows))
        values[rows[refused]] = old[refused]

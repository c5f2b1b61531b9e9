"""From a network to a BIF file."""

import itertools
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from fuseline.concepts.bif.portable import Renaming, portable_names
from fuseline.concepts.bif.scanner import WORD
from fuseline.concepts.conditionals import Table
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.warning import warn


def write_bif(network: Network, path: str | os.PathLike[str], *, portable: bool = False) -> Renaming:
    """Writes a network of tables. BIF has one kind of variable, so all are read back as categorical.

    Names that pgmpy or pyAgrum cannot read get a warning. With `portable=True` they are replaced, and the result's
    `variables` and `states` say by what.
    """
    network.require_directed("BIF")
    tables = {}
    for name in network.names:
        # A plate only names its members.
        if name in network.plates:
            continue
        if not isinstance(table := network.node(name).conditional, Table):
            raise ValueError(f"BIF holds only tables, and {name!r} has none; save this network with fuseline.record")
        tables[name] = table
    needed = portable_names({name: network.states(name) for name in tables})
    renaming = needed if portable else Renaming()
    names = {name: renaming.variables.get(name, name) for name in tables}
    states = {name: [renaming.states.get(name, {}).get(each, each) for each in network.states(name)] for name in tables}
    declarations, blocks = [], []
    for name, table in tables.items():
        kind, parents = f"discrete [ {len(states[name])} ] {{ {_list(states[name])} }}", network.parents(name)
        declarations.append(f"variable {_list([names[name]])} {{\n  type {kind};\n}}")
        cases = itertools.product(*(states[parent] for parent in parents))
        blocks.append(_probability(names[name], [names[parent] for parent in parents], cases, table))
    Path(path).write_bytes("\n".join(["network unknown {\n}", *declarations, *blocks, ""]).encode())
    if needed and not portable:
        odd = dict.fromkeys([*needed.variables, *itertools.chain(*needed.states.values())])
        warn(f"pgmpy or pyAgrum cannot read the names {listing(list(odd))} in {path}; portable=True replaces them")
    return renaming


def _probability(name: str, parents: Sequence[str], cases: Iterable[Sequence[str]], table: Table) -> str:
    # The last digit would show only the rounding of the way through logarithms.
    digits = math.floor(-math.log10(torch.finfo(table.logits.dtype).eps))
    rows = table.probabilities.reshape(-1, table.logits.shape[-1]).tolist()
    lines = [f"probability ( {_list([name])}{f' | {_list(parents)}' if parents else ''} ) {{"]
    for case, row in zip(cases, rows, strict=True):
        numbers = ", ".join(f"{probability:.{max(digits, 6)}g}" for probability in row)
        lines.append(f"  {f'({_list(case)})' if case else 'table'} {numbers};")
    return "\n".join([*lines, "}"])


def _list(names: Iterable[str]) -> str:
    written = []
    for name in names:
        if {'"', "\n", "\r"} & set(name):
            raise ValueError(
                f"BIF cannot hold the name {name!r}; leave out quotation marks and line breaks, or give portable=True"
            )
        written.append(name if WORD.fullmatch(name) else f'"{name}"')
    return ", ".join(written)

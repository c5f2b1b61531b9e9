"""From a network to a BIF file."""

import itertools
import math
import os
from collections.abc import Iterable
from pathlib import Path

import torch

from fuseline.concepts.bif.scanner import WORD
from fuseline.concepts.conditionals import Table
from fuseline.concepts.network import Network


def write_bif(network: Network, path: str | os.PathLike[str]) -> None:
    """Writes a network of tables. BIF has one kind of variable, so all are read back as categorical."""
    network.require_directed("BIF")
    variables, tables = [], []
    for name in network.names:
        table = network.node(name).conditional
        if not isinstance(table, Table):
            raise ValueError(f"BIF holds only tables, and {name!r} has none; save this network with fuseline.record")
        states = network.states(name)
        variables.append(f"variable {_list([name])} {{\n  type discrete [ {len(states)} ] {{ {_list(states)} }};\n}}")
        tables.append(_probability(network, name, table))
    Path(path).write_bytes("\n".join(["network unknown {\n}", *variables, *tables, ""]).encode())


def _probability(network: Network, name: str, table: Table) -> str:
    parents = network.parents(name)
    # The last digit would show only the rounding of the way through logarithms.
    digits = math.floor(-math.log10(torch.finfo(table.logits.dtype).eps))
    rows = table.probabilities.reshape(-1, len(network.states(name))).tolist()
    lines = [f"probability ( {_list([name])}{f' | {_list(parents)}' if parents else ''} ) {{"]
    for case, row in zip(itertools.product(*map(network.states, parents)), rows, strict=True):
        numbers = ", ".join(f"{probability:.{max(digits, 6)}g}" for probability in row)
        lines.append(f"  {f'({_list(case)})' if case else 'table'} {numbers};")
    return "\n".join([*lines, "}"])


def _list(names: Iterable[str]) -> str:
    written = []
    for name in names:
        if {'"', "\n", "\r"} & set(name):
            raise ValueError(f"BIF cannot hold the name {name!r}; leave out quotation marks and line breaks")
        written.append(name if WORD.fullmatch(name) else f'"{name}"')
    return ", ".join(written)

"""Reads labels for variables that are not in a network."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from fuseline.concepts.conditionals import Lazy
from fuseline.concepts.evidence import Values
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import members_of
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Variable


def read_labels(variables: Sequence[Variable], labels: Values) -> list[tuple[Tensor, Tensor]]:
    """For each variable or member of a plate, its float64 values [rows, ...] and the mask of the rows that have one."""
    network = Network(Node(variable, (), Lazy(nn.Linear)) for variable in variables).double().cpu()
    if isinstance(labels, Mapping):
        # Labels of other variables do no harm: a misspelt name leaves its variable without any, which is an error.
        labels = {name: value for name, value in labels.items() if name in network.variables}
    question = Question(network, [], labels=labels)
    names, read, rows = [member.name for member in members_of(variables)], question.labels, question.rows
    if unlabelled := [name for name in names if name not in read or not read[name].present.any()]:
        raise ValueError(f"no row has a label for {listing(unlabelled)}; give some, or leave the variable out")
    return [(read[name].value.detach().expand(rows, -1), read[name].present.expand(rows)) for name in names]

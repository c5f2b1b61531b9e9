"""A query after its arguments have been checked, and what every engine needs to know about it."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fuseline.concepts.conditionals import Table
from fuseline.concepts.evidence import Given, Values, read_value
from fuseline.concepts.logarithms import log
from fuseline.concepts.names import as_names
from fuseline.concepts.network import Network
from fuseline.concepts.variables import Continuous, Discrete, Embedding

Names = str | Iterable[str] | None


class Question:
    """The checked arguments of a query. `variables=None` asks for all but the embeddings.

    `evidence`, `do` and `labels` map names to objects with a `value` for each row and a mask of the rows where it is
    `present`. An input counts as set, since seeing and setting are the same for it. `order` lists the variables that
    can affect the answer, parents first, and `rows` is the size of the batch.
    """

    def __init__(
        self,
        network: Network,
        variables: Names = None,
        evidence: Values | None = None,
        do: Values | None = None,
        labels: Values | None = None,
    ) -> None:
        self.network = network
        if variables is None:
            variables = [name for name in network.names if name not in network.embeddings]
        self.variables = tuple(network.variable(name).name for name in as_names(variables))
        self.evidence = self._read("evidence", evidence)
        self.do = self._read("do", do)
        self.labels = self._read("labels", labels)
        self.rows = self._count_rows()
        self._check_evidence()
        needed = {*self.variables, *self.evidence, *self.labels}
        self._parents: dict[str, tuple[str, ...]] = {}
        for name in network.order[::-1]:
            if name in needed:
                parents = self._parents[name] = () if self.is_set(name) else network.parents(name)
                needed.update(parents)
        self.order = tuple(self._parents)[::-1]
        for name in network.inputs:
            if name in needed and not self.is_set(name):
                raise ValueError(f"{name!r} is an input; give it for every row, as in evidence={{{name!r}: ...}}")

    def _read(self, argument: str, values: Values | None) -> dict[str, Given]:
        if not isinstance(values, Mapping | None):
            raise TypeError(f"{argument} is a dict from variables' names to values, not a {type(values).__name__}")
        found, like = {}, self.network.empty
        for name, value in (values or {}).items():
            variable = self.network.variable(name)
            if value is not None:
                found[name] = read_value(variable, value, like, likelihood=argument == "evidence")
        return found

    def _count_rows(self) -> int:
        first, rows = None, 1
        for name, given in [*self.evidence.items(), *self.do.items(), *self.labels.items()]:
            count = given.value.shape[0]
            if count != 1 and first is None:
                first, rows = name, count
            elif count not in (1, rows):
                raise ValueError(f"{first!r} has {rows} rows but {name!r} has {count}; give the same number, or one")
        return rows

    def _check_evidence(self) -> None:
        for name, seen in list(self.evidence.items()):
            variable = self.network.variables[name]
            is_input = name in self.network.inputs
            if name in self.do and (
                is_input or (not isinstance(variable, Discrete) and (seen.present & self.do[name].present).any())
            ):
                raise ValueError(f"{name!r} is both seen and set; to imagine another value, use counterfactual()")
            if is_input:
                if not seen.known and not (seen.everywhere and ((seen.value > 0).sum(-1) == 1).all()):
                    raise ValueError(f"{name!r} is an input and has no prior, so every row must give one value for it")
                del self.evidence[name]
                value = seen.value if seen.known else (seen.value > 0).to(seen.value)
                self.do[name] = Given(value, seen.present, everywhere=True, known=True)
            elif isinstance(variable, Embedding):
                raise ValueError(f"{name!r} is computed from its parents and cannot be seen; set it with do= instead")

    def is_set(self, name: str) -> bool:
        """Whether `do` cuts the variable from its parents in every row."""
        return name in self.do and self.do[name].everywhere

    def parents(self, name: str) -> tuple[str, ...]:
        return () if self.is_set(name) else self.network.parents(name)

    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each variable, the random ones that it depends on directly or through embeddings."""
        found = {name: self._parents[name] for name in self.order}
        embeddings = self.network.embeddings
        if embeddings:
            for name in self.order:
                random: list[str] = []
                for parent in found[name]:
                    random += found[parent] if parent in embeddings else [parent]
                found[name] = tuple(dict.fromkeys(random))
        return found

    def predict(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        """A variable's log-probabilities, mean and log deviation, or value, with `do` applied.

        Values and result have the shape [worlds, rows, ...], where either axis may be one. A world is a draw of a
        sampler or one combination of states, and what does not differ between worlds is computed once.
        """
        variable, setting = self.network.variables[name], self.do.get(name)
        if setting is None:
            return self._evaluate(name, values)
        value = setting.value
        if isinstance(variable, Discrete):
            value = log(value)
        elif isinstance(variable, Continuous):
            # A set number has no spread.
            value = torch.cat([value, torch.full_like(value, -torch.inf)], -1)
        return value.unsqueeze(0) if setting.everywhere else setting.over(self._evaluate(name, values), value)

    def _evaluate(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        node = self.network.node(name)
        inputs = [values[parent] for parent in node.parents]
        worlds = max([1, *(value.shape[0] for value in inputs)])
        rows = self.rows if any(value.shape[1] != 1 for value in inputs) else 1
        flat = [value.expand(worlds, rows, *value.shape[2:]).flatten(0, 1) for value in inputs]
        output: Tensor = node([self.network.variables[parent] for parent in node.parents], flat)
        if isinstance(node.conditional, Table):
            # A table may be wider than the modules that read it.
            output = output.to(self.network.empty.dtype)
        return torch.unflatten(output, 0, (worlds, rows))

    def expand(self, name: str, value: Tensor) -> Tensor:
        """A value with rows first as an answer holds it: with all its rows, and a number without an axis."""
        value = value.expand(self.rows, *value.shape[1:])
        return value[:, 0] if isinstance(self.network.variables[name], Continuous) else value

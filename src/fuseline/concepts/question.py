"""A query after its arguments have been checked, and what every engine needs to know about it."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fuseline.concepts.answer import Answer
from fuseline.concepts.batches import fold_batch
from fuseline.concepts.conditionals import Table
from fuseline.concepts.evidence import Given, Value, Values, as_values, read_value
from fuseline.concepts.logarithms import log
from fuseline.concepts.names import as_names
from fuseline.concepts.network import Network
from fuseline.concepts.plate_values import by_member, read_together
from fuseline.concepts.plates import Plate
from fuseline.concepts.variables import Continuous, Discrete, Embedding, Normal

Names = str | Iterable[str] | None


class Question:
    """The checked arguments of a query. `variables=None` asks for all but the embeddings.

    `evidence`, `do` and `labels` map names to objects with a `value` for each row and a mask of the rows where it is
    `present`. An input counts as set, since seeing and setting are the same for it. `order` lists the variables that
    can affect the answer, parents first, and `rows` is the size of the batch, with all of its `batch_axes` in one.

    With `whole_plates`, a plate whose members are neither seen, set nor read apart stands in `order` and `labels` in
    their place, as one variable with an axis for them. `whole` holds those plates.
    """

    def __init__(
        self,
        network: Network,
        variables: Names = None,
        evidence: Values | None = None,
        do: Values | None = None,
        labels: Values | None = None,
        *,
        batch_axes: int = 1,
        whole_plates: bool = False,
    ) -> None:
        self.network = network
        if variables is None:
            variables = [name for name in network.names if name not in network.embeddings]
        self.variables = network.members(as_names(variables))
        arguments = {"evidence": evidence, "do": do, "labels": labels}
        given = [as_values(values, network.variables, argument) for argument, values in arguments.items()]
        batch, (seen, settings, labelled) = ((), given) if batch_axes == 1 else fold_batch(given, batch_axes)
        self.evidence, self.do, self.labels = self._read(seen, likelihood=True), self._read(settings), {}
        self.whole: dict[str, Plate] = {}
        for plate in network.sealed_plates if whole_plates else ():
            self._keep_whole(plate, labelled)
        self.labels.update(self._read(labelled))
        self.rows = self._count_rows()
        self.batch_shape = batch or (self.rows,)
        self._check_evidence()
        self._find_order()

    def _read(self, values: dict[str, Value], likelihood: bool = False) -> dict[str, Given]:
        if not values:
            return {}
        variables, like = self.network.variables, self.network.empty
        for plate in self.network.plates.values():
            values = by_member(plate, values)
        return {
            name: value if isinstance(value, Given) else read_value(variables[name], value, like, likelihood)
            for name, value in values.items()
        }

    def _keep_whole(self, plate: Plate, labels: dict[str, Value]) -> None:
        """If it can be. Its labels are then taken out of the others."""
        names = {plate.name, *plate.names}
        if not names.isdisjoint([*self.evidence, *self.do]):
            return
        if not names.isdisjoint(labels):
            if (together := read_together(plate, labels, self.network.empty)) is None:
                return
            self.labels[plate.name] = together
            for name in names & labels.keys():
                del labels[name]
        self.whole[plate.name] = plate

    def _find_order(self) -> None:
        network = self.network
        weighed = (name for potential in network.potentials for name in potential.scope)
        needed = {*self.variables, *self.evidence, *self.labels, *weighed}
        for plate in self.whole.values():
            if not needed.isdisjoint(plate.names):
                needed = needed.difference(plate.names) | {plate.name}
        self._parents: dict[str, tuple[str, ...]] = {}
        parents_of = self.parents if self.whole or self.do else network.parents
        for name in network.order[::-1]:
            if name in needed:
                parents = self._parents[name] = parents_of(name)
                needed.update(parents)
        self.order = tuple(self._parents)[::-1]
        for name in network.inputs:
            if name in needed and not self.is_set(name):
                raise ValueError(f"{name!r} is an input; give it for every row, as in evidence={{{name!r}: ...}}")

    def before_evidence(self) -> "Question":
        """The question that asks for nothing and sees nothing, in the same world."""
        prior = copy.copy(self)
        prior.variables, prior.evidence = (), {}
        prior._find_order()
        return prior

    def _count_rows(self) -> int:
        first, rows = None, 1
        for name, given in [*self.evidence.items(), *self.do.items(), *self.labels.items()]:
            count = given.rows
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
        for name, setting in self.do.items() if self.network.potentials else ():
            if isinstance(self.network.variables[name], Discrete) and (setting.present & ~setting.certain).any():
                raise ValueError(f"among potentials, do sets {name!r} to one state; ask for each, and mix the answers")

    def is_set(self, name: str) -> bool:
        """Whether `do` cuts the variable from its parents in every row."""
        return name in self.do and self.do[name].everywhere

    def parents(self, name: str) -> tuple[str, ...]:
        if name in self.whole:
            return (self.whole[name].layer,)
        return () if self.is_set(name) else self.network.parents(name)

    def is_random(self, name: str) -> bool:
        """Whether its parents only give it a distribution."""
        return not isinstance(self.network.variables[name], Embedding) or name in self.whole

    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each variable, the random ones that it depends on directly or through embeddings."""
        found = {name: self._parents[name] for name in self.order}
        for name in self.order if self.network.embeddings else ():
            found[name] = self.random_behind(found[name], found)
        return found

    def random_behind(self, names: Iterable[str], sources: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
        """The names, with each embedding replaced by its sources."""
        return tuple(dict.fromkeys(n for name in names for n in ([name] if self.is_random(name) else sources[name])))

    def predict(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        """A variable's log-probabilities, normal distribution, or value, with `do` applied.

        Values and result have the shape [worlds, rows, ...], where either axis may be one. A world is a draw of a
        sampler or one combination of states, and what does not differ between worlds is computed once.
        """
        variable, setting = self.network.variables[name], self.do.get(name)
        if setting is None:
            return self._evaluate(name, values)
        value = setting.value
        if isinstance(variable, Discrete):
            value = log(value)
        elif isinstance(variable, Normal):
            value = variable.certain(value)
        return value.unsqueeze(0) if setting.everywhere else setting.over(self._evaluate(name, values), value)

    def _evaluate(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        if plate := self.whole.get(name):
            return plate.decode(values[plate.layer])
        node = self.network.node(name)
        if (conditional := node.conditional) is None:
            # Only potentials weigh its states.
            return self.network.empty.new_zeros(1, 1, len(self.network.states(name))).log_softmax(-1)
        output = self.apply(node, node.parents, values)
        # A table may be wider than the modules that read it.
        return output.to(self.network.empty.dtype) if isinstance(conditional, Table) else output

    def apply(self, part: nn.Module, names: tuple[str, ...], values: Mapping[str, Tensor]) -> Tensor:
        """What a node or a potential makes of these variables' values, in every world and row."""
        inputs = [values[name] for name in names]
        worlds = max([1, *(value.shape[0] for value in inputs)])
        rows = self.rows if any(value.shape[1] != 1 for value in inputs) else 1
        whole = (
            each if each.shape[:2] == (worlds, rows) else each.expand(worlds, rows, *each.shape[2:]) for each in inputs
        )
        flat = [value.flatten(0, 1) for value in whole]
        return torch.unflatten(part([self.network.variables[name] for name in names], flat), 0, (worlds, rows))

    def expand(self, name: str, value: Tensor) -> Tensor:
        """A value with rows first as an answer holds it: with all its rows, and a number without an axis."""
        value = value if value.shape[0] == self.rows else value.expand(self.rows, *value.shape[1:])
        variable = self.whole[name].kind if name in self.whole else self.network.variables[name]
        return value[..., 0] if isinstance(variable, Continuous) else value

    def answer(self, marginals: dict[str, Tensor], log_evidence: Tensor | None = None, **others: Any) -> Answer:
        """From the fields of an `Answer` with rows first, which become the batch's axes again."""
        fields = {"marginals": marginals, "log_evidence": log_evidence, **others}
        if len(self.batch_shape) > 1:
            fields = {name: self.unfold(value) for name, value in fields.items()}
        return Answer(variables=self.network.variables, batch_axes=len(self.batch_shape), **fields)

    def unfold(self, value: Any) -> Any:
        """A tensor, or each in a dict, with the batch's axes in place of its rows."""
        if isinstance(value, dict):
            return {name: self.unfold(each) for name, each in value.items()}
        is_folded = isinstance(value, Tensor) and len(self.batch_shape) > 1
        return torch.unflatten(value, 0, self.batch_shape) if is_folded else value

"""Variational autoencoders whose decoders read concepts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from fuseline.concepts.checks import as_count
from fuseline.concepts.conditionals import Lazy
from fuseline.concepts.engines.sweep import Choose, drawing, mean, sweep
from fuseline.concepts.engines.variational import VariationalInference
from fuseline.concepts.evidence import Given, Values
from fuseline.concepts.models.base import FEATURES, INPUT, ConceptModel, Variables, as_variables, linear_node, names_of
from fuseline.concepts.modes import evaluating
from fuseline.concepts.names import listing
from fuseline.concepts.network import Network
from fuseline.concepts.nodes import Node
from fuseline.concepts.plates import members_of
from fuseline.concepts.question import Question
from fuseline.concepts.variables import Discrete, Embedding, MultivariateNormal, Variable

LATENT, CONCEPT_LATENT, CODE, PIXELS = "latent", "concept latent", "code", "pixels"


class Autoencoder(ConceptModel, ABC):
    """A concept model that reads an input's concepts and latent vectors, which are its tasks, and can go back.

    `generator` is the network from those to the "pixels". `engine` bounds their probability, with a part of `network`
    as its guide.
    """

    def __init__(
        self,
        backbone: nn.Module,
        features: int,
        concepts: Variables,
        decoder: nn.Module,
        pixels: int,
        *,
        latent: int = 16,
        deviation: float = 0.3,
        samples: int = 1,
        temperature: float | None = 1.0,
        concept_weight: float = 1.0,
    ) -> None:
        if not isinstance(decoder, nn.Module):
            raise TypeError(f"the decoder is an nn.Module, not a {type(decoder).__name__}")
        if not 0 < deviation < math.inf:
            raise ValueError(f"the deviation is a number above zero, such as 0.3, not {deviation!r}")
        variables, read = as_variables(concepts), Embedding(FEATURES, features)
        vector, causes = MultivariateNormal(LATENT, latent, independent=True), self._causes(variables)
        # Concepts are read straight from the features. Read through a latent draw, they would often be wrong where
        # labels are missing, and the decoder would learn to ignore them.
        guide = [linear_node(each, [read]) for each in variables]
        guide += [linear_node(vector, [read, *variables]), *(linear_node(cause, variables) for cause in causes)]
        super().__init__(backbone, features, guide, names_of([vector, *causes]), concept_weight=concept_weight)
        code = [vector, *members_of(variables)]
        nodes = [
            *(Node(each, (), Zeros(each.outputs)) for each in (vector, *causes)),
            *(Node(each, names_of(causes), Lazy(nn.Linear)) for each in variables),
            Node(Embedding(CODE, sum(each.width for each in code)), names_of(code), nn.Identity()),
            Node(MultivariateNormal(PIXELS, pixels, independent=True), CODE, Noisy(decoder, pixels, deviation)),
            # Only the guide reads it. As an input, it lets one run of the backbone serve the labels and the bound.
            Node(read),
        ]
        self.engine = VariationalInference(Network(nodes), guide, samples=samples, temperature=temperature)

    @staticmethod
    @abstractmethod
    def _causes(concepts: list[Variable]) -> list[Variable]:
        """The standard normal vectors from which the generator predicts the concepts."""

    @property
    def generator(self) -> Network:
        return self.engine.network

    @property
    def decoder(self) -> nn.Module:
        """Like the backbone, a module that `fuseline.compile` speeds up."""
        return self.generator.node(PIXELS).get_submodule("conditional.decoder")

    @torch.no_grad()
    def generate(self, rows: int, do: Values | None = None) -> Tensor:
        """The decoder's output for new draws of all that `do` does not set. The model runs in evaluation mode.

        If `rows` is one, all the rows of `do` share its draws.
        """
        rows = as_count("rows", rows)
        return self._decode(self._setting(do, self.tasks, rows), drawing((1, rows)))

    @torch.no_grad()
    def reconstruct(self, x: Tensor, do: Values | None = None, *, labels: Values | None = None) -> Tensor:
        """The decoder's output for the likeliest concepts and latent vector of `x`, after `do` has changed some.

        `labels` say what the concepts of `x` are, where that is known. The model runs in evaluation mode.
        """
        # The latent vector is what the true concepts leave unexplained, so it must be read before any is changed.
        reading = Question(self.network, self.concepts + self.tasks, {INPUT: x}, labels)
        with evaluating(self):
            read = sweep(reading, _likeliest, {})[0]
        question = self._setting(do, [LATENT], reading.rows)

        def choose(variable: Variable, prediction: Tensor) -> Tensor:
            setting = question.do.get(variable.name)
            return read[variable.name] if setting is None else setting.over(read[variable.name])

        return self._decode(question, choose)

    def _setting(self, do: Values | None, vectors: Sequence[str], rows: int) -> Question:
        # Asking for all keeps the random numbers of a seed the same, whatever is set.
        question = Question(self.generator, [CODE, *self.tasks], do=do)
        for name in question.do:
            if name not in (*self.concepts, *vectors):
                raise ValueError(f"do cannot set {name!r} here; set concepts or {listing(vectors)}")
        if 1 != rows != question.rows != 1:
            raise ValueError(f"do has {question.rows} rows, but {rows} are to be made; give the same number, or one")
        question.rows = rows if question.rows == 1 else question.rows
        return question

    def _decode(self, question: Question, choose: Choose) -> Tensor:
        with evaluating(self):
            code = sweep(question, choose, {})[0][CODE][0]
            output: Tensor = self.decoder(code)
        return output

    def _penalty(self, question: Question, values: Mapping[str, Tensor]) -> Tensor:
        """Minus the bound, for each pixel, so that the concepts' weight need not grow with the input."""
        if INPUT not in question.do:
            raise ValueError("the loss compares the decoder's output with x, so x cannot be None")
        evidence: dict[str, object] = {PIXELS: question.do[INPUT].value, FEATURES: values[FEATURES][0]}
        for name, label in question.labels.items():
            if plate := question.whole.get(name):
                for place, member in enumerate(plate.names):
                    evidence[member] = Given(
                        label.value[:, place], label.present[:, place], label.everywhere, label.known
                    )
            else:
                evidence[name] = label
        do = {name: setting for name, setting in question.do.items() if name in self.concepts + self.tasks}
        bound: Tensor = self.engine([], evidence, do).bound
        return -bound.mean() / self.generator.variables[PIXELS].width


class ConditionalVAE(Autoencoder):
    """Each concept and a latent vector are drawn independently, and the decoder makes the input from them.

    The decoder receives the `latent` numbers and then the concepts, and returns `pixels` numbers a row, from which
    the input strays by `deviation`. Concepts are predicted from the backbone's features, and the latent vector from
    features and concepts. `samples` and `temperature` are those of `VariationalInference`.
    """

    @staticmethod
    def _causes(concepts: list[Variable]) -> list[Variable]:
        return []


class ConceptBottleneckVAE(Autoencoder):
    """Latent numbers are drawn first. One part of them decides the concepts, and the decoder gets those and the rest.

    So the model learns which concepts go together, and their part of the latent space reaches the decoder through
    them alone. The arguments are those of `ConditionalVAE`, with `latent` the size of the rest.
    """

    @staticmethod
    def _causes(concepts: list[Variable]) -> list[Variable]:
        return [MultivariateNormal(CONCEPT_LATENT, sum(each.width for each in concepts), independent=True)]


class Noisy(nn.Module):
    """Predicts a normal vector around the decoder's output."""

    def __init__(self, decoder: nn.Module, pixels: int, deviation: float) -> None:
        super().__init__()
        self.decoder, self.pixels, self.deviation = decoder, pixels, deviation

    def forward(self, code: Tensor) -> Tensor:
        means: Tensor = self.decoder(code)
        if means.shape[:1] != code.shape[:1] or math.prod(means.shape[1:]) != self.pixels:
            raise ValueError(
                f"the decoder returned the shape {list(means.shape)}, but must return pixels={self.pixels} numbers for "
                f"each of {len(code)} rows"
            )
        # Half precision would round the logarithm of the deviation.
        means = means.reshape(len(code), self.pixels).to(code.dtype)
        return functional.pad(means, (0, self.pixels), value=math.log(self.deviation))


class Zeros(nn.Module):
    """Predicts a standard normal vector."""

    zeros: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.register_buffer("zeros", torch.zeros(outputs), persistent=False)

    def forward(self) -> Tensor:
        return self.zeros


def _likeliest(variable: Variable, prediction: Tensor) -> Tensor:
    if not isinstance(variable, Discrete):
        return mean(variable, prediction)
    state = functional.one_hot(prediction.argmax(-1), len(variable.states)).to(prediction)
    return state.masked_fill(prediction.isnan(), math.nan)

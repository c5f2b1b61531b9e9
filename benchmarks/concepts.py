"""Races exact inference on a BIF network against pyAgrum, pgmpy and PyC, on one thread.

    pip install pyagrum==3.3.1 pgmpy==1.1.2 pytorch-concepts==1.0.0a7
    python benchmarks/concepts.py alarm.bif

Each row sees each variable with a chance of one in five, in a state drawn from the network. The peers answer one row at
a time, so they are timed on some of the rows.
"""

import argparse
import itertools
from functools import partial

import pyagrum
import torch
import torch_concepts
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader

from fuseline import concepts
from fuseline.tools.timing import favour_peers, race

ROWS, SEEN = 1024, 0.2
PYAGRUM_ROWS, PYC_ROWS, SINGLE_ROWS = 32, 4, 8
# The peers read tables that are rounded to seven digits, or hold them in float32.
TOLERANCE = 1e-5


def pyagrum_marginals(engine, names, evidence):
    engine.setEvidence(evidence)
    engine.makeInference()
    return [engine.posterior(name) for name in names]


def pyagrum_targets(engine, names, evidence):
    engine.setTargets(set(names))
    return pyagrum_marginals(engine, names, evidence)


def pgmpy_marginals(engine, names, evidence):
    """A call for each: one call for all of them would build their joint."""
    return [engine.query([name], evidence, show_progress=False).values for name in names]


class Lookup(torch.nn.Module):
    """A table as PyC wants it: from the parents' one-hot vectors, side by side, to probabilities."""

    def __init__(self, table):
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, parents):
        return self.table[tuple(part.argmax(-1) for part in parents.split(self.table.shape[:-1], -1))]


class Prior(Lookup):
    def forward(self):
        return self.table


def pyc_engine(network):
    variables = {
        name: torch_concepts.ConceptVariable(
            name, distribution=torch.distributions.OneHotCategorical, size=len(network.states(name))
        )
        for name in network.names
    }
    factors = [
        torch_concepts.nn.ParametricCPD(
            variables[name],
            {
                "probs": (Lookup if network.parents(name) else Prior)(
                    network.node(name).conditional.probabilities.float()
                )
            },
            parents=[variables[parent] for parent in network.parents(name)],
        )
        for name in network.names
    ]
    model = torch_concepts.nn.BayesianNetwork(list(variables.values()), factors)
    return torch_concepts.nn.PgmpyVariableElimination(model)


def require_equal(peer, theirs, ours):
    for their, our in zip(theirs, ours, strict=True):
        assert (torch.as_tensor(their) - our).abs().max() < TOLERANCE, f"{peer} differs: {their} against {our}"


def in_turn(ask, questions, count):
    """Each call answers the next rows, so that nobody is timed on a question that it has planned before."""
    upcoming = itertools.cycle(questions)
    return lambda: [ask(*question) for question in itertools.islice(upcoming, count)], count


@torch.no_grad()
def compare(path, rounds):
    network = concepts.read_bif(path)
    ours = concepts.ExactInference(network)
    drawn = {name: states[:, 0] for name, states in concepts.AncestralInference(network, ROWS).sample().items()}
    batch = {name: states.masked_fill(torch.rand(ROWS) >= SEEN, -1) for name, states in drawn.items()}
    rows = [
        {name: network.states(name)[states[row]] for name, states in batch.items() if states[row] >= 0}
        for row in range(ROWS)
    ]
    everything = [([name for name in network.names if name not in seen], seen) for seen in rows]
    one = [([names[row % len(names)]], seen) for row, (names, seen) in enumerate(everything)]

    kinds = {"pyAgrum, lazy": pyagrum.LazyPropagation, "pyAgrum, Shafer-Shenoy": pyagrum.ShaferShenoyInference}
    model = pyagrum.loadBN(path)
    agrum = {name: partial(pyagrum_marginals, kind(model)) for name, kind in kinds.items()}
    targeted = {name: partial(pyagrum_targets, kind(model)) for name, kind in kinds.items()}
    pgmpy = partial(pgmpy_marginals, VariableElimination(BIFReader(path).get_model()))
    # PyC takes a batch if all its rows see the same variables.
    unseen, shared = everything[0][0], {name: drawn[name][:PYC_ROWS] for name in rows[0]}
    one_hot = {name: torch.eye(len(network.states(name)))[states] for name, states in shared.items()}
    pyc = partial(pyc_engine(network).query, unseen, one_hot)

    answer = ours(network.names, batch)
    for row, (names, seen) in enumerate(everything[:PYAGRUM_ROWS]):
        expected = [answer[name][row] for name in names]
        for peer, ask in agrum.items():
            require_equal(peer, [table.tolist() for table in ask(names, seen)], expected)
        if row < SINGLE_ROWS:
            require_equal("pgmpy", pgmpy(names, seen), expected)
            require_equal("a single row", ours(names, seen).values(), expected)
    theirs = pyc().probs
    require_equal("PyC", [theirs[name].tensor for name in unseen], ours(unseen, shared).values())

    # Ours gets its batch as the peers get their rows, by states' names.
    named = {name: [seen.get(name) for seen in rows] for name in network.names}
    races = {
        f"All marginals, {ROWS} rows": {
            "Fuseline": (partial(ours, network.names, named), ROWS),
            **{name: in_turn(ask, everything, PYAGRUM_ROWS) for name, ask in agrum.items()},
            "PyC": (pyc, PYC_ROWS),
        }
    }
    for title, questions in (("All marginals, one row", everything), ("One marginal, one row", one)):
        engines = {"Fuseline": ours, "Fuseline, with gradients": torch.enable_grad()(ours.query)}
        engines |= {**(targeted if questions is one else agrum), "pgmpy": pgmpy}
        races[title] = {name: in_turn(ask, questions[SINGLE_ROWS:], SINGLE_ROWS) for name, ask in engines.items()}
    for title, contenders in races.items():
        medians = race({name: run for name, (run, _) in contenders.items()}, range(rounds))
        per_row = {name: medians[name] / count for name, (_, count) in contenders.items()}
        print(title)
        for name, seconds in per_row.items():
            print(f"  {name:<25}{seconds * 1e3:9.4f} ms a row{seconds / per_row['Fuseline']:9.2f}×", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", help="a BIF file")
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    favour_peers()
    torch.set_num_threads(1)
    pyagrum.setNumberOfThreads(1)
    torch.manual_seed(0)
    compare(arguments.network, arguments.rounds)


if __name__ == "__main__":
    main()

"""Races `fit_tables` against pgmpy's EM on rows drawn from a BIF network, on one thread.

    pip install pgmpy==1.1.2
    python benchmarks/concept_tables.py asia.bif

Both get the same pandas frame of states' names, and neither has a prior. Fuseline's exact engine scores all fitted
tables on all the rows.

pgmpy's EM sums only over variables that no row gives. It drops every row that has a gap, and counts the rest once. So:

- "As given" hands it the frame with NaN, and so races a count of the complete rows against EM on all rows. Fuseline is
  timed until it is at least as likely, and until it converges. Tables from so few rows can make other rows impossible,
  so pgmpy's are scored with their zeros raised to 1e-10, as its own EM does.
- "The same EM" makes pgmpy use every row. Each variable is declared latent, and gets a child that shows its state or
  "gap". Both start from the same tables and run the same iterations, so their likelihoods must agree. This has pgmpy
  list all joint states for each distinct row, so it suits only small networks, and runs once.
- "One hidden variable" is what pgmpy's EM is made for: no gaps, but one column left out. Again the start and the
  iterations are the same.
"""

import argparse
import logging
import time
from functools import partial

import numpy
import pandas
import torch
from pgmpy.factors.discrete import TabularCPD
from pgmpy.parameter_estimator import DiscreteEM

from fuseline.concepts import AncestralInference, ExactInference, Lazy, Network, Node, Table, read_bif
from fuseline.concepts.fitting import fit_tables
from fuseline.concepts.pgmpy_models import to_pgmpy
from fuseline.tools.timing import favour_peers, race

FLOOR, AGREEMENT, HIDDEN_ITERATIONS = 1e-10, 1e-6, 20


def draw(network, rows):
    drawn = AncestralInference(network, rows).sample()
    return pandas.DataFrame({name: numpy.array(network.states(name))[drawn[name][:, 0]] for name in network.names})


def with_tables(network, make):
    return Network(Node(network.variables[name], network.parents(name), make(name)) for name in network.names)


def probabilities(network, name):
    return network.node(name).conditional.probabilities


def log_likelihood(network, frame):
    floored = with_tables(network, lambda name: Table(probabilities(network, name).clamp(min=FLOOR)))
    return float(ExactInference(floored)([], frame).log_evidence.sum())


def ours(start, frame, **options):
    network = with_tables(start, lambda name: Table(probabilities(start, name)))
    fit = fit_tables(network, frame, prior=0, **options)
    return network, fit.iterations


def theirs(model, frame, names, **options):
    """The fitted tables of these variables."""
    estimator = DiscreteEM(state_names=model.states, show_progress=False, **options)
    return [table for table in estimator.fit(model, frame).parameters_ if table.variable in names]


def as_network(start, tables):
    found = {}
    for table in tables:
        family = *start.parents(table.variable), table.variable
        found[table.variable] = Table(torch.tensor(table.values).permute(*map(table.variables.index, family)))
    return with_tables(start, found.get)


def from_the_start(start, model, frame, latents, iterations):
    """pgmpy's EM takes a latent variable only if its states are their own positions."""
    model.latents = set(latents)
    for table in model.get_cpds():
        states = {name: list(range(len(own))) if name in latents else own for name, own in table.state_names.items()}
        table.store_state_names(table.variables, table.cardinality, states)
    sizes, tables = {name: len(start.states(name)) for name in latents}, {t.variable: t for t in model.get_cpds()}
    return theirs(model, frame, start.names, latent_card=sizes, init_cpds=tables, max_iter=iterations, atol=0)


def through_children(start, frame, iterations):
    model = to_pgmpy(start)
    for name in start.names:
        states, child = list(start.states(name)), f"{name} shown"
        table = numpy.vstack([numpy.eye(len(states)), numpy.ones(len(states))]) / 2
        model.add_edge(name, child)
        model.add_cpds(
            TabularCPD(child, len(table), table, [name], [len(states)], {child: [*states, "gap"], name: states})
        )
    return from_the_start(start, model, frame.fillna("gap").add_suffix(" shown"), start.names, iterations)


def report(title, frame, fits, seconds):
    print(title)
    for name, network in fits.items():
        ratio = seconds["pgmpy"] / seconds[name]
        print(f"  {name:<44}{log_likelihood(network, frame):14.3f}{seconds[name]:10.3f} s{ratio:10.1f}×", flush=True)


def as_given(truth, frame, rounds):
    start = with_tables(truth, lambda name: Lazy(Table, dtype=torch.float64))
    peer = partial(theirs, to_pgmpy(start), frame, start.names)
    fits = {"pgmpy": as_network(start, peer())}
    target = log_likelihood(fits["pgmpy"], frame)
    _, most = ours(start, frame)
    steps = (
        count
        for count in range(1, most)
        if log_likelihood(ours(start, frame, iterations=count, tolerance=0)[0], frame) >= target
    )
    enough = next(steps, most)
    runs = {
        f"Fuseline, as likely after {enough} iterations": partial(ours, start, frame, iterations=enough, tolerance=0),
        f"Fuseline, converged after {most} iterations": partial(ours, start, frame),
    }
    fits |= {name: run()[0] for name, run in runs.items()}
    title = f"As given: pgmpy keeps {len(frame.dropna())} of {len(frame)} rows"
    report(title, frame, fits, race({"pgmpy": peer, **runs}, range(rounds)))
    print(f"  {'the tables that the rows were drawn from':<44}{log_likelihood(truth, frame):14.3f}")


def same_steps(title, start, frame, peer, iterations, rounds):
    began = time.perf_counter()
    tables = peer()
    seconds = {"pgmpy": time.perf_counter() - began}
    run = partial(ours, start, frame, iterations=iterations, tolerance=0)
    fits = {"pgmpy": as_network(start, tables), "Fuseline": run()[0]}
    report(f"{title}, {iterations} iterations", frame, fits, seconds | race({"Fuseline": run}, range(rounds)))
    apart = log_likelihood(fits["pgmpy"], frame) - log_likelihood(fits["Fuseline"], frame)
    assert abs(apart) < AGREEMENT * len(frame), f"the likelihoods are {apart} apart"


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("network", help="a BIF file")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--gaps", type=float, default=0.3, help="the share of cells that are left empty")
    parser.add_argument("--iterations", type=int, default=1, help="of the same EM, where one takes pgmpy minutes")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    favour_peers()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    truth = read_bif(arguments.network)
    whole = draw(truth, arguments.rows)
    frame = whole.mask(torch.rand(whole.shape).numpy() < arguments.gaps)
    as_given(truth, frame, arguments.rounds)

    start = with_tables(truth, lambda name: Table(torch.randn_like(probabilities(truth, name)).softmax(-1)))
    hidden = max(truth.names, key=lambda name: sum(name in truth.parents(child) for child in truth.names))
    rest = whole.drop(columns=hidden)
    peer = partial(from_the_start, start, to_pgmpy(start), rest, [hidden], HIDDEN_ITERATIONS)
    same_steps(f"One hidden variable, {hidden}", start, rest, peer, HIDDEN_ITERATIONS, arguments.rounds)
    if arguments.iterations:
        peer = partial(through_children, start, frame, arguments.iterations)
        same_steps("The same EM", start, frame, peer, arguments.iterations, arguments.rounds)


if __name__ == "__main__":
    main()

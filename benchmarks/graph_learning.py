"""Scores `learn_graph` and PyC's WANDA on rows drawn from BIF networks, whose graphs are known.

    pip install pytorch-concepts==1.0.0a7
    python benchmarks/graph_learning.py asia.bif sachs.bif child.bif alarm.bif

WANDA is a layer that turns a learned priority for each variable into a mask of edges. As in COSMO, from which it comes,
the mask gates a weight for each edge, both are trained to predict each variable from the others, and weak edges are
then cut. For each sample, WANDA gets the setting and the cut that come closest to the true graph. `learn_graph` runs
once, with its defaults.
"""

import argparse
import itertools
import statistics
from pathlib import Path

import pandas
import torch
from torch.nn import functional
from torch_concepts.nn import WANDAGraphLearner
from torch_concepts.nn.functional import custom_hamming_distance

from fuseline import concepts

ROWS, SEEDS = 5000, 3
STEPS, BATCH, WEIGHT_RATE, PRIORITY_RATE = 300, 256, 0.05, 0.01
SETTINGS = list(itertools.product((0.01, 1.0), (0.0, 0.5), (0.01, 0.04, 0.12)))
"""The spread of the first priorities, the threshold in units of it, and the weight of the penalty on edges."""


def train_wanda(network, labels, spread, threshold, penalty):
    """The strength of each edge [parent, child]."""
    names = list(network.names)
    count, states = len(names), max(len(network.states(name)) for name in names)
    truth = torch.stack([labels[name] for name in names], 1)
    inputs = functional.one_hot(truth, states).float()
    bias = inputs.mean(0).log()
    inputs = (inputs - inputs.mean(0)).flatten(1)
    wanda = WANDAGraphLearner(names, names, priority_var=spread, threshold_init=threshold * spread)
    weights, shift = torch.zeros(count, states, count, states, requires_grad=True), torch.zeros_like(bias)
    groups = [{"params": [weights, shift.requires_grad_()]}, {"params": wanda.parameters(), "lr": PRIORITY_RATE}]
    optimizer = torch.optim.Adam(groups, WEIGHT_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    for rows in torch.randint(len(truth), (STEPS, BATCH)):
        gated = (weights * wanda.weighted_adj[:, None, :, None]).view(count * states, -1)
        logits = (gated.T @ inputs[rows].T).view(count, states, -1) + (bias + shift).unsqueeze(-1)
        strengths = (weights.square().sum((1, 3)) + 1e-12).sqrt()
        optimizer.zero_grad()
        (count * functional.cross_entropy(logits, truth[rows].T) + penalty * strengths.sum()).backward()
        optimizer.step()
        schedule.step()
    return (strengths * wanda.weighted_adj).detach()


def cuts(names, strengths):
    """The graphs of the strongest edges, from none up to three for each variable."""
    graph = {name: [] for name in names}
    yield graph
    for place in strengths.flatten().argsort(descending=True)[: min(3 * len(names), strengths.count_nonzero())]:
        parent, child = (names[each] for each in divmod(int(place), len(names)))
        graph = graph | {child: [*graph[child], parent]}
        yield graph


def distances(true, learned):
    """The count and cost between the graphs, and the count between their equivalence classes."""
    direct = concepts.graph_distance(true, learned)
    classes = concepts.graph_distance(concepts.equivalence_class(true), concepts.equivalence_class(learned))
    return direct.count, direct.cost, classes.count


def require_pyc_agrees(true, learned):
    def frame(graph):
        return pandas.DataFrame({child: [float(parent in graph[child]) for parent in true] for child in true}, true)

    ours, (cost, count) = concepts.graph_distance(true, learned), custom_hamming_distance(frame(true), frame(learned))
    assert count == ours.count and abs(cost - ours.cost) < 1e-9, (ours, count, cost)


def score_sample(network, seed, gaps):
    torch.manual_seed(seed)
    true, variables = {name: network.parents(name) for name in network.names}, list(network.variables.values())
    labels = {name: drawn[:, 0] for name, drawn in concepts.AncestralInference(network, ROWS).sample().items()}
    labels = {name: column.masked_fill(torch.rand(ROWS) < gaps, -1) for name, column in labels.items()}
    candidates = {"learn_graph": [concepts.learn_graph(variables, labels)]}
    if not gaps:
        trained = (train_wanda(network, labels, *setting) for setting in SETTINGS)
        candidates["WANDA"] = [graph for strengths in trained for graph in cuts(network.names, strengths)]
    scores = {}
    for learner, graphs in candidates.items():
        require_pyc_agrees(true, graphs[-1])
        # Each measure gets its own best graph.
        scores[learner] = [min(measure) for measure in zip(*(distances(true, graph) for graph in graphs), strict=True)]
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="+", type=Path)
    parser.add_argument("--gaps", type=float, default=0.0, help="the share of labels to hide; leaves WANDA out")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for path in arguments.networks:
        network = concepts.read_bif(path)
        edges = sum(len(network.parents(name)) for name in network.names)
        print(f"{path.stem}: {len(network.names)} variables, {edges} edges; means of {SEEDS} samples of {ROWS} rows")
        samples = [score_sample(network, seed, arguments.gaps) for seed in range(SEEDS)]
        for learner in samples[0]:
            count, cost, classes = map(statistics.mean, zip(*(sample[learner] for sample in samples), strict=True))
            print(f"  {learner:12} count {count:5.1f}  cost {cost:5.2f}  count between classes {classes:5.1f}")


if __name__ == "__main__":
    main()

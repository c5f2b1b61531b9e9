"""How far two graphs are apart, and which directions observations cannot tell."""

import graphlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fuseline.concepts.models.base import ConceptModel
from fuseline.concepts.models.graph import Parents
from fuseline.concepts.names import as_names, unknown
from fuseline.concepts.network import Network

Graph = Parents | Network | ConceptModel
Edges = dict[str, set[str]]
"""Each variable's parents. The ends of an undirected edge are each other's parents."""

COSTS = {
    ("none", "directed"): 1,
    ("none", "undirected"): 1 / 2,
    ("directed", "directed"): 1 / 3,
    ("directed", "none"): 1 / 4,
    ("undirected", "none"): 1 / 4,
    ("undirected", "directed"): 1 / 4,
    ("directed", "undirected"): 1 / 5,
}
"""PyC's, for a pair that is joined in one way in the first graph and in another in the second."""


@dataclass(frozen=True)
class GraphDistance:
    """What separates one graph from another."""

    count: int
    """The pairs of variables that are joined differently: the structural Hamming distance."""
    cost: float
    """Their sum with PyC's weights, which depends on which graph is the first."""


def graph_distance(first: Graph, second: Graph) -> GraphDistance:
    """Between `parents` dicts, networks or models. Give the true graph first.

    An edge that only the second has costs 1, or 1/2 if undirected. One that it reverses costs 1/3, one that it lacks or
    directs 1/4, and one whose direction it drops 1/5. An edge is undirected where two variables are each other's
    parents, or share a potential. Embeddings are left out, and a path through them is an edge.
    """
    networks = [network for graph in (first, second) if (network := _network(graph)) is not None]
    before, after = _edges(first, networks), _edges(second, networks)
    pairs = {frozenset((child, parent)) for edges in (before, after) for child, own in edges.items() for parent in own}
    costs = []
    for one, other in sorted(map(sorted, pairs)):
        old, new = ((one in edges.get(other, ()), other in edges.get(one, ())) for edges in (before, after))
        if old != new:
            kinds = ("none", "directed", "undirected")
            costs.append(COSTS[kinds[sum(old)], kinds[sum(new)]])
    return GraphDistance(len(costs), float(sum(costs)))


def equivalence_class(graph: Graph) -> dict[str, list[str]]:
    """The graph's parents, with each edge whose direction observations cannot tell listed under both of its ends.

    Such an edge is reversed in some other graph that implies the same independences.
    """
    network = _network(graph)
    if network is not None:
        network.require_directed("equivalence_class")
    parents = _edges(graph, [] if network is None else [network])
    try:
        order = list(graphlib.TopologicalSorter(parents).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the graph has the cycle {' -> '.join(error.args[1])}; remove one edge") from None
    # Chickering (1995): a variable's latest parent decides for all the edges into it that are not already forced.
    forced: Edges = {name: set() for name in order}
    for child in order:
        if own := parents[child]:
            latest = max(own, key=order.index)
            is_collider = not own - {latest} <= parents[latest]
            forced[child] = own if is_collider or not forced[latest] <= own else forced[latest]
    return {
        name: [other for other in parents if other in own or name in parents[other] - forced[other]]
        for name, own in parents.items()
    }


def _network(graph: Graph) -> Network | None:
    if isinstance(graph, Mapping):
        return None
    if not isinstance(graph, Network | ConceptModel):
        raise TypeError(f"a graph is a dict of parents, a Network or a concept model, not a {type(graph).__name__}")
    return graph if isinstance(graph, Network) else graph.network


def _edges(graph: Graph, networks: Iterable[Network]) -> Edges:
    """With names checked against the `networks`, which also say what a plate's name stands for."""
    if isinstance(graph, Mapping):
        edges = _listed_edges(graph, {name: list(p.names) for each in networks for name, p in each.plates.items()})
    else:
        edges = _network_edges(graph if isinstance(graph, Network) else graph.network)
    for network in networks:
        known = [name for name in network.names if name not in network.embeddings]
        for name in edges:
            if name not in known:
                raise unknown("variable of both graphs", name, known)
    return edges


def _listed_edges(parents: Parents, plates: Mapping[str, list[str]]) -> Edges:
    edges: Edges = {}
    for name, listed in parents.items():
        own = [member for parent in as_names(listed) for member in plates.get(parent, [parent])]
        for child in plates.get(name, [name]):
            if child in own:
                raise ValueError(f"{child!r} is listed as its own parent; remove it")
            edges.setdefault(child, set()).update(own)
        for parent in own:
            edges.setdefault(parent, set())
    return edges


def _network_edges(network: Network) -> Edges:
    sources: Edges = {}

    def behind(names: Iterable[str]) -> set[str]:
        return {each for name in names for each in (sources[name] if name in network.embeddings else [name])}

    for name in network.order:
        sources[name] = behind(network.parents(name))
    for potential in network.potentials:
        for one, other in itertools.permutations(behind(potential.scope), 2):
            sources[one].add(other)
    return {name: sources[name] for name in network.names if name not in network.embeddings}

"""Draws a graph in layers, with parents to the left of their children."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from html import escape

from fuseline.concepts.svg import FAINT, INK, element, picture, text
from fuseline.concepts.variables import Discrete, Embedding, Variable

Parents = Mapping[str, Sequence[str]]
Scopes = Sequence[Sequence[str]]
Slot = str | tuple[str, int]
"""A variable, or the place in some layer where its edges pass on to later ones."""

HEIGHT, PITCH, GAP, MARGIN, LETTER = 26.0, 38.0, 64.0, 12.0, 8.0
ORDERING_ROUNDS = 4


def graph_dot(variables: Mapping[str, Variable], parents: Parents, scopes: Scopes) -> str:
    quoted = {name: json.dumps(name, ensure_ascii=False) for name in variables}
    shapes = [
        f"  {quoted[name]} [shape={'box' if isinstance(v, Embedding) else 'ellipse'}];" for name, v in variables.items()
    ]
    edges = [f"  {quoted[parent]} -> {quoted[name]};" for name in variables for parent in parents[name]]
    edges += [f"  {quoted[first]} -> {quoted[second]} [dir=none];" for first, second in _links(list(variables), scopes)]
    return "\n".join(["digraph {", "  rankdir=LR;", *shapes, *edges, "}", ""])


def graph_svg(variables: Mapping[str, Variable], parents: Parents, scopes: Scopes) -> str:
    """Variables come parents first. Embeddings are grey boxes, and the others round. Potentials' edges are dashed."""
    links = _links(list(variables), scopes)
    layers, (arrows, lines) = _layers(list(variables), [(p, name) for name in variables for p in parents[name]], links)
    edges = arrows + lines
    _untangle(layers, edges)
    tallest, left = max(map(len, layers)), MARGIN
    boxes: dict[Slot, tuple[float, float, float]] = {}
    for layer in layers:
        width = LETTER * max(len(slot) for slot in layer if isinstance(slot, str)) + HEIGHT
        for place, slot in enumerate(layer):
            boxes[slot] = left, left + width, MARGIN + PITCH * (place + (tallest - len(layer) + 1) / 2)
        left += width + GAP

    parts = []
    for number, (source, target) in enumerate(edges):
        (_, start, y), (stop, end, to) = boxes[source], boxes[target]
        middle = (start + stop) / 2
        last = stop if isinstance(target, str) else end
        curve = f"M{start},{y} C{middle},{y} {middle},{to} {stop - 7},{to} H{last}"
        dashes = {"stroke_dasharray": "4 3"} if number >= len(arrows) else {}
        parts.append(element("path", d=curve, fill="none", stroke=FAINT, **dashes))
    for name, variable in variables.items():
        start, end, y = boxes[name]
        if parents[name]:
            parts.append(element("path", d=f"M{start},{y} l-8,-4 v8 z", fill=INK))
        fill, radius = ("#e4e7eb", 3.0) if isinstance(variable, Embedding) else ("#dceefb", HEIGHT / 2)
        box = element("rect", x=start, y=y - HEIGHT / 2, width=end - start, height=HEIGHT, rx=radius, fill=fill)
        states = ", ".join(variable.states) if isinstance(variable, Discrete) else type(variable).__name__
        parts.append(element("g", element("title", escape(states)), box, text(name, (start + end) / 2, y)))
    return picture(left - GAP + MARGIN, 2 * MARGIN + PITCH * tallest, parts)


def _links(names: Sequence[str], scopes: Scopes) -> list[tuple[str, str]]:
    """The pairs that share a potential, the earlier of each first."""
    pairs = (itertools.combinations(sorted(scope, key=names.index), 2) for scope in scopes)
    return list(dict.fromkeys(itertools.chain.from_iterable(pairs)))


def _layers(
    names: Sequence[str], *kinds: Sequence[tuple[str, str]]
) -> tuple[list[list[Slot]], list[list[tuple[Slot, Slot]]]]:
    """With the edges of each kind. Long ones are cut at each layer, so that none crosses a variable."""
    depth: dict[Slot, int] = {}
    edges: list[list[tuple[Slot, Slot]]] = [[] for _ in kinds]
    for name in names:
        sources = [(kind, source) for kind, pairs in enumerate(kinds) for source, target in pairs if target == name]
        depth[name] = max((depth[source] + 1 for _, source in sources), default=0)
        for kind, source in sources:
            stops = {(source, layer): layer for layer in range(depth[source] + 1, depth[name])}
            depth.update(stops.items())
            path: list[Slot] = [source, *stops, name]
            edges[kind] += itertools.pairwise(path)
    layers = [[slot for slot in depth if depth[slot] == layer] for layer in range(max(depth.values()) + 1)]
    return layers, [list(dict.fromkeys(kind)) for kind in edges]


def _untangle(layers: list[list[Slot]], edges: Sequence[tuple[Slot, Slot]]) -> None:
    """Sorts each layer by the mean height of its neighbours."""
    neighbours = defaultdict(list)
    for source, target in edges:
        neighbours[source].append(target)
        neighbours[target].append(source)
    height = {slot: place - len(layer) / 2 for layer in layers for place, slot in enumerate(layer)}
    for layer in (layers + layers[::-1]) * ORDERING_ROUNDS:
        layer.sort(key=lambda slot: statistics.fmean(height[other] for other in neighbours[slot] or [slot]))
        height.update((slot, place - len(layer) / 2) for place, slot in enumerate(layer))

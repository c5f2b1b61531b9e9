"""Measures this machine, so that the performance model speaks of it and not of the one that it was built on."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from fuseline.perf.built_in import BUILT_IN, Profile
from fuseline.perf.fitting import Timing, fit_profile
from fuseline.perf.machine import Machine, current_machine
from fuseline.perf.schedule import rank_schedules, spaces
from fuseline.tools.names import CALIBRATION_SECONDS
from fuseline.tools.probes import (
    FORWARD,
    INPUT_GRADIENT,
    WEIGHT_GRADIENT,
    Layer,
    Probe,
    Prober,
    measure_ceilings,
    time_probes,
)
from fuseline.tools.timing import Track

# The part of the budget for generating kernels; the rest is for timing them.
GENERATION_SHARE = 0.6
FEWEST_ROUNDS, MOST_ROUNDS = 3, 15
SCHEDULES_PER_LAYER = 5

FLAT, HALVED = (1, 3, 3), (2, 2, 2)
LAYERS = (
    Layer(2, 32, 32, (20, 28, 28)),
    Layer(4, 64, 64, (1, 48, 48), FLAT),
    Layer(2, 32, 64, (20, 28, 28), stride=HALVED),
    Layer(1, 128, 128, (8, 12, 12)),
    Layer(2, 64, 32, (16, 32, 32), (1, 1, 1)),
    Layer(1, 16, 16, (36, 44, 44)),
    Layer(4, 256, 256, (1, 12, 12), FLAT),
    Layer(2, 2, 32, (20, 40, 40)),
    Layer(1, 96, 48, (12, 20, 20)),
    Layer(2, 96, 160, (8, 12, 12), stride=HALVED),
    Layer(4, 384, 192, (1, 20, 20), (1, 1, 1)),
    Layer(1, 40, 8, (28, 36, 36)),
    Layer(2, 24, 24, (6, 10, 10)),
    Layer(1, 192, 192, (4, 5, 5)),
    Layer(2, 96, 48, (14, 18, 18), dilation=5),
    Layer(1, 64, 64, (20, 20, 28), (5, 5, 5), groups=64),
    Layer(4, 144, 144, (1, 40, 40), FLAT, groups=144),
)
FIELDS = ((1, 16, 4, 8, 8), (2, 64, 8, 12, 12), (4, 96, 1, 56, 56), (2, 32, 24, 40, 40), (1, 48, 48, 64, 64))
PRODUCTS = ((8, 256, 16), (64, 512, 512), (16, 2048, 1000), (512, 512, 512), (2048, 256, 768))

Recipe = tuple[str, str, Callable[[], Probe]]
"""A family, the name of a shape, and how to make the probe."""


def calibrate(track: Track, budget_seconds: float = CALIBRATION_SECONDS) -> Profile:
    """On a slow machine it times fewer kernels, and stays near the budget."""
    start = time.monotonic()
    # Starting from the built-in profile keeps one calibration from leaning on the last.
    machine = replace(current_machine(), profile=BUILT_IN)
    needed, further = _recipes(Prober(machine), machine)
    made = []
    for index, (family, shape, make) in enumerate(track([*needed, *further], "Generating kernels")):
        if index < len(needed) or time.monotonic() - start < GENERATION_SHARE * budget_seconds:
            made.append((family, shape, make()))
            made[-1][2].run()

    def rounds() -> Iterator[int]:
        for number in track(range(MOST_ROUNDS), "Timing them"):
            if number < FEWEST_ROUNDS or time.monotonic() - start < budget_seconds:
                yield number

    times = time_probes([probe for _, _, probe in made], rounds())
    timings = [Timing(f, shape, probe.demands, t) for (f, shape, probe), t in zip(made, times, strict=True)]
    return fit_profile(timings, measure_ceilings(machine), machine.threads)


def _recipes(prober: Prober, machine: Machine) -> tuple[Sequence[Recipe], Sequence[Recipe]]:
    """Those without which some family would have no score, and the others, most useful first."""
    needed: list[Recipe] = [("matrix_product", str(s), partial(prober.matrix_product, *s)) for s in PRODUCTS]
    for shape in FIELDS:
        needed.append(("norm", str(shape), partial(prober.norm, shape)))
        needed.append(("pointwise", str(shape), partial(prober.pointwise, shape)))
    for shape, to_channels_last in product(FIELDS[1:4], (True, False)):
        needed.append(("conversion", str(shape), partial(prober.conversion, shape, to_channels_last)))
    generator = random.Random(0)

    def convolution(layer: Layer, kind: str, variant: int) -> Probe:
        """The planner's own choice first, then others near it and further away."""
        problem = layer.convolution(kind, machine), layer.batch, kind == WEIGHT_GRADIENT, machine
        schedule = rank_schedules(*problem, True)[0].schedule
        if variant:
            space = generator.choice(spaces(*problem, winograd=True))
            point = list(space.descend(space.start()))
            for axis in generator.sample(range(len(point)), variant - 1):
                point[axis] = min(max(point[axis] + generator.choice([-2, -1, 1, 2]), 0), len(space.options[axis]) - 1)
            schedule = space.schedule(tuple(point))
        return prober.convolution(layer, kind, schedule)

    further: list[Recipe] = []
    for variant in range(SCHEDULES_PER_LAYER):
        for layer in LAYERS:
            for kind in (FORWARD, WEIGHT_GRADIENT, INPUT_GRADIENT)[: 2 + (max(layer.stride) > 1)]:
                family = "weight_gradient" if kind == WEIGHT_GRADIENT else "convolution"
                further.append((family, str(layer), partial(convolution, layer, kind, variant)))
                if variant == 0 and layer.groups == layer.dilation == 1:
                    further.append(("library", str(layer), partial(prober.library_convolution, layer, kind)))
    return [*needed, *further[:4]], further[4:]

from fractions import Fraction
from itertools import combinations, product

import numpy
import pytest

from fuseline.codegen.cpu.winograd import sum_of_taps, transforms
from fuseline.ir.tiling import Axis, cut, winograd_tiles

pytestmark = pytest.mark.without_kernels


@pytest.mark.parametrize(("stride", "spread"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("taps", range(3, 12))
def test_the_matrices_give_cross_correlation_exactly(taps, stride, spread):
    random = numpy.random.default_rng(0)
    axes = [Axis(40, 40, taps, stride, spread, padding) for padding in (-1, 0, 1, 2)]
    assert winograd_tiles(axes[0])
    for axis, tile in product(axes, winograd_tiles(axes[0])):
        cell = cut(axis, tile)
        matrices = transforms(cell.pieces)
        x, weight = (numpy.array([Fraction(int(n), 3) for n in random.integers(1, 99, k)]) for k in (cell.span, taps))
        transformed = numpy.array(matrices.input) @ x[: len(matrices.input[0])]
        result = numpy.array(matrices.output) @ ((numpy.array(matrices.filter) @ weight) * transformed)
        assert len(result) == cell.outputs_per_cell and len(transformed) == cell.points >= cell.span
        for output, number in enumerate(result):
            places = [divmod(output * stride + tap - axis.padding, spread) for tap in range(taps)]
            assert number == sum(w * x[at + cell.lead] for w, (at, off) in zip(weight, places, strict=True) if not off)


@pytest.mark.parametrize(("stride", "spread"), [(1, 1), (2, 1), (1, 2)])
@pytest.mark.parametrize("taps", range(3, 12))
def test_any_run_of_taps_can_be_summed_from_the_transformed_filter(taps, stride, spread):
    axis = Axis(40, 40, taps, stride, spread, 1)
    for tile, (start, stop) in product(winograd_tiles(axis), combinations(range(taps + 1), 2)):
        pieces = cut(axis, tile).pieces
        summed = numpy.array(sum_of_taps(pieces, range(start, stop))) @ numpy.array(transforms(pieces).filter)
        assert list(summed) == [start <= tap < stop for tap in range(taps)]

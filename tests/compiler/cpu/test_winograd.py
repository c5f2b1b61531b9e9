from fractions import Fraction

import numpy
import pytest

from fuseline.compiler.cpu.winograd import transforms


@pytest.mark.parametrize("tile", [2, 4])
def test_the_matrices_give_cross_correlation_exactly(tile):
    matrices = transforms(tile, 3)
    x = numpy.array([Fraction(number) for number in (3, -1, 4, 1, -5, 9)[: tile + 2]])
    weight = numpy.array([Fraction(2), Fraction(-7), Fraction(1, 3)])
    result = numpy.array(matrices.output) @ (
        (numpy.array(matrices.filter) @ weight) * (numpy.array(matrices.input) @ x)
    )
    assert list(result) == [x[start : start + 3] @ weight for start in range(tile)]

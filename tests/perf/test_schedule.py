"""The cost function's choices, on described machines. Nothing here is timed."""

from math import prod

import pytest

from fuseline.ir.tiling import Axis, Convolution
from fuseline.perf.convolution import convolution_work
from fuseline.perf.machine import TARGETS, Machine
from fuseline.perf.schedule import choose_schedule


def cube(channels, side, stride=1):
    return Convolution(channels, channels, (Axis(side, side // stride, taps=3, stride=stride, padding=1),) * 3)


def machine(target="avx2", threads=2):
    return Machine(TARGETS[target], threads, 32 << 10, 512 << 10, 32 << 20)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_large_layers_take_winograd_in_tiles_that_fit_the_registers(target, gradient):
    schedule = choose_schedule(cube(32, 32), 4, gradient, machine(target))
    assert prod(schedule.tile) >= 16
    assert (prod(schedule.rows) + 1) * schedule.vectors < TARGETS[target].registers


def test_thin_strided_layers_and_the_direct_setting_do_not():
    assert choose_schedule(cube(4, 8, stride=2), 4, False, machine()).tile == (1, 1, 1)
    assert choose_schedule(cube(32, 32), 4, False, machine(), winograd=False).tile == (1, 1, 1)


@pytest.mark.parametrize("gradient", [False, True])
def test_a_batch_of_one_keeps_many_threads_busy(gradient):
    large = machine(threads=32)
    work = convolution_work(cube(32, 48), 1, gradient, choose_schedule(cube(32, 48), 1, gradient, large), large)
    assert work.tasks >= 30

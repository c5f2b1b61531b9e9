"""A convolution with too few channels to fill a vector, whose vectors run along the width instead.

Its fields and its staged boxes lie in planes. The matrix product broadcasts weights, where the dense one does inputs.
"""

from fuseline.codegen.cpu.boxes import Channels, locate_box, parts_of
from fuseline.codegen.cpu.code import dot
from fuseline.codegen.cpu.product import RegisterTile, grid_offsets
from fuseline.codegen.cpu.staging import make_sides
from fuseline.codegen.cpu.taps import each_tap
from fuseline.codegen.cpu.task import Task
from fuseline.ir.kernels import Correlate


def generate_planar(task: Task, kernel: Correlate) -> None:
    convolution, schedule, (*outer, width) = kernel.convolution, kernel.schedule, kernel.cuts
    inputs, outputs = make_sides(task, kernel, gradient=False)
    place, (*_, depth_stride, height_stride, width_stride, row_stride, _) = (
        locate_box(task, kernel, task.index),
        kernel.filters.strides,
    )
    inputs.load(kernel.prologue, place, Channels(0, convolution.input_channels, None))
    vectors = range(0, schedule.rows[-1], task.lanes)
    # A depthwise layer is a dense one of a single channel, for each of its own.
    layers, sources, results = (
        (convolution.input_channels, 1, 1)
        if convolution.channelwise
        else (1, convolution.input_channels, convolution.output_channels)
    )
    with task.loops(place.cells, schedule.rows) as cell, task.loop(0, layers) as layer:
        tile = RegisterTile(task, range(results), vectors)
        with (
            each_tap(task, outer, [0, 0], place.tile_at(cell, schedule.rows)) as (taps, places),
            task.loop(0, sources) as channel,
        ):
            corner = dot([*taps, channel], [depth_stride, height_stride, row_stride]) + layer
            line = dot(
                [*places, channel + layer], [*inputs.slot_layout.strides[1:-1], inputs.slot_layout.vector_stride]
            )
            weights = task.offset(task.argument(0), corner)
            source = task.offset(inputs.slots, dot(cell, inputs.cell_strides) + line)
            for tap, met in width.phase_taps(0):
                tile.accumulate(task.offset(weights, tap * width_stride), task.offset(source, met))
        plane = outputs.slot_layout.vector_stride
        destination = task.offset(outputs.slots, dot(cell, outputs.cell_strides) + layer * plane)
        for value, address in tile.results(destination, grid_offsets([results], [plane]), vectors):
            task.store(value, address)
    outputs.run(kernel.epilogue, place, Channels(0, convolution.output_channels, None), parts_of(kernel, place))

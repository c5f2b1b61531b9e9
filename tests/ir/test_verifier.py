from dataclasses import replace

import pytest
import torch

from fuseline.ir.activations import relu
from fuseline.ir.bounds import InvalidIRError, verify_program
from fuseline.ir.builder import Builder
from fuseline.ir.graph import Node, Pointwise
from fuseline.ir.printer import format_graph
from fuseline.ir.program import Fallback, Program
from fuseline.ir.terms import External, Function, Value, Window
from fuseline.ir.verifier import verify_graph


def graph_of(build):
    builder = Builder()
    x = builder.input((2, 3, 8), (24, 8, 1))
    field = build(builder, builder.field(x))
    result = builder.export(field, field.shape, torch.empty(field.shape).stride())
    return builder.graph([result])


def test_a_graph_prints_one_operation_a_line():
    graph = graph_of(relu)
    verify_graph(graph, after="building")
    assert format_graph(graph).splitlines() == [
        "inputs %0:[2x3x8]",
        "%1:[2x3x1x1x8] = View(%0)",
        "%2:[1x1x1x1x1] = constant[0.0]()",
        "%3:bool[2x3x1x1x8] = less(%1, %2)",
        "%4:[2x3x1x1x8] = select(%3, %2, %1)",
        "%5:[2x3x1x1x8] = copy(%4)",
        "%6:[2x3x1x1x8] = View(%5)",
        "outputs %6",
    ]


def test_the_builder_shares_equal_operations_but_not_the_two_zeros():
    builder = Builder()
    assert builder.constant(0.0) is builder.constant(0)
    assert builder.constant(0.0) is not builder.constant(-0.0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda b, x: b.add(x, b.channel_slice(x, 0, 2)), "cannot make"),
        (lambda b, x: b.channel_slice(x, 2, 2), "cannot make"),
        (lambda b, x: b.select(x, x, x), "float32 operand in place 0"),
        (lambda b, x: b.convolve(x, x, Window((1, 1, 8), (1, 1, 1), (0, 0, 0)), False, (2, 2, 1, 1, 2)), "cannot make"),
    ],
)
def test_operands_that_do_not_fit_are_caught(build, message):
    with pytest.raises(InvalidIRError, match=f"after a pass: .*{message}"):
        verify_graph(graph_of(build), after="a pass")


def test_broken_order_and_phases_are_caught():
    graph = graph_of(relu)
    view, *rest = graph.nodes
    again = Node(Pointwise(Function.COPY), view.outputs, view.outputs)
    for nodes, message in (
        ((*rest, view), "reads %1, which is not available"),
        ((replace(view, backward=True), *rest), "reads %1, which is not available"),
        ((view, again, *rest), "defines a value twice"),
    ):
        with pytest.raises(InvalidIRError, match=message):
            verify_graph(replace(graph, nodes=nodes), after="a pass")


def test_a_program_that_reads_what_nothing_wrote_is_caught():
    first, second = (Value(number, (1,), strides=(1,)) for number in range(2))
    with pytest.raises(InvalidIRError, match="instruction 0 reads %0"):
        verify_program(Program((), (Fallback(External("copy", "a test"), (first,), (second,)),), (second,)), 8, ())

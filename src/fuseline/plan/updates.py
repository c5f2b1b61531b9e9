"""Lets a program write its result over an input."""

from dataclasses import replace

from fuseline.ir.bounds import InvalidIRError
from fuseline.ir.kernels import Body, Correlate, Sweep
from fuseline.ir.program import Launch, Program
from fuseline.ir.terms import Value


def in_place(program: Program, operand: Value) -> Program:
    """result = f(operand)  ->  operand = f(operand), where the last launch reads each element just as it writes it."""
    *earlier, last = program.instructions
    (result,) = program.outputs
    kernel = last.kernel if isinstance(last, Launch) else None
    if not isinstance(last, Launch) or not isinstance(kernel, Correlate | Sweep) or last.outputs != (result,):
        raise InvalidIRError("the result is not all that the program's last convolution or sweep writes")
    prologue, body = (kernel.prologues, kernel.epilogue) if isinstance(kernel, Correlate) else ((), kernel.body)
    places = _places(body, last.arguments.index(operand))
    if _places(prologue, last.arguments.index(operand)) or places != _places(body, last.arguments.index(result)):
        raise InvalidIRError(f"%{operand.number} is not read just where the result is written")
    # The lines have just been read, and the caller's memory need not be aligned.
    body = tuple(
        segment._replace(stores=tuple(s._replace(access=s.access._replace(streamed=False)) for s in segment.stores))
        for segment in body
    )
    kernel = replace(kernel, epilogue=body) if isinstance(kernel, Correlate) else replace(kernel, body=body)
    arguments = tuple(operand if value is result else value for value in last.arguments)
    return Program(program.inputs, (*earlier, replace(last, kernel=kernel, arguments=arguments, outputs=())), ())


def _places(body: Body, argument: int) -> set[object]:
    return {(s.start, a.strides, a.offset) for s in body for a in s.accesses if a.argument == argument}

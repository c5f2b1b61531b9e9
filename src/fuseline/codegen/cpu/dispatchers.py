"""The native loops that take threads through the launches of a run. Both return zero, or a pool's error code."""

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.codegen.cpu.code import INDEX, POINTER, Code, Register, Type
from fuseline.codegen.cpu.context import Context
from fuseline.codegen.cpu.jit import ENTRY
from fuseline.codegen.cpu.task import read_context

# Draws from the task counter for each thread: enough to even out a slow core, few enough that
# neighbouring boxes, which share their halos, mostly stay on one core.
DRAWS_PER_THREAD = 16
# Looks at a counter, some microseconds' worth, before a waiting thread offers its core to another.
SPINS = 4096

_STATUS = Type("i32")


def lending_dispatcher() -> str:
    """Hands each launch to PyTorch's pool in turn. `%function` is its `parallel_for`."""
    code = Code(1)
    with _each_launch(code) as (context, worker, workers):
        error = code.assign(_STATUS, f"call {_STATUS} %function(i64 0, {workers}, i64 1, {worker}, {context})")
        with code.when(code.assign(Type("i1"), f"icmp ne {error}, 0")):
            code.emit(f"ret {error}")
    return _module(code)


def joining_dispatcher() -> str:
    """Any number of threads call it, each with its own `%slot`. `%function` yields the core.

    A thread leaves the worker when all tasks are drawn. So once none is in it they are all done, and one that comes
    late finds nothing to do.
    """
    code = Code(1)
    with _each_launch(code) as (context, worker, _):
        working = code.offset(context, int(Context.WORKING), INDEX)
        code.assign(INDEX, f"atomicrmw add {working}, i64 1 seq_cst")
        code.emit(f"call void {worker.name}(i64 %slot, i64 %slot, {context})")
        code.assign(INDEX, f"atomicrmw sub {working}, i64 1 seq_cst")
        spins = code.variable(INDEX, 0)
        with code.repeat() as go_on_if:
            go_on_if(code.assign(INDEX, f"load atomic i64, {working} seq_cst, align 8") > 0)
            spins.set(spins.get() + 1)
            with code.when(spins.get() > SPINS):
                code.assign(_STATUS, f"call {_STATUS} %function()")
    return _module(code)


@contextmanager
def _each_launch(code: Code) -> Iterator[tuple[Register, Register, Register]]:
    """Yields its context, its worker, and the number of threads that it has tasks for."""
    cursor = code.variable(POINTER, Register(code, POINTER, "%first"))
    with code.loop(0, Register(code, INDEX, "%launches")):
        context = cursor.get()
        tasks = read_context(code, Context.TASKS, INDEX, context)
        workers = code.coerce(INDEX, code.minimum(tasks, Register(code, INDEX, "%threads")))
        draw = code.maximum(tasks // (workers * DRAWS_PER_THREAD), 1)
        code.store(code.coerce(INDEX, draw), code.offset(context, int(Context.TASKS_PER_DRAW), INDEX))
        yield context, read_context(code, Context.WORKER, POINTER, context), workers
        cursor.set(code.offset(context, read_context(code, Context.WORDS, INDEX, context), INDEX))


def _module(code: Code) -> str:
    header = f"define {_STATUS} @{ENTRY}(ptr %first, i64 %launches, i64 %threads, ptr %function, i64 %slot) nounwind"
    return "\n".join([*code.declarations.values(), code.function(header, result=f"{_STATUS} 0")])

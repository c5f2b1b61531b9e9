"""The frame around every kernel: a worker that takes tasks until none is left.

PyTorch's pool calls `worker(begin, end, context)` once on each thread. Workers draw tasks from a shared
counter, so every task runs however many threads are granted, and a slow core holds nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from fuseline.codegen.cpu.code import INDEX, POINTER, VOID, Code, Register, Type
from fuseline.codegen.cpu.jit import ENTRY
from fuseline.ir.layout import LINE_FLOATS, round_up

# Draws from the task counter for each thread: enough to even out a slow core, few enough that
# neighbouring boxes, which share their halos, mostly stay on one core.
DRAWS_PER_THREAD = 16


class Context(IntEnum):
    """Positions in the array of 64-bit words that describes a launch. Those of a run lie one after the other."""

    NEXT_TASK = 0
    WORDS = 1
    WORKER = 2
    # All threads write the counter, so nothing that they read shares its cache line.
    TASKS = 8
    TASKS_PER_DRAW = 9
    BATCH = 10
    SCRATCH = 11
    SCRATCH_FLOATS = 12
    ARGUMENTS = 13


class Task(Code):
    """The code of one task. A generator writes into it."""

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        self.index = Register(self, INDEX, "%task")
        self.scratch = Register(self, POINTER, "%scratch")
        self.scratch_floats = 0
        """How much of `scratch` the code uses."""
        self.batch = _read(self, Context.BATCH)
        self.tasks = _read(self, Context.TASKS)

    def takes_next(self) -> Register:
        """Whether the following task is in the same draw, and so falls to this thread."""
        return (self.index + 1) % _read(self, Context.TASKS_PER_DRAW) > 0

    def argument(self, position: int) -> Register:
        return _read(self, Context.ARGUMENTS + position, POINTER)

    def reserve(self, floats: int) -> Register:
        """Memory that only this thread uses. It starts on a cache line and holds whatever was there before."""
        pointer = self.offset(self.scratch, self.scratch_floats)
        self.scratch_floats += round_up(floats, LINE_FLOATS)
        return pointer


def module(task: Task, architecture: str) -> str:
    worker = Code(task.lanes)
    slot, context = Register(worker, INDEX, "%begin"), Register(worker, POINTER, "%context")
    scratch = worker.offset(_read(worker, Context.SCRATCH, POINTER), slot * _read(worker, Context.SCRATCH_FLOATS))
    tasks, draw = _read(worker, Context.TASKS), _read(worker, Context.TASKS_PER_DRAW)
    with _denormals_flushed(worker, architecture), worker.repeat() as go_on_if:
        first = worker.assign(INDEX, f"atomicrmw add {context}, {draw} monotonic")
        go_on_if(first < tasks)
        with worker.loop(first, worker.minimum(first + draw, tasks)) as index:
            worker.emit(f"call void @task({index}, {scratch}, {context})")
    # Streamed stores are not ordered with the pool's own signal that this thread is done.
    worker.emit("fence seq_cst")
    width = 32 * task.lanes
    return "\n".join(
        [
            *(task.declarations | worker.declarations).values(),
            # Were it inlined, LLVM could move arithmetic across the change of floating-point mode.
            task.function("define internal void @task(i64 %task, ptr %scratch, ptr %context) noinline #0"),
            worker.function(f"define void @{ENTRY}(i64 %begin, i64 %end, ptr %context) #0"),
            f'attributes #0 = {{ nounwind "no-builtins" "min-legal-vector-width"="{width}" '
            f'"prefer-vector-width"="{width}" }}',
        ]
    )


def dispatcher_module() -> str:
    """Hands each launch of a run to PyTorch's pool in turn. It stops at the first error, and returns its code."""
    code, status = Code(1), Type("i32")
    cursor = code.variable(POINTER, Register(code, POINTER, "%first"))
    with code.loop(0, Register(code, INDEX, "%launches")):
        context = cursor.get()
        tasks, worker = _read(code, Context.TASKS, INDEX, context), _read(code, Context.WORKER, POINTER, context)
        workers = code.minimum(tasks, Register(code, INDEX, "%threads"))
        draw = code.maximum(tasks // (workers * DRAWS_PER_THREAD), 1)
        code.store(code.coerce(INDEX, draw), code.offset(context, int(Context.TASKS_PER_DRAW), INDEX))
        error = code.assign(status, f"call {status} %parallel_for(i64 0, {workers}, i64 1, {worker}, {context})")
        with code.when(code.assign(Type("i1"), f"icmp ne {error}, 0")):
            code.emit(f"ret {error}")
        cursor.set(code.offset(context, _read(code, Context.WORDS, INDEX, context), INDEX))
    header = f"define {status} @{ENTRY}(ptr %first, i64 %launches, i64 %threads, ptr %parallel_for) nounwind"
    return "\n".join([*code.declarations.values(), code.function(header, result=f"{status} 0")])


def _read(code: Code, position: int, kind: Type = INDEX, context: Register | None = None) -> Register:
    context = Register(code, POINTER, "%context") if context is None else context
    return code.load(kind, code.offset(context, int(position), INDEX))


@contextmanager
def _denormals_flushed(code: Code, architecture: str) -> Iterator[None]:
    """Trained weights can be denormal, and each such operand costs over a hundred cycles."""
    if architecture == "x86_64":
        word = Type("i32")
        callers = code.variable(word, 0)
        code.call(VOID, "llvm.x86.sse.stmxcsr", callers.address)
        flush_results, flush_operands = 1 << 15, 1 << 6
        code.call(
            VOID, "llvm.x86.sse.ldmxcsr", code.variable(word, callers.get() | flush_results | flush_operands).address
        )
        yield
        code.call(VOID, "llvm.x86.sse.ldmxcsr", callers.address)
    elif architecture in ("aarch64", "arm64"):
        mode = code.call(INDEX, "llvm.aarch64.get.fpcr")
        code.call(VOID, "llvm.aarch64.set.fpcr", mode | 1 << 24)
        yield
        code.call(VOID, "llvm.aarch64.set.fpcr", mode)
    else:
        yield

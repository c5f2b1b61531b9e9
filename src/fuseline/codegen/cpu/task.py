"""The frame around every kernel: a worker that takes tasks until none is left.

The dispatcher calls `worker(begin, end, context)` on each free thread. Workers draw tasks from a shared
counter, so every task runs however many threads are granted, and a slow core holds nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from fuseline.codegen.cpu.code import INDEX, POINTER, VOID, Code, Index, Register, Type
from fuseline.codegen.cpu.context import Context
from fuseline.codegen.cpu.jit import ENTRY
from fuseline.ir.layout import LINE_FLOATS, round_up


class Task(Code):
    """The code of one task. A generator writes into it."""

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        self.index = Register(self, INDEX, "%task")
        self.scratch = Register(self, POINTER, "%scratch")
        self.scratch_floats = 0
        """How much of `scratch` the code uses."""
        self.batch = read_context(self, Context.BATCH)
        self.tasks = read_context(self, Context.TASKS)

    def takes_next(self) -> Register:
        """Whether the following task is in the same draw, and so falls to this thread."""
        return (self.index + 1) % read_context(self, Context.TASKS_PER_DRAW) > 0

    def argument(self, position: Index) -> Register:
        return read_context(self, position + int(Context.ARGUMENTS), POINTER)

    def reserve(self, floats: int) -> Register:
        """Memory that only this thread uses. It starts on a cache line and holds whatever was there before."""
        pointer = self.offset(self.scratch, self.scratch_floats)
        self.scratch_floats += round_up(floats, LINE_FLOATS)
        return pointer


def module(task: Task, architecture: str) -> str:
    worker = Code(task.lanes)
    slot, context = Register(worker, INDEX, "%begin"), Register(worker, POINTER, "%context")
    scratch = worker.offset(
        read_context(worker, Context.SCRATCH, POINTER), slot * read_context(worker, Context.SCRATCH_FLOATS)
    )
    tasks, draw = read_context(worker, Context.TASKS), read_context(worker, Context.TASKS_PER_DRAW)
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


def read_context(code: Code, position: Index, kind: Type = INDEX, context: Register | None = None) -> Register:
    context = Register(code, POINTER, "%context") if context is None else context
    return code.load(kind, code.offset(context, position, INDEX))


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

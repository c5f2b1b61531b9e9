"""The native loop that takes a thread through the launches of a run.

Any number of threads may enter it, at any time. Each works on the earliest launch that has tasks left and whose
operands are ready. So launches that need nothing of each other run side by side, and no thread waits at a barrier.
"""

from enum import IntEnum

from fuseline.codegen.cpu.code import INDEX, POINTER, Code, Index, Register
from fuseline.codegen.cpu.context import Context, Order
from fuseline.codegen.cpu.jit import ENTRY
from fuseline.codegen.cpu.task import read_context
from fuseline.ir.program import LAUNCHES_IN_SIGHT

# Draws from the task counter for each thread: enough to even out a slow core, few enough that
# neighbouring boxes, which share their halos, mostly stay on one core.
DRAWS_PER_THREAD = 16
# Searches in vain, some microseconds' worth, before a waiting thread offers its core to another.
SPINS = 256


class _State(IntEnum):
    OPEN = 0
    DRAWN = 1
    DONE = 2


def dispatcher() -> str:
    """It has the signature of a body of PyTorch's `parallel_for`. `%begin` tells the threads apart."""
    code = Code(1)
    oldest = code.variable(POINTER, read_context(code, Order.FIRST, POINTER))
    left, spins = code.variable(INDEX, read_context(code, Order.LAUNCHES)), code.variable(INDEX, 0)
    with code.repeat() as go_on_if:
        go_on_if(left.get() > 0)
        is_done = _state(code, oldest.get()) >= _State.DONE
        with code.when(is_done):
            oldest.set(_following(code, oldest.get()))
            left.set(left.get() - 1)
        with code.when(~is_done):
            spins.set(spins.get() + 1)
            cursor = code.variable(POINTER, oldest.get())
            with code.loop(0, code.minimum(left.get(), LAUNCHES_IN_SIGHT)), code.when(spins.get() > 0):
                context = cursor.get()
                with code.when(_state(code, context) < _State.DRAWN), code.when(_is_ready(code, context)):
                    _work(code, context)
                    spins.set(0)
                cursor.set(_following(code, context))
            with code.when(spins.get() > SPINS):
                code.emit(f"call i32 {read_context(code, Order.GIVE_WAY, POINTER).name}()")
    header = f"define void @{ENTRY}(i64 %begin, i64 %end, ptr %context) nounwind"
    return "\n".join([*code.declarations.values(), code.function(header)])


def _work(code: Code, context: Register) -> None:
    """A thread leaves the worker when all tasks are drawn. So once none is in it, they are all done."""
    tasks, worker = (
        read_context(code, Context.TASKS, INDEX, context),
        read_context(code, Context.WORKER, POINTER, context),
    )
    draw = code.maximum(tasks // (read_context(code, Order.THREADS) * DRAWS_PER_THREAD), 1)
    _update(code, "max", context, Context.TASKS_PER_DRAW, draw)
    _update(code, "add", context, Context.WORKING, 1)
    code.emit(f"call void {worker.name}(i64 %begin, i64 %end, {context})")
    is_last = _update(code, "sub", context, Context.WORKING, 1) <= 1
    state = code.select(is_last, code.constant(INDEX, _State.DONE), _State.DRAWN)
    _update(code, "max", context, Context.STATE, state)


def _is_ready(code: Code, context: Register) -> Register:
    least, words = code.variable(INDEX, _State.DONE), read_context(code, Context.WORDS, INDEX, context)
    with code.loop(words - read_context(code, Context.AWAITED, INDEX, context), words) as word:
        earlier = code.offset(context, read_context(code, word, INDEX, context), INDEX)
        least.set(code.minimum(least.get(), _state(code, earlier)))
    return least.get() >= _State.DONE


def _following(code: Code, context: Register) -> Register:
    return code.offset(context, read_context(code, Context.WORDS, INDEX, context), INDEX)


def _state(code: Code, context: Register) -> Register:
    return code.assign(INDEX, f"load atomic i64, {code.offset(context, int(Context.STATE), INDEX)} acquire, align 8")


def _update(code: Code, operation: str, context: Register, word: Context, operand: Index) -> Register:
    """Returns what the word held before."""
    address = code.offset(context, int(word), INDEX)
    return code.assign(INDEX, f"atomicrmw {operation} {address}, {code.coerce(INDEX, operand)} seq_cst")

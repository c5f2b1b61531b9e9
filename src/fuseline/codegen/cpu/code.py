"""A small writer of LLVM text, with Python's operators on registers and loops as `with` blocks.

It writes text directly because a network is some hundred thousand instructions, and an object model
for each would add seconds to the first step.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, count, pairwise, zip_longest

import numpy


@dataclass(frozen=True)
class Type:
    element: str
    lanes: int | None = None

    def __str__(self) -> str:
        return self.element if self.lanes is None else f"<{self.lanes} x {self.element}>"

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def suffix(self) -> str:
        """The type as intrinsics spell it in their names."""
        element = {"float": "f32", "double": "f64", "ptr": "p0"}.get(self.element, self.element)
        return element if self.lanes is None else f"v{self.lanes}{element}"

    def of(self, element: str) -> "Type":
        return Type(element, self.lanes)


INDEX, FLOAT, DOUBLE, POINTER, VOID = map(Type, ("i64", "float", "double", "ptr", "void"))


@dataclass(frozen=True, eq=False)
class Register:
    """Integer division and remainder are unsigned: no caller has negative operands for them."""

    code: "Code"
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __add__(self, other: "Register | float") -> "Register":
        return self if other == 0 and not self.type.is_float else self.code.arithmetic("add", self, other)

    def __sub__(self, other: "Register | float") -> "Register":
        return self.code.arithmetic("sub", self, other)

    def __rsub__(self, other: float) -> "Register":
        return self.code.constant(self.type, other) - self

    def __mul__(self, other: "Register | float") -> "Register":
        return self if other == 1 else self.code.arithmetic("mul", self, other)

    def __truediv__(self, other: "Register | float") -> "Register":
        return self.code.arithmetic("div", self, other)

    def __floordiv__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("udiv", self, other)

    def __mod__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("urem", self, other)

    def __and__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("and", self, other)

    def __or__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("or", self, other)

    def __rshift__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("lshr", self, other)

    def __lshift__(self, other: "Register | int") -> "Register":
        return self.code.arithmetic("shl", self, other)

    def __neg__(self) -> "Register":
        return self.code.assign(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> "Register":
        """Of a condition."""
        return self.code.arithmetic("xor", self, 1)

    def __lt__(self, other: "Register | float") -> "Register":
        return self.code.compare("lt", self, other)

    def __le__(self, other: "Register | float") -> "Register":
        return self.code.compare("le", self, other)

    def __gt__(self, other: "Register | float") -> "Register":
        return self.code.compare("gt", self, other)

    def __ge__(self, other: "Register | float") -> "Register":
        return self.code.compare("ge", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value until the kernel runs; use Code.when or Code.select")

    __radd__ = __add__
    __rmul__ = __mul__


Index = Register | int


@dataclass(frozen=True)
class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    type: Type
    address: Register

    def get(self) -> Register:
        return self.address.code.load(self.type, self.address)

    def set(self, value: Register | float) -> None:
        code = self.address.code
        code.store(code.coerce(self.type, value), self.address)


class Code:
    """The body of one function."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.vector = Type("float", lanes)
        self.declarations: dict[str, str] = {}
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = count()

    def function(self, header: str, result: str = "void") -> str:
        return "\n".join([f"{header} {{", *self._allocations, *self._lines, f"ret {result}", "}"])

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def interleave(self, writers: Sequence[Callable[[], object]]) -> None:
        """Has pieces of straight-line code, none of which needs another, take turns line by line.

        A core looks only so far ahead, and would else wait on each link of one long chain.
        """
        before, pieces = self._lines, list[list[str]]()
        for write in writers:
            self._lines = []
            pieces.append(self._lines)
            write()
        self._lines = before
        before += filter(None, chain.from_iterable(zip_longest(*pieces)))

    def assign(self, result: Type, expression: str) -> Register:
        register = Register(self, result, f"%r{next(self._numbers)}")
        self.emit(f"{register.name} = {expression}")
        return register

    def call(self, result: Type, name: str, *arguments: Register) -> Register:
        self.declarations[name] = f"declare {result} @{name}({', '.join(str(a.type) for a in arguments)})"
        call = f"call {result} @{name}({', '.join(map(str, arguments))})"
        if result != VOID:
            return self.assign(result, call)
        self.emit(call)
        return Register(self, VOID, "")

    # Values

    def constant(self, kind: Type, number: float | Sequence[int]) -> Register:
        """One number in every lane, or one for each."""
        if kind.lanes is None and not isinstance(number, Sequence):
            return Register(self, kind, _literal(kind, number))
        numbers = number if isinstance(number, Sequence) else [number] * (kind.lanes or 1)
        return Register(self, kind, "<" + ", ".join(f"{kind.element} {_literal(kind, n)}" for n in numbers) + ">")

    def coerce(self, kind: Type, value: Register | float) -> Register:
        return value if isinstance(value, Register) else self.constant(kind, value)

    def variable(self, kind: Type, initial: Register | float) -> Variable:
        variable = Variable(kind, self.allocate(kind))
        variable.set(initial)
        return variable

    def allocate(self, kind: Type, number: int = 1) -> Register:
        address = Register(self, POINTER, f"%r{next(self._numbers)}")
        self._allocations.append(f"{address.name} = alloca {kind}, i32 {number}, align 64")
        return address

    def table(self, kind: Type, numbers: Sequence[float]) -> Callable[[Index], Register]:
        """Constants that are looked up at run time."""
        name = f"@table{next(self._numbers)}"
        entries = ", ".join(f"{kind} {_literal(kind, number)}" for number in numbers)
        self.declarations[name] = f"{name} = private constant [{len(numbers)} x {kind}] [{entries}]"

        def look_up(index: Index) -> Register:
            if isinstance(index, int):
                return self.constant(kind, numbers[index])
            return self.load(kind, self.offset(Register(self, POINTER, name), index, kind))

        return look_up

    def pick(self, numbers: Sequence[int], index: Index) -> Index:
        """One of these numbers, with no table if they are evenly spaced."""
        steps = {second - first for first, second in pairwise(numbers)}
        return self.table(INDEX, numbers)(index) if len(steps) > 1 else dot([index], [*steps] or [0]) + numbers[0]

    def arithmetic(self, name: str, left: Register, right: Register | float) -> Register:
        # No fast-math flags: NaNs stay NaNs, and a value that two kernels compute has the same bits in both.
        opcode = "f" + name if left.type.is_float else name
        return self.assign(left.type, f"{opcode} {left}, {self.coerce(left.type, right).name}")

    def compare(self, relation: str, left: Register, right: Register | float) -> Register:
        sign = "" if relation == "eq" else "s"
        opcode = f"fcmp o{relation}" if left.type.is_float else f"icmp {sign}{relation}"
        return self.assign(left.type.of("i1"), f"{opcode} {left}, {self.coerce(left.type, right).name}")

    def select(self, condition: Register, if_set: Register, if_clear: Register | float) -> Register:
        return self.assign(if_set.type, f"select {condition}, {if_set}, {self.coerce(if_set.type, if_clear)}")

    def multiply_add(self, left: Register, right: Register | float, addend: Register) -> Register:
        return self.call(left.type, f"llvm.fmuladd.{left.type.suffix}", left, self.coerce(left.type, right), addend)

    def convert(self, opcode: str, value: Register, kind: Type) -> Register:
        return value if value.type == kind else self.assign(kind, f"{opcode} {value} to {kind}")

    def shuffle(self, first: Register, second: Register, picks: Sequence[int]) -> Register:
        """Lanes count on from the first into the second."""
        order = self.constant(first.type.of("i32"), picks)
        return self.assign(first.type, f"shufflevector {first}, {second}, {order}")

    def splat(self, scalar: Register, lanes: int | None = None) -> Register:
        kind = Type(scalar.type.element, lanes or self.lanes)
        return self.first_lane(self.assign(kind, f"insertelement {kind} poison, {scalar}, i32 0"))

    def first_lane(self, vector: Register) -> Register:
        """The first lane's number in every lane."""
        return self.assign(
            vector.type, f"shufflevector {vector}, {vector.type} poison, {vector.type.of('i32')} zeroinitializer"
        )

    def lanes_below(self, limit: Index) -> Register:
        """The mask of the first `limit` lanes."""
        narrow = self.convert("trunc", self.coerce(INDEX, self.minimum(limit, self.lanes)), Type("i32"))
        return self.constant(self.vector.of("i32"), range(self.lanes)) < self.splat(narrow)

    def minimum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.call(INDEX, "llvm.smin.i64", self.coerce(INDEX, left), self.coerce(INDEX, right))

    def maximum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self.call(INDEX, "llvm.smax.i64", self.coerce(INDEX, left), self.coerce(INDEX, right))

    # Memory

    def offset(self, pointer: Register, index: Index, element: Type = FLOAT) -> Register:
        if index == 0:
            return pointer
        index = self.coerce(INDEX, index)
        return self.assign(index.type.of("ptr"), f"getelementptr {element}, {pointer}, {index}")

    def load(self, kind: Type, pointer: Register, mask: Register | None = None) -> Register:
        """Loads from an address or from a vector of them. Lanes outside the mask are not touched, and read as zero."""
        if mask is None and pointer.type.lanes is None:
            return self.assign(kind, f"load {kind}, {pointer}, align 1")
        name = f"llvm.masked.{'load' if pointer.type.lanes is None else 'gather'}.{kind.suffix}.{pointer.type.suffix}"
        return self.call(kind, name, pointer, *self._alignment_and_mask(kind, mask), self.constant(kind, 0))

    def store(self, value: Register, pointer: Register, mask: Register | None = None) -> None:
        if mask is None and pointer.type.lanes is None:
            self.emit(f"store {value}, {pointer}, align 1")
            return
        verb = "store" if pointer.type.lanes is None else "scatter"
        name = f"llvm.masked.{verb}.{value.type.suffix}.{pointer.type.suffix}"
        self.call(VOID, name, value, pointer, *self._alignment_and_mask(value.type, mask))

    def stream(self, vector: Register, pointer: Register) -> None:
        """Stores past the caches, without first reading the line. The address must be aligned to the vector."""
        self.emit(f"store {vector}, {pointer}, align {4 * self.lanes}, !nontemporal !{{i32 1}}")

    def strided(self, pointer: Register, stride: int, element: Type = FLOAT) -> Register:
        """The address of a vector whose lanes lie `stride` elements apart."""
        if stride == 1:
            return pointer
        return self.offset(
            pointer, self.constant(self.vector.of("i64"), [i * stride for i in range(self.lanes)]), element
        )

    def prefetch(self, pointer: Register, level: int) -> None:
        """Asks for a line in the cache of that level. It never faults, so the address may be anywhere."""
        read, locality, data = (self.constant(Type("i32"), number) for number in (0, 4 - level, 1))
        self.call(VOID, "llvm.prefetch.p0", pointer, read, locality, data)

    def _alignment_and_mask(self, kind: Type, mask: Register | None) -> tuple[Register, Register]:
        alignment = {"double": 8, "float": 4, "i16": 2, "i8": 1}[kind.element]
        return self.constant(Type("i32"), alignment), self.constant(kind.of("i1"), 1) if mask is None else mask

    # Control

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield start
            return
        counter = self.variable(INDEX, start)
        with self.repeat() as go_on_if:
            index = counter.get()
            go_on_if(index < stop)
            yield index
            counter.set(self.assign(INDEX, f"add nsw {index}, {self.coerce(INDEX, step).name}"))

    @contextmanager
    def loops(self, counts: Sequence[Index], steps: Sequence[int] | None = None) -> Iterator[list[Index]]:
        """Nested loops from zero, the first outermost."""
        with ExitStack() as stack:
            pairs = zip(counts, steps or [1] * len(counts), strict=True)
            yield [stack.enter_context(self.loop(0, stop, step)) for stop, step in pairs]

    @contextmanager
    def repeat(self) -> Iterator[Callable[[Register], None]]:
        """An endless loop. It yields a function that leaves the loop unless its condition holds."""
        head, done = self._label(), self._label()
        self.emit(f"br label %{head}\n{head}:")
        yield lambda condition: self._branch(condition, done)
        self.emit(f"br label %{head}\n{done}:")

    @contextmanager
    def when(self, condition: Register) -> Iterator[None]:
        done = self._label()
        self._branch(condition, done)
        yield
        self.emit(f"br label %{done}\n{done}:")

    def _branch(self, condition: Register, otherwise: str) -> None:
        then = self._label()
        self.emit(f"br {condition}, label %{then}, label %{otherwise}\n{then}:")

    def _label(self) -> str:
        return f"b{next(self._numbers)}"


def dot(indices: Sequence[Index], strides: Sequence[int]) -> Index:
    total: Index = 0
    for index, stride in zip(indices, strides, strict=True):
        if stride:
            total = total + index * stride
    return total


def unravel(index: Index, sizes: Sequence[int]) -> list[Index]:
    """Splits a flat index over an unbounded axis followed by axes of these sizes."""
    parts: list[Index] = []
    for size in reversed(sizes):
        parts.append(index % size if size > 1 else 0)
        index = index // size if size > 1 else index
    return [index, *reversed(parts)]


def _literal(kind: Type, number: float) -> str:
    if not kind.is_float:
        return str(int(number))
    if kind.element == "float":
        with numpy.errstate(over="ignore"):
            number = float(numpy.float32(number))
    return "0x" + struct.pack(">d", number).hex()

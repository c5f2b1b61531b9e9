"""A small writer of Triton source. Values are the names of variables, or whole numbers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

ENTRY = "kernel"

Index = str | int
"""A variable's name, or zero along an axis that has only one position."""


class Code:
    """The body of one kernel. Its parameters are the tensors, then the batch size."""

    def __init__(self, arguments: int) -> None:
        self.arguments = [f"argument_{position}" for position in range(arguments)]
        self._lines = [f"def {ENTRY}({', '.join(self.arguments)}, batch_size):"]
        self._depth, self._numbers = 1, count()
        # What is computed from these two is 64 bits wide.
        self.task = self.assign("tl.program_id(0).to(tl.int64)")
        self.batch = self.assign("batch_size.to(tl.int64)")

    @property
    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def emit(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    def assign(self, expression: str) -> str:
        name = f"v{next(self._numbers)}"
        self.emit(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(f"{header}:")
        self._depth += 1
        yield
        self._depth -= 1

    def unravel(self, index: str, sizes: Sequence[int]) -> list[Index]:
        """Splits a flat index over an unbounded axis followed by axes of these sizes."""
        parts: list[Index] = []
        for size in reversed(sizes):
            parts.append(self.assign(f"{index} % {size}") if size > 1 else 0)
            index = self.assign(f"{index} // {size}") if size > 1 else index
        return [index, *reversed(parts)]


def dot(indices: Sequence[Index], strides: Sequence[int]) -> str:
    terms = [f"{index} * {stride}" for index, stride in zip(indices, strides, strict=True) if index != 0 and stride]
    return " + ".join(terms) or "0"


def both(*conditions: str | None) -> str | None:
    """None stands for a condition that always holds."""
    return " & ".join(f"({condition})" for condition in conditions if condition) or None


def where(condition: str | None, value: str, otherwise: str = "0.0") -> str:
    return f"tl.where({condition}, {value}, {otherwise})" if condition else value

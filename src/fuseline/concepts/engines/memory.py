"""Refuses a question that would run out of memory, and says what would help."""

from collections.abc import Iterable
from decimal import Decimal

from fuseline.concepts.engines.factors import Factorization, Scope
from fuseline.concepts.names import listing

MEMORY_LIMIT = 2 * 2**30


def require_memory(layout: Factorization, bytes_per_row: int, limit: float, tables: Iterable[Scope]) -> None:
    rows = layout.question.rows
    if rows * bytes_per_row <= limit:
        return
    largest = max(tables, key=layout.cells, default=())
    if bytes_per_row <= limit:
        advice = f"Ask about at most {int(limit // bytes_per_row)} rows at a time"
    else:
        advice = "See or set some of these in every row, ask for fewer variables, use ImportanceInference"
    # The count for a module that reads a thousand concepts is beyond a float.
    raise MemoryError(
        f"this question would take about {Decimal(rows * bytes_per_row) / 2**30:.3g} GiB, and the limit is "
        f"{limit / 2**30:.3g} GiB. Its largest table has {Decimal(layout.cells(largest)):.3g} cells a row, over "
        f"{listing(largest)}. {advice}, or raise memory_limit"
    )

"""Collects all that does not fit, so that it can be told at once."""

from collections.abc import Iterable

from fuseline.record.errors import RecordError, listed, warn


class Mismatches:
    def __init__(self) -> None:
        self._entries: dict[str, list[str]] = {}

    def add(self, heading: str, entries: Iterable[str]) -> None:
        self._entries.setdefault(heading, []).extend(entries)

    def report(self, strict: bool) -> None:
        lines = "".join(f"\n  {heading}: {listed(entries)}" for heading, entries in self._entries.items() if entries)
        if lines and strict:
            raise RecordError(
                f"it does not fit, and nothing was loaded.{lines}\n"
                "Use rename= if names have changed, or strict=False to load what fits."
            )
        if lines:
            warn(f"these entries did not fit and were left out:{lines}")

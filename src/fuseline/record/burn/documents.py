"""One of Burn's files, decoded."""

from dataclasses import dataclass, field
from typing import Any

from fuseline.record.burn.schema import Node
from fuseline.record.burn.trees import nest
from fuseline.record.formats import Format

HEADER_FIELDS = ("float", "int", "format", "version", "settings")


class Signed(int):
    """A scalar that burnpack stores as `Int` even if it is not negative."""


@dataclass(frozen=True, eq=False)
class Document:
    """It encodes to the bytes that it was decoded from."""

    format: Format
    release: int
    """One whose layout the file has, whatever version it claims."""
    metadata: dict[str, str]
    item: Any
    """A tree, or for burnpack the parameters by dotted name, in the order of their data."""
    scalars: dict[str, Any] = field(default_factory=dict)
    """Burnpack's, which are beside the item."""
    schema: Node | None = None
    """Bincode without one gives a list of parameters and nothing else."""
    compressed: bool = False

    @property
    def has_constants(self) -> bool:
        return self.format is not Format.BURNPACK

    @property
    def is_nameless(self) -> bool:
        return self.format is Format.BINCODE and self.schema is None

    def tree(self) -> Any:
        return nest(self.item) if self.format is Format.BURNPACK else self.item

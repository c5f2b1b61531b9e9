"""Keeps what holds packed weights, within one model's budget for them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from fuseline.settings import read_settings

Item = TypeVar("Item")


class Shelf(Generic[Item]):
    """The item that was used longest ago goes first. Callers on several threads bring their own lock."""

    def __init__(self, most_items: int) -> None:
        self._most_items = most_items
        self._items: OrderedDict[Hashable, tuple[Item, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable) -> Item | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def add(self, key: Hashable, packed_bytes: int, make: Callable[[], Item]) -> Item:
        """It makes room first, so that the new item can take over the old ones' memory."""
        room = read_settings().packed_bytes - packed_bytes
        while self._items and (len(self) >= self._most_items or sum(size for _, size in self._items.values()) > room):
            self._items.popitem(last=False)
        self._items[key] = (item := make()), packed_bytes
        return item

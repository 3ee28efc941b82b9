"""A cache of what has been computed from a catalog's attributes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Set
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")


class Recent(Generic[T]):
    """Keeps the last few values. An older one is still found while some request holds it, so that
    all requests share one copy.
    """

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._kept = OrderedDict[Hashable, tuple[T, Set[str]]]()  # the least recently used first
        self._alive = WeakValueDictionary[Hashable, T]()

    def get(self, key: Hashable, attributes: Set[str], compute: Callable[[], T]) -> T:
        """`attributes` are those that the value depends on."""
        with self._lock:
            value = self._alive.get(key)
        value = compute() if value is None else value
        with self._lock:
            value = self._alive.setdefault(key, value)
            self._kept[key] = value, attributes
            self._kept.move_to_end(key)
            if len(self._kept) > self._most:
                self._kept.popitem(last=False)
        return value

    def without(self, changed: Set[str]) -> "Recent[T]":
        """Returns a copy that has only the values which depend on none of these attributes."""
        copy = Recent[T](self._most)
        with self._lock:
            for key, (value, attributes) in self._kept.items():
                if attributes.isdisjoint(changed):
                    copy._kept[key], copy._alive[key] = (value, attributes), value
        return copy

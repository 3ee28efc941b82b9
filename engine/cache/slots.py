"""Who holds the cache's slots. A slot is one token's keys and values, in every layer."""

import numpy as np

from ..arrays import Ints
from .prefixes import Prefixes


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.prefixes = Prefixes()
        # A stack, so that a fresh cache hands out long ascending runs, and memory that has
        # been touched is used again before memory that has not.
        self._stack = np.arange(capacity - 1, -1, -1, dtype=np.int32)
        self._free = capacity

    @property
    def available(self) -> int:
        return self._free + self.prefixes.idle_slots

    @property
    def used(self) -> int:
        return self.capacity - self.available

    def allocate(self, count: int) -> Ints:
        while self._free < count:
            self.free(self.prefixes.evict(count - self._free))
        self._free -= count
        return self._stack[self._free : self._free + count][::-1].copy()

    def free(self, slots: Ints) -> None:
        self._stack[self._free : self._free + len(slots)] = slots[::-1]
        self._free += len(slots)

    def forget_prefixes(self) -> None:
        while self.prefixes.idle_slots:
            self.free(self.prefixes.evict(self.capacity))

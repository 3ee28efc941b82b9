"""Who holds the cache's slots. A slot is one token's keys and values, in every layer."""

from ..arrays import Ints
from .prefixes import Prefixes
from .stack import full_stack


class Slots:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.prefixes = Prefixes()
        # A stack, so that a fresh cache hands out long ascending runs, and memory that has
        # been touched is used again before memory that has not.
        self.stack = full_stack(capacity)

    @property
    def available(self) -> int:
        return int(self.stack[0]) + self.prefixes.idle_slots

    @property
    def used(self) -> int:
        return self.capacity - self.available

    def allocate(self, count: int) -> Ints:
        stack = self.stack
        while (top := int(stack[0])) < count:
            self.free(self.prefixes.evict(count - top))
        stack[0] = top - count
        return stack[top : top - count : -1].copy()

    def free(self, slots: Ints) -> None:
        top = int(self.stack[0])
        self.stack[top + len(slots) : top : -1] = slots
        self.stack[0] = top + len(slots)

    def forget_prefixes(self) -> None:
        while self.prefixes.idle_slots:
            self.free(self.prefixes.evict(self.capacity))

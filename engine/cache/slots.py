"""Allocates the KV cache's slots. A slot is one token's keys and values, in every layer."""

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

    def make_free(self, count: int) -> int:
        """Evicts cached prompts until `stack` holds `count` slots, and returns its height."""
        while (top := int(self.stack[0])) < count:
            self.free(self.prefixes.evict(count - top))
        return top

    def allocate(self, count: int) -> Ints:
        top = self.make_free(count)
        self.stack[0] = top - count
        return self.stack[top : top - count : -1].copy()

    def free(self, slots: Ints) -> None:
        top = int(self.stack[0])
        self.stack[top + len(slots) : top : -1] = slots
        self.stack[0] = top + len(slots)

    def forget_prefixes(self) -> None:
        while self.prefixes.idle_slots:
            self.free(self.prefixes.evict(self.capacity))

"""The tokens that all of a request's beams share: its prompt, and an encoder's input."""

import numpy as np

from ..arrays import Ints
from ..state import State
from .prefixes import Namespace
from .slots import Slots


class Trunk:
    """Gives the prompt its slots, from the prefix cache where it can. Once the prompt is computed,
    a step no longer calls this.
    """

    def __init__(
        self,
        state: State,
        slots: Slots,
        prompt: Ints,
        max_tokens: int,
        *,
        source: Ints,
        namespace: Namespace | None = None,
    ) -> None:
        """Without a `namespace`, the prompt stays out of the prefix cache."""
        self._state, self._cache = state, slots
        length = len(prompt) - 1  # The prompt's last token is the root of the branches.
        self.root_token = int(prompt[-1])
        self._tokens, self._slots = np.empty((2, length + max_tokens + 1), np.int32)
        self._tokens[:length] = prompt[:length]
        state.set(trunk_tokens=self._tokens, trunk_slots=self._slots)
        state.set(trunk_length=length, live=1, pending=1)
        self._source_slots = np.empty(len(source), np.int32)
        if len(source):
            state.set(source_tokens=source.astype(np.int32), source_slots=self._source_slots)
            state.set(unencoded=len(source))
        # The first `_lent` slots belong to the prefix cache, down to `_prefix`.
        self._namespace, self._shareable = namespace, namespace.whole(length) if namespace else 0
        self._prefix, self._lent = slots.prefixes.root, 0

    @property
    def backlog(self) -> int:
        """The number of tokens still to compute, in the encoder's input and in the trunk."""
        record = self._state.record
        return (
            int(record["unencoded"]) + int(record["trunk_length"]) - int(record["trunk_computed"])
        )

    def reuse(self) -> int:
        """Adopts as much of the prompt as the prefix cache holds; returns how much."""
        if not self._namespace or self._lent == self._shareable:
            return 0
        record, cache = self._state.record, self._cache
        before = int(record["trunk_computed"])
        while self._lent < self._shareable:
            wanted = self._tokens[self._lent : self._shareable]
            if not (prefix := cache.prefixes.follow(self._prefix, wanted, self._namespace)):
                break
            cache.free(self._slots[self._lent : record["trunk_computed"]])  # of an unfinished block
            self._slots[self._lent :][: len(prefix.slots)] = prefix.slots
            self._prefix, self._lent = prefix, self._lent + len(prefix.slots)
            record["trunk_computed"] = self._lent
        return int(record["trunk_computed"]) - before

    def grow(self, budget: int) -> tuple[int, int]:
        """Gives slots to the encoder's input, and to as much of the trunk as the budget leaves.

        Call `reuse` first. Returns the number of tokens of each.
        """
        record = self._state.record
        if source := int(record["unencoded"]):
            self._source_slots[:] = self._cache.allocate(source)
            record["unencoded"] = 0
        start = int(record["trunk_computed"])
        if chunk := min(budget - source, int(record["trunk_length"]) - start):
            self._slots[start : start + chunk] = self._cache.allocate(chunk)
            record["trunk_computed"] = start + chunk
            self._lend(min(start + chunk, self._shareable))
        return source, chunk

    def release(self) -> None:
        """Frees every slot. The tokens stay, so `grow` can compute them again."""
        record, cache = self._state.record, self._cache
        cache.free(self._slots[self._lent : record["trunk_computed"]])
        if len(self._source_slots) and not record["unencoded"]:
            cache.free(self._source_slots)
            record["unencoded"] = len(self._source_slots)
        cache.prefixes.release(self._prefix)
        self._prefix, self._lent = cache.prefixes.root, 0
        record["trunk_computed"] = 0

    def _lend(self, computed: int) -> None:
        """Hands new whole blocks to the prefix cache. Others may use them in this very pass, since
        each layer stores all keys before any is read.
        """
        if self._namespace and (stop := self._namespace.whole(computed)) > self._lent:
            tokens, slots = self._tokens[self._lent : stop], self._slots[self._lent : stop].copy()
            self._prefix = self._cache.prefixes.add(self._prefix, tokens, slots, self._namespace)
            self._lent = stop

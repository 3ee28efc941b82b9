"""The tokens that all of a request's beams share: its prompt, and an encoder's input."""

from hashlib import sha256

import numpy as np

from ..arrays import Ints
from ..state import State
from .slots import Slots


def digest(salt: str) -> bytes:
    """What the prefix cache keeps of a salt, which may be as long as a request's body."""
    return sha256(salt.encode(errors="surrogatepass")).digest()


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
        shares: bool = False,
        salt: str | bytes | None = None,
    ) -> None:
        """`salt` is a request's `cache_salt`, or the `digest` of that."""
        self._state, self._cache = state, slots
        length = len(prompt) - 1  # The prompt's last token is the root of the branches.
        self.root_token = int(prompt[-1])
        self._tokens, self._slots = np.empty((2, length + max_tokens + 1), np.int32)
        self._tokens[:length] = prompt[:length]
        state.refer(trunk_tokens=self._tokens, trunk_slots=self._slots)
        state.set(trunk_length=length, live=1, pending=1)
        self._source_slots = np.empty(len(source), np.int32)
        if len(source):
            state.refer(source_tokens=source.astype(np.int32), source_slots=self._source_slots)
            state.set(unencoded=len(source))
        # The first `_lent` slots belong to the prefix cache, down to `_prefix`.
        self._shareable = length if shares else 0
        self._salt = digest(salt) if isinstance(salt, str) else salt
        self._prefix, self._lent = slots.prefixes.root, 0

    @property
    def backlog(self) -> int:
        """The tokens of the encoder's input and of the trunk that are still to compute."""
        record = self._state.record
        return (
            int(record["unencoded"]) + int(record["trunk_length"]) - int(record["trunk_computed"])
        )

    def reuse(self) -> int:
        """Adopts as much of the prompt as the prefix cache holds; returns how much."""
        before = self._lent
        while self._lent < self._shareable:
            wanted = self._tokens[self._lent : self._shareable]
            if not (prefix := self._cache.prefixes.follow(self._prefix, wanted, self._salt)):
                break
            self._slots[self._lent :][: len(prefix.slots)] = prefix.slots
            self._prefix, self._lent = prefix, self._lent + len(prefix.slots)
            self._state.record["trunk_computed"] = self._lent
        return self._lent - before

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
            slots = self._slots[start : start + chunk] = self._cache.allocate(chunk)
            record["trunk_computed"] = start + chunk
            # Others may use these in this very pass: each layer stores all keys before any is read.
            if (count := min(chunk, self._shareable - start)) > 0:
                tokens, prefixes = self._tokens[start : start + count], self._cache.prefixes
                self._prefix = prefixes.add(self._prefix, tokens, slots[:count], self._salt)
                self._lent += count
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

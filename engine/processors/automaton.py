"""Finds byte strings in many token streams at once, however the tokens split them."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ..arrays import Ints
from ..tokenizer.pieces import Pieces


class Automaton:
    """Aho-Corasick as a full table. State 0 is the start, and hits have one bit per group."""

    def __init__(self, groups: Sequence[Sequence[bytes]], pieces: Pieces) -> None:
        self._bytes, self._bounds = pieces.flat

        children: list[dict[int, int]] = [{}]
        hits = [0]
        for number, group in enumerate(groups):
            for pattern in group:
                state = 0
                for byte in pattern:
                    state = children[state].setdefault(byte, len(children))
                    if state == len(children):
                        children.append({})
                        hits.append(0)
                hits[state] |= 1 << number

        # A column for each byte that some pattern holds, and the first for all the others.
        used = sorted({byte for edges in children for byte in edges})
        self._columns = np.zeros(256, np.int64)
        self._columns[used] = range(1, len(used) + 1)
        shape = len(children), len(used) + 1
        self._next: Ints = np.zeros(shape, np.min_scalar_type(len(children)))
        queue = deque([(0, 0)])  # a state, and that of its longest proper suffix
        while queue:
            state, suffix = queue.popleft()
            hits[state] |= hits[suffix]
            self._next[state] = self._next[suffix]
            for byte, child in children[state].items():
                place = state, self._columns[byte]
                queue.append((child, int(self._next[place])))
                self._next[place] = child
        self._hits = np.array(hits, np.int64)

    def __len__(self) -> int:
        return len(self._next)

    def table(self, tokens: Ints) -> tuple[Ints, Ints]:
        """Returns what `walk` gives for every pair, as [states, tokens]. Allows up to 32 groups."""
        after: Ints = np.empty((len(self), len(tokens)), self._next.dtype)
        hits = np.empty(after.shape, np.uint32)
        for at, token in enumerate(tokens.tolist()):
            states, found = np.arange(len(self)), np.zeros(len(self), np.int64)
            for column in self._columns[self._bytes[self._bounds[token] : self._bounds[token + 1]]]:
                states = self._next[states, column]
                found |= self._hits[states]
            after[:, at], hits[:, at] = states, found
        return after, hits

    def walk(self, states: Ints, tokens: Ints, skipped: Ints | int = 0) -> tuple[Ints, Ints]:
        """Feeds each state its token, and returns the new states and the groups that matched.

        The first `skipped` bytes of each token are left out.
        """
        states, hits = states.copy(), np.zeros(len(tokens), np.int64)
        at, stops = self._bounds[tokens] + skipped, self._bounds[tokens + 1]
        while len(going := np.flatnonzero(at < stops)):
            states[going] = self._next[states[going], self._columns[self._bytes[at[going]]]]
            hits[going] |= self._hits[states[going]]
            at = at + 1
        return states, hits

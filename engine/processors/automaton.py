"""Finds byte strings in many token streams at once, however the tokens split them."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ..arrays import Ints
from ..model.pieces import Pieces


class Automaton:
    """Aho-Corasick as a full table. State 0 is the start; a hit is a bit for each group."""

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

        self._next = np.zeros((len(children), 256), np.int32)
        queue = deque([(0, 0)])  # a state, and that of its longest proper suffix
        while queue:
            state, suffix = queue.popleft()
            hits[state] |= hits[suffix]
            self._next[state] = self._next[suffix]
            for byte, child in children[state].items():
                queue.append((child, int(self._next[state, byte])))
                self._next[state, byte] = child
        self._hits = np.array(hits, np.int64)

    def __len__(self) -> int:
        return len(self._next)

    def walk(self, states: Ints, tokens: Ints, skip_space: bool = False) -> tuple[Ints, Ints]:
        """The state after each token, and the groups that ended inside it."""
        states, hits = states.copy(), np.zeros(len(tokens), np.int64)
        at, stops = self._bounds[tokens], self._bounds[tokens + 1]
        if skip_space:
            at = at + (self._bytes.take(at, mode="clip") == ord(" "))
        while len(going := np.flatnonzero(at < stops)):
            states[going] = self._next[states[going], self._bytes[at[going]]]
            hits[going] |= self._hits[states[going]]
            at = at + 1
        return states, hits

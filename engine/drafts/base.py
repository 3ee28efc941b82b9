"""What a drafter is. None can change an answer: a draft counts only if the search picks it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Ints


@dataclass(frozen=True)
class Drafts:
    """Branches that may be cut. Rows number the beams first, then these, parents first."""

    parents: Ints  # the row that each follows
    tokens: Ints
    depths: Ints  # 1 for the child of a beam

    def __len__(self) -> int:
        return len(self.tokens)


NO_DRAFTS = Drafts(*np.empty((3, 0), np.int64))


class Drafter:
    """Guesses how one sequence goes on."""

    least_depth = 2  # that it is offered, however badly it does
    patience = 2  # failures in a row before it has to pause

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        """At most `room` drafts, at most `depth` deep, after the prompt and output so far."""
        raise NotImplementedError

    def watched(self) -> Ints | None:
        """The rows of the last proposal whose likeliest tokens it wants to `observe`."""
        return None

    def observe(self, likeliest: Ints) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Frees what it holds. It may be asked to propose again."""


def line(tokens: Ints) -> Drafts:
    """One run after the only tip."""
    return Drafts(np.arange(len(tokens)), tokens, np.arange(1, len(tokens) + 1))


def tree(paths: Iterable[Sequence[int]]) -> tuple[Drafts, Ints]:
    """Runs after the only tip, with their common beginnings shared; and each run's last row."""
    rows: dict[tuple[int, int, int], int] = {}
    ends = []
    for path in paths:
        row = 0
        for depth, token in enumerate(path, 1):
            row = rows.setdefault((row, token, depth), len(rows) + 1)
        ends.append(row)
    return Drafts(*np.array(list(rows), np.int64).reshape(-1, 3).T), np.array(ends, np.int64)

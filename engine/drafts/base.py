"""The drafter interface. Drafts never change an answer: one counts only if the search picks it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Ints


@dataclass(frozen=True)
class Drafts:
    """A tree of speculative tokens. Rows number the beams first, then drafts, parents first."""

    parents: Ints  # the row that each follows
    tokens: Ints
    depths: Ints  # 1 for the child of a beam

    def __len__(self) -> int:
        return len(self.tokens)


NO_DRAFTS = Drafts(*np.empty((3, 0), np.int64))


class Drafter:
    """Guesses how one sequence goes on."""

    least_depth = 2  # the smallest depth that it is offered, however badly it does
    patience = 2  # failures in a row before it has to pause

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        """Returns at most `room` drafts, at most `depth` deep, to follow the prompt and output."""
        raise NotImplementedError

    def watched(self) -> Ints | None:
        """Returns the rows of the last proposal whose likeliest tokens it wants to `observe`."""
        return None

    def observe(self, likeliest: Ints) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """Frees what it holds. It may be asked to propose again."""


def line(tokens: Ints) -> Drafts:
    """Returns `tokens` as one chain of drafts after the only beam."""
    return Drafts(np.arange(len(tokens)), tokens, np.arange(1, len(tokens) + 1))


def tree(paths: Iterable[Sequence[int]]) -> tuple[Drafts, Ints]:
    """Merges paths after the only beam into a prefix tree. Also returns each path's last row."""
    rows: dict[tuple[int, int, int], int] = {}
    ends = []
    for path in paths:
        row = 0
        for depth, token in enumerate(path, 1):
            row = rows.setdefault((row, token, depth), len(rows) + 1)
        ends.append(row)
    return Drafts(*np.array(list(rows), np.int64).reshape(-1, 3).T), np.array(ends, np.int64)

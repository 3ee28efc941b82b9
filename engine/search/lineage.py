"""Every step's kept candidates, from which any beam's history can be read backwards."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Floats, Ints
from .candidates import Candidates, Top


@dataclass(frozen=True)
class Paths:
    """[outputs, steps]. Past an output's end, the token is -1."""

    parents: Ints
    tokens: Ints
    logprobs: Floats


class Lineage:
    """Only ever appended to, so another thread may read what a snapshot covers."""

    def __init__(self) -> None:
        self.steps: list[Candidates] = []
        self.tops: list[Top | None] = []  # by step, then by parent

    def append(self, kept: Candidates, top: Top | None) -> None:
        self.steps.append(kept)
        self.tops.append(top)

    def paths(self, last: Candidates, lengths: Ints, start: int = 0) -> Paths:
        """The ancestry of outputs that end in `last`, from step `start` on."""
        shape = len(last), int(lengths.max(initial=start)) - start
        paths = Paths(np.full(shape, -1), np.full(shape, -1), np.zeros(shape, np.float32))
        rows, columns = np.arange(len(last)), lengths - start - 1
        if shape[1]:
            paths.parents[rows, columns], paths.tokens[rows, columns] = last.parents, last.tokens
            paths.logprobs[rows, columns] = last.logprobs
        for column in reversed(range(shape[1] - 1)):
            longer, kept = rows[columns > column], self.steps[start + column]
            beams = paths.parents[longer, column + 1]
            paths.parents[longer, column] = kept.parents[beams]
            paths.tokens[longer, column] = kept.tokens[beams]
            paths.logprobs[longer, column] = kept.logprobs[beams]
        return paths

"""Lookahead decoding (Fu et al., 2024): Jacobi iteration finds n-grams, which become drafts."""

from collections import defaultdict

import numpy as np

from ..arrays import Ints
from .base import Drafter, Drafts, tree

_SIZE = 5  # tokens in an n-gram
_WINDOW = 3  # positions that are iterated on side by side
_GUESSES = 3  # n-grams kept for each first token


class Lookahead(Drafter):
    # The window has to fit, and its first iterations are bound to find nothing.
    least_depth = _WINDOW + _SIZE - 2
    patience = 16

    def __init__(self, prompt: Ints) -> None:
        self._pool: dict[int, dict[tuple[int, ...], None]] = defaultdict(dict)  # oldest first
        self._read = 0
        self._learn(prompt)
        # [iterations, positions]. Any start will do, since iteration forgets it.
        self._window = np.resize(prompt[::-1], (_SIZE - 1, _WINDOW))
        self._watched: Ints | None = None

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        self._learn(history)
        guesses = [ngram[: min(depth, room)] for ngram in reversed(self._pool[int(history[-1])])]
        guesses = guesses[: max(1, room // (_SIZE - 1))]
        # A position's trajectory follows the oldest iteration of the positions before it.
        window = self._window
        trajectories = [[*window[0, :at], *window[:, at]] for at in range(_WINDOW)]
        fits = depth >= len(trajectories[-1]) and sum(map(len, guesses)) + window.size <= room
        drafts, ends = tree([*guesses, *trajectories] if fits else guesses)
        self._watched = ends[-_WINDOW:] if fits else None
        return drafts

    def watched(self) -> Ints | None:
        return self._watched

    def observe(self, likeliest: Ints) -> None:
        iterations = np.vstack([self._window, likeliest])
        for ngram in iterations.T.tolist():
            self._add(ngram)
        self._window = iterations[1:]

    def _learn(self, history: Ints) -> None:
        new = history[self._read :].tolist()
        for start in range(len(new) - _SIZE + 1):
            self._add(new[start : start + _SIZE])
            self._read += 1

    def _add(self, ngram: list[int]) -> None:
        known, rest = self._pool[ngram[0]], tuple(ngram[1:])
        known[rest] = known.pop(rest, None)
        if len(known) > _GUESSES:
            del known[next(iter(known))]

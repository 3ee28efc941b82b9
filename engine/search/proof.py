"""`proven`: the best score that anything the search threw away could have reached.

Sums only fall, so a prefix does best by losing nothing more, at the kindest length still open to
it: the longest under a positive length penalty, else the shortest.
"""

import math

import numpy as np

from ..arrays import Floats, Ints
from ..processors.chain import Chain
from ..processors.in_catalog import InCatalog
from .candidates import CUT_OFF, LENGTH, Candidates, Hypotheses
from .endings import Verdicts


class Proof:
    """Is told of each step before the chain advances."""

    def __init__(self, length_penalty: float, chain: Chain) -> None:
        self._penalty, self._chain = float(length_penalty), chain
        self._longest = min(chain.bounds.max_tokens, chain.longest or chain.bounds.max_tokens)
        self._shortest = chain.bounds.min_tokens + (not chain.ends_without_token)
        self._bound, self._was_cut = -math.inf, False

    def discard(self, candidates: Candidates, verdicts: Verdicts, kept: Ints, ended: Ints) -> None:
        """Takes note of one step's candidates that were neither continued nor kept."""
        length, prefixes = self._chain.length + 1, verdicts.goes_on | verdicts.merged
        prefixes[kept] = False
        parents, tokens = candidates.parents[prefixes], candidates.tokens[prefixes]
        spans = [
            catalog.lengths(catalog.advance(states[parents], tokens))
            for catalog, states in self._chain.each(InCatalog)
        ]
        self._raise_bound(candidates.sums[prefixes], self._kindest(length + 1, spans))
        if verdicts.endings.any():
            whole = (verdicts.endings > 0) & (verdicts.endings != CUT_OFF)
            whole[ended] = False
            self._raise_bound(candidates.sums[whole], length)

    def discard_unseen(self, sums: Floats) -> None:
        """Sums that bound some ways for the live beams to go on, it is not known whose."""
        spans = [catalog.lengths(states) for catalog, states in self._chain.each(InCatalog)]
        self._raise_bound(sums.max(initial=-np.inf), self._kindest(self._chain.length + 1, spans))

    def cut_short(self, sums: Floats) -> None:
        """The live beams end where they stand, as outputs that the request did not ask for."""
        self.discard_unseen(sums)
        self._was_cut = True

    def count(self, outputs: Hypotheses) -> int:
        """How many of the leading outputs are proven."""
        unfinished = outputs.endings >= (LENGTH if self._was_cut else CUT_OFF)
        return int(np.append((outputs.scores >= self._bound) & ~unfinished, False).argmin())

    def _kindest(self, least: int, spans: list[Ints]) -> Ints | int:
        """For each prefix, given the lengths that each catalog leaves it."""
        first = self._chain.bounds.forced_first is not None
        shortest: Ints | int = min(max(least, self._shortest), self._longest)
        longest: Ints | int = self._longest
        for low, high in spans:
            shortest = np.maximum(shortest, low + first, dtype=np.int64)
            longest = np.minimum(longest, high + first, dtype=np.int64)
        return longest if self._penalty > 0 else shortest

    def _raise_bound(self, sums: Floats, lengths: Ints | int) -> None:
        scores = sums.astype(np.float64) / lengths**self._penalty
        self._bound = float(scores.max(initial=self._bound))

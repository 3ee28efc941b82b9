"""`proven`: the best score that anything the search threw away could have reached."""

import math

import numpy as np

from ..arrays import Floats, Ints
from ..processors.chain import Chain
from .candidates import CUT_OFF, Hypotheses
from .endings import Verdicts


class Proof:
    def __init__(self, length_penalty: float, chain: Chain) -> None:
        self._penalty = float(length_penalty)
        self._longest = min(chain.bounds.max_tokens, chain.longest or chain.bounds.max_tokens)
        self._shortest = min(
            chain.bounds.min_tokens + (not chain.ends_without_token), self._longest
        )
        self._bound = -math.inf

    def discard(
        self, sums: Floats, verdicts: Verdicts, kept: Ints, ended: Ints, length: int
    ) -> None:
        """Takes note of one step's candidates that were neither continued nor kept."""
        prefixes = verdicts.goes_on | verdicts.merged
        prefixes[kept] = False
        self.discard_prefixes(sums[prefixes], length + 1)
        if verdicts.endings.any():
            whole = (verdicts.endings > 0) & (verdicts.endings != CUT_OFF)
            whole[ended] = False
            self._raise_bound(sums[whole], length)

    def discard_prefixes(self, sums: Floats, shortest: int) -> None:
        """Sums only fall, so a prefix does best by losing nothing more, at the kindest length."""
        self._raise_bound(
            sums, self._longest if self._penalty > 0 else max(shortest, self._shortest)
        )

    def count(self, outputs: Hypotheses) -> int:
        return int(np.sum((outputs.scores >= self._bound) & (outputs.endings != CUT_OFF)))

    def _raise_bound(self, sums: Floats, length: int) -> None:
        if len(sums):
            self._bound = max(self._bound, float(sums.max()) / max(length, 1) ** self._penalty)

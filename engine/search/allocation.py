"""Dynamic beam allocation (Post and Vilar, 2018): room in the beam for each stage of `require`."""

from dataclasses import replace

import numpy as np

from ..arrays import Ints, expand
from ..processors.chain import Chain
from ..processors.require import Require
from .candidates import Candidates, Demand


class Allocation:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._has_phrases = any(isinstance(p, Require) for p in chain.processors)

    @property
    def is_active(self) -> bool:
        return self._has_phrases and self._chain.forced is None

    def probes(self) -> tuple[Ints, Ints] | None:
        """The tokens that make progress, which are seldom among the likeliest."""
        if not self.is_active:
            return None
        offers = [require.offers(states) for require, states in self._chain.each(Require)]
        beams, tokens = map(np.concatenate, zip(*offers, strict=True))
        return beams, tokens

    def include(self, candidates: Candidates, probed: Candidates, demand: Demand) -> Candidates:
        """Each probed candidate joins the pools that its beam is in."""
        probed = probed[probed.parents.argsort()]
        pools, places = expand(*probed.parents.searchsorted([demand.starts, demand.stops]))
        both = Candidates.join([candidates, replace(probed[places], pools=demand.pools[pools])])
        keys = np.stack([both.pools, both.parents, both.tokens], axis=1)
        return both[np.unique(keys, axis=0, return_index=True)[1]].best_first()

    def share(self, candidates: Candidates, width: int) -> Ints:
        """Of candidates that stand best first, the stages pick in turns, the furthest first."""
        stages = np.zeros(len(candidates), np.int64)
        for require, states in self._chain.each(Require):
            stages += require.needed(require.advance(states[candidates.parents], candidates.tokens))
        order = stages.argsort(kind="stable")
        turns = np.arange(len(order)) - stages[order].searchsorted(stages[order])
        return np.sort(order[turns.argsort(kind="stable")[:width]])

"""Diverse beam search (Vijayakumar et al., 2018), with Hamming diversity."""

import numpy as np

from ..arrays import Ints
from .beam import BeamSearch
from .candidates import LENGTH, Candidates, Demand, Hypotheses, Ranking, first_of_each
from .endings import Verdicts


class DiverseSearch(BeamSearch):
    """Each group is a beam search of its own, which pays for the tokens that the groups before
    it chose at this step. The price steers that one choice, and never enters a sum.
    """

    @property
    def most_candidates(self) -> int:
        return self.params.beam_groups * self._count

    def demand(self) -> Demand:
        if self.length:
            groups, starts = np.unique(self.live.pools, return_index=True)
            stops = np.append(starts[1:], len(self.live))
        else:
            groups = np.arange(self.params.beam_groups)
            starts, stops = np.zeros_like(groups), np.ones_like(groups)
        return Demand(groups, starts, stops, self._count, self.live.sums, self._allocation.probes())

    def outputs(self) -> Hypotheses:
        """Groups may find the same output, which is then returned once."""
        found = self.finished.best(len(self.finished), self.chain.merges_texts)
        tokens = self.lineage.paths(found.last, found.lengths).tokens
        return found[first_of_each([row.tobytes() for row in tokens])][: self.params.output_count]

    @property
    def _count(self) -> int:
        """Enough to choose from, even if all the candidates that can be penalised are."""
        return self._width * (self._surplus + (self.params.beam_groups - 1) * self._width)

    def _contenders(self, ranking: Ranking) -> Candidates:
        if ranking.probed is None:
            return ranking.candidates
        return self._allocation.include(ranking.candidates, ranking.probed, self.demand())

    def _choose(self, candidates: Candidates, verdicts: Verdicts) -> tuple[Ints, Ints]:
        distinct, tokens = np.unique(candidates.tokens, return_inverse=True)
        times_chosen = np.zeros(len(distinct))
        chosen, ended = [], []
        for group in _runs(candidates.pools):
            price = self.params.diversity_penalty * times_chosen[tokens[group]]
            order = group[(price - candidates.sums[group]).argsort(kind="stable")]
            going, ending = self._choose_among(order, candidates, verdicts)
            at_limit = ending[verdicts.endings[ending] >= LENGTH][: self._width]
            np.add.at(times_chosen, tokens[np.concatenate([going, at_limit])], 1)
            chosen.append(going)
            ended.append(ending)
        return np.concatenate(chosen), np.concatenate(ended)

    def _best(self, hypotheses: Hypotheses) -> Hypotheses:
        hypotheses = hypotheses[hypotheses.last.pools.argsort(kind="stable")]
        groups = _runs(hypotheses.last.pools)
        return Hypotheses.join([BeamSearch._best(self, hypotheses[group]) for group in groups])

    def _worth_continuing(self, candidates: Candidates, chosen: Ints) -> Ints:
        kept = [chosen[:0]]
        for beams in (chosen[run] for run in _runs(candidates.pools[chosen]) if len(run)):
            own = slice(*self.finished.last.pools.searchsorted(candidates.pools[beams[0]] + [0, 1]))
            kept += [] if self._is_done(self.finished[own], candidates, beams) else [beams]
        return np.concatenate(kept)


def _runs(pools: Ints) -> list[Ints]:
    """The indices of each pool."""
    return np.split(np.arange(len(pools)), np.flatnonzero(np.diff(pools)) + 1)

"""Width 1: greedy search and sampling. Samples are beams that never compete."""

from dataclasses import replace

import numpy as np

from ..arrays import Ints
from .base import Search
from .candidates import ROOT, Candidates, Demand, Hypotheses, Ranking
from .endings import Verdicts

_SECOND_CHOICES = 32  # for when a stop string would break a constraint


class Sampling(Search):
    def demand(self) -> Demand:
        if self.length:
            samples, rows = self.live.pools, np.arange(len(self.live))
        else:  # All samples are drawn from the prompt's one row.
            samples = np.arange(self.params.output_count)
            rows = np.zeros_like(samples)
        count = _SECOND_CHOICES if self.endings.drops_candidates else 1
        return Demand(samples, rows, rows + 1, count, np.zeros(len(self.live), np.float32))

    def cut_short(self) -> None:
        if not self.length:
            samples = np.arange(self.params.output_count)
            self.live = replace(ROOT[np.zeros_like(samples)], pools=samples)
            self.endings.texts = self.endings.texts.repeat(len(samples))
        super().cut_short()

    def _contenders(self, ranking: Ranking) -> Candidates:
        drawn = ranking.candidates
        sums = np.add(self.live.sums[drawn.parents], drawn.logprobs, dtype=np.float64)
        return Candidates(drawn.pools, drawn.parents, drawn.tokens, sums, drawn.logprobs)

    def _choose(self, candidates: Candidates, verdicts: Verdicts) -> tuple[Ints, Ints]:
        chosen = np.flatnonzero(verdicts.goes_on | (verdicts.endings > 0))
        if self.endings.drops_candidates:
            chosen = chosen[np.unique(candidates.pools[chosen], return_index=True)[1]]
        ends = verdicts.endings[chosen] > 0
        return chosen[~ends], chosen[ends]

    def _keep(self, hypotheses: Hypotheses) -> None:
        finished = Hypotheses.join([self.finished, hypotheses])
        self.finished = finished[finished.last.pools.argsort()]

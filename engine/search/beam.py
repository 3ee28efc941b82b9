"""Beam search. Its choices and scores are those of transformers' `generate`."""

import numpy as np

from ..arrays import Ints
from ..params import Params
from ..processors.chain import Chain
from .allocation import Allocation
from .base import Search
from .candidates import Candidates, Demand, Hypotheses, Ranking
from .endings import Endings, Verdicts
from .proof import Proof

_ONE_POOL = np.zeros(1, np.int64)


class BeamSearch(Search):
    def __init__(self, params: Params, chain: Chain, endings: Endings) -> None:
        super().__init__(params, chain, endings)
        self._widths = [width // params.beam_groups for width in params.widths]
        # So many that the width stays full even if every beam's best candidates end.
        self._surplus = max(2, 1 + len(chain.bounds.end_tokens))
        self._surplus += 2 * (bool(params.stops) or chain.merges_texts)
        self._allocation = Allocation(chain)
        provable = params.beam_groups == 1 and all(p.only_lowers_scores for p in chain.processors)
        self._proof = Proof(params.length_penalty, chain) if provable else None

    @property
    def most_candidates(self) -> int:
        return self._surplus * max(self._widths)

    def demand(self) -> Demand:
        # One more than can contend, whose sum bounds all the rest.
        count, stops = self._surplus * self._width + 1, np.array([len(self.live)])
        return Demand(_ONE_POOL, _ONE_POOL, stops, count, self.live.sums, self._allocation.probes())

    def proven(self, outputs: Hypotheses) -> int | None:
        return self._proof.count(outputs) if self._proof else None

    def cut_short(self) -> None:
        if self._proof:
            self._proof.cut_short(self.live.sums)
        super().cut_short()

    @property
    def _width(self) -> int:
        return self._widths[min(self.length, len(self._widths) - 1)]

    def _contenders(self, ranking: Ranking) -> Candidates:
        candidates, count = ranking.candidates, self._surplus * self._width
        if self._proof:
            unseen = np.array([ranking.narrowed, *candidates.sums[count:]])
            self._proof.discard_unseen(unseen)
        if ranking.probed is None:
            return candidates[:count]
        return self._allocation.include(candidates[:count], ranking.probed, self.demand())

    def _choose(self, candidates: Candidates, verdicts: Verdicts) -> tuple[Ints, Ints]:
        return self._choose_among(np.arange(len(candidates)), candidates, verdicts)

    def _choose_among(
        self, order: Ints, candidates: Candidates, verdicts: Verdicts
    ) -> tuple[Ints, Ints]:
        ends = verdicts.endings > 0
        order = order[(verdicts.goes_on | ends)[order]]
        going = order[verdicts.goes_on[order]]
        if self._allocation.is_active:
            return going[self._allocation.share(candidates[going], self._width)], order[ends[order]]
        # Only the best `width` candidates may finish, as in transformers.
        best = order[: self._width]
        return going[: self._width], best[ends[best]]

    def _keep(self, hypotheses: Hypotheses) -> None:
        self.finished = self._best(Hypotheses.join([self.finished, hypotheses]))

    def _best(self, hypotheses: Hypotheses) -> Hypotheses:
        return hypotheses.best(self._widths[-1], self.chain.merges_texts)

    def _worth_continuing(self, candidates: Candidates, chosen: Ints) -> Ints:
        return chosen[:0] if self._is_done(self.finished, candidates, chosen) else chosen

    def _is_done(self, finished: Hypotheses, candidates: Candidates, chosen: Ints) -> bool:
        if len(finished) < self._widths[-1] or not len(chosen):
            return False
        mode, penalty = self.params.early_stopping, self.params.length_penalty
        length = (
            self.chain.bounds.max_tokens if mode == "never" and penalty > 0 else self.length + 1
        )
        hope = float(candidates.sums[chosen].max()) / length ** float(penalty)
        return mode is True or bool(hope <= finished.scores[-1])

    def _note_discarded(
        self, candidates: Candidates, verdicts: Verdicts, kept: Ints, ended: Ints
    ) -> None:
        if self._proof:
            self._proof.discard(candidates, verdicts, kept, ended)

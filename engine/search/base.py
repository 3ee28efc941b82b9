"""What every search shares: a ranking goes in, and the next live beams come out."""

from abc import ABC, abstractmethod

from ..arrays import Ints
from ..params import Params
from ..processors.chain import Chain
from .candidates import NO_HYPOTHESES, ROOT, Candidates, Demand, Hypotheses, Ranking
from .endings import Endings, Verdicts
from .lineage import Lineage
from .trace import Record


class Search(ABC):
    def __init__(self, params: Params, chain: Chain, endings: Endings) -> None:
        self.params, self.chain, self.endings = params, chain, endings
        self.live = ROOT  # The search is over when there are none.
        self.finished = NO_HYPOTHESES
        self.lineage = Lineage()
        self.records: list[Record] = []

    @property
    def length(self) -> int:
        return len(self.lineage.steps)

    @abstractmethod
    def demand(self) -> Demand: ...

    def advance(self, ranking: Ranking) -> None:
        candidates = self._contenders(ranking)
        verdicts = self.endings.judge(candidates)
        chosen, ended = self._choose(candidates, verdicts)
        if len(ended):
            endings, texts = verdicts.endings[ended], verdicts.texts[ended]
            penalty = self.params.length_penalty
            self._keep(Hypotheses.of(candidates[ended], self.length + 1, penalty, endings, texts))
        kept = self._worth_continuing(candidates, chosen)
        self._note_discarded(candidates, verdicts, kept, ended)
        if ranking.stuck is not None:
            self.records.append(Record.of(candidates, verdicts, chosen, kept, ended, ranking.stuck))

        self.live = candidates[kept]
        self.lineage.append(self.live, ranking.top)
        if len(kept):
            self.endings.advance(verdicts, kept)
            self.chain.advance(self.live.parents, self.live.tokens)

    def cut_short(self) -> None:
        """Ends every live beam where it stands."""
        texts, penalty = self.endings.texts, self.params.length_penalty
        self._keep(
            Hypotheses.of(self.live, self.length, penalty, self.endings.at_limit(texts), texts)
        )
        self.live = self.live[:0]

    def outputs(self) -> Hypotheses:
        return self.finished[: self.params.output_count]

    def proven(self, outputs: Hypotheses) -> int | None:
        return None

    @abstractmethod
    def _contenders(self, ranking: Ranking) -> Candidates:
        """The candidates to judge, pool by pool and best first."""

    @abstractmethod
    def _choose(self, candidates: Candidates, verdicts: Verdicts) -> tuple[Ints, Ints]:
        """Which candidates continue, and which finish."""

    @abstractmethod
    def _keep(self, hypotheses: Hypotheses) -> None:
        """Adds to `finished`."""

    def _worth_continuing(self, candidates: Candidates, chosen: Ints) -> Ints:
        return chosen

    def _note_discarded(
        self, candidates: Candidates, verdicts: Verdicts, kept: Ints, ended: Ints
    ) -> None:
        return

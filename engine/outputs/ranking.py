"""A finished ranking as its `RankResult`, or as its part of a baseline."""

import math
from itertools import repeat

from ..arrays import NONE, Floats, Ints
from ..core.request import Request
from ..errors import InvalidRequest, NoLegalOutput
from ..processors.text import decode_all
from ..results import Ranked, RankResult, RankUsage
from ..search.rank.ranking import Outcome, Ranking
from ..tokenizer.vocabulary import Vocabulary
from .base import Report
from .columns import from_columns

_RESULT_VALUES = 16  # what one result counts for in `size`


class RankReport(Report[RankResult]):
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(request, vocabulary)
        assert isinstance(request.search, Ranking)
        self._ranking = request.search

    @property
    def size(self) -> int:
        return _RESULT_VALUES * self._ranking.count + self._ranking.records // 4

    def result(self) -> RankResult:
        request, catalog, outcome = self._request, self._ranking.catalog, self._ranking.outcome()
        if not len(outcome.leaders) and not outcome.is_cut_short:
            raise NoLegalOutput(
                "The model gives no legal entry a probability. An entry that holds an end token "
                'needs end "none"; if none does, check its weights for NaN, or try --dtype float32.'
            )
        least, most = outcome.log_mass
        passes = int(request.counters["passes"])
        return RankResult(
            self._results(outcome),
            outcome.proven,
            (math.exp(least), math.exp(most)),
            catalog.end,
            RankUsage(len(request.prompt), request.cached_tokens, outcome.rows, passes),
            self._timing(),
            " ".join(filter(None, [request.warning, self._shortfall(outcome)])) or None,
            catalog.scope.catalog.version or None,
            request.sent_ids.unknown,
        )

    def _results(self, outcome: Outcome) -> list[Ranked]:
        ranking, leaders, vocabulary = self._ranking, outcome.leaders, self._vocabulary
        catalog, trie = ranking.catalog.scope.catalog, ranking.catalog.scope.trie
        entries, sequences = trie.order[leaders["position"]], trie.sequences(leaders["position"])
        spelled = vocabulary.showing(vocabulary.special_markers).join_all(sequences)
        texts = decode_all(map(bytes.removeprefix, spelled, repeat(ranking.lead.encode())))
        if ranking.forced:
            sequences = [ranking.forced + tokens for tokens in sequences]
        if ranking.catalog.end == "eos":
            for tokens, end in zip(sequences, leaders["end_token"].tolist(), strict=True):
                tokens.extend([end] * (end != NONE))
        return from_columns(
            Ranked,
            len(leaders),
            self._as_sent(catalog.labels(entries)),
            texts,
            sequences,
            leaders["logprob"].tolist(),
            leaders["score"].tolist(),
            outcome.probabilities,
            catalog.attributes(entries) or repeat(None),
        )

    def _shortfall(self, outcome: Outcome) -> str | None:
        ranking = self._ranking
        if not outcome.is_cut_short or outcome.proven == ranking.count:
            return None
        cause, advice = f"max_rows ({ranking.limits.rows})", "raise max_rows"
        if outcome.rows < ranking.limits.rows:
            cause, advice = "the whole cache", "shorten the prompt, or raise --cache-tokens"
        return (
            f"The search used up {cause}, and proved {outcome.proven} of the "
            f"{len(outcome.leaders)} results that it found. Lower n, or {advice}."
        )


class BaselineReport(Report[tuple[Ints, Floats]]):
    """Gives the entries' numbers and their log-probabilities, after one prompt of a baseline."""

    def __init__(self, request: Request, ranking: Ranking, vocabulary: Vocabulary) -> None:
        super().__init__(request, vocabulary)
        self._ranking = ranking

    @property
    def size(self) -> int:
        return self._ranking.records // 4

    def result(self) -> tuple[Ints, Floats]:
        if (outcome := self._ranking.outcome()).is_cut_short:
            message = "A prompt of baseline leaves too little of the cache. Raise --cache-tokens."
            raise InvalidRequest(message, "baseline")
        numbers = self._ranking.catalog.scope.entry_numbers()
        return numbers[outcome.leaders["position"]], outcome.leaders["logprob"]

"""A finished ranking as its `RankResult`."""

import math
import time
from itertools import repeat

from ..arrays import NONE
from ..catalog.catalog import Catalog
from ..catalog.index.trie import Trie
from ..core.request import Request
from ..errors import NoLegalOutput
from ..processors.text import TextRules, decode
from ..results import End, Ranked, RankResult, RankUsage
from ..search.rank.ranking import Ranking

_SMALL = 256  # results: a hop to another thread would cost about as much as reporting these


class RankReport:
    def __init__(
        self,
        request: Request,
        ranking: Ranking,
        catalog: Catalog,
        trie: Trie,
        end: End,
        text: TextRules,
        forced: list[int],
    ) -> None:
        """`forced` is the first token that the checkpoint demands, if it does."""
        self._request, self._ranking, self._catalog, self._trie = request, ranking, catalog, trie
        self._end, self._text, self._forced = end, text, forced

    @property
    def is_small(self) -> bool:
        return len(self._ranking.standings) <= _SMALL

    def result(self) -> RankResult:
        request, ranking = self._request, self._ranking
        leaders, (least, most) = ranking.leaders(), ranking.log_mass()
        if not len(leaders) and not ranking.ran_out_of:
            raise NoLegalOutput(
                "The model gives no legal entry a probability. An entry that holds an end token "
                'needs end "none"; if none does, try the server with --dtype float32.'
            )
        sequences = self._trie.sequences(leaders["position"])
        entries = self._trie.order[leaders["position"]]
        names = self._catalog.labels(entries)
        attributes = self._catalog.attributes(entries) or repeat(None, len(entries))
        columns = (leaders[name].tolist() for name in ("end_token", "logprob", "score"))
        results = [
            Ranked(
                name,
                decode(self._text.pieces.join(tokens).removeprefix(self._text.lead)),
                self._forced + tokens + [end_token] * (self._end == "eos" and end_token != NONE),
                logprob,
                score,
                math.exp(min(logprob - most, 0)),
                own,
            )
            for name, own, tokens, end_token, logprob, score in zip(
                names, attributes, sequences, *columns, strict=True
            )
        ]
        proven, passes = ranking.proven(leaders), int(request.state.record["passes"])
        warnings = [request.warning, self._shortfall(proven, len(leaders))]
        return RankResult(
            results,
            proven,
            (math.exp(least), math.exp(most)),
            self._end,
            RankUsage(len(request.prompt), request.cached_tokens, ranking.rows, passes),
            request.timing(time.monotonic()),
            " ".join(filter(None, warnings)) or None,
            self._catalog.version or None,
        )

    def _shortfall(self, proven: int, found: int) -> str | None:
        ranking = self._ranking
        if not ranking.ran_out_of or proven == ranking.count:
            return None
        cause, advice = f"max_rows ({ranking.budget.rows})", "raise max_rows"
        if ranking.ran_out_of == "slots":
            cause, advice = "the whole cache", "shorten the prompt, or raise --cache-tokens"
        return (
            f"The search used up {cause}, and proved {proven} of the {found} results that it "
            f"found. Lower n, or {advice}."
        )

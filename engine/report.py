"""A finished request as its `Result`. Text is first decoded here, off the engine's thread."""

import codecs
import time
from dataclasses import replace

import numpy as np

from .arrays import Floats, Ints
from .errors import NoLegalOutput
from .model.vocabulary import Vocabulary
from .processors.base import Restriction
from .processors.in_catalog import InCatalog
from .request import Request
from .results import Entry, Output, Result, Timing, TokenLogprob, Usage
from .search.base import Search
from .search.candidates import CUT_OFF, LENGTH, Hypotheses, Top
from .search.lineage import Paths
from .search.trace import spell_out

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


def decode(text: bytes) -> str:
    """A last character that is still incomplete is left out."""
    return codecs.utf_8_decode(text, "replace", False)[0]


class Report:
    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request, self._search, self._vocabulary = request, request.search, vocabulary

    def result(self) -> Result:
        request, search, now = self._request, self._search, time.monotonic()
        if not len(hypotheses := search.outputs()):
            raise NoLegalOutput(_nothing_legal(search), "logits_processors")
        outputs = self._outputs(hypotheses)
        drafts, params = request.speculation, search.params
        generated = int(hypotheses.lengths.sum())
        moments = request.started, request.first_token or now, now
        return Result(
            outputs,
            search.proven(hypotheses),
            Usage(
                len(request.prompt),
                generated,
                request.cached_tokens,
                drafts.drafted,
                drafts.accepted,
            ),
            Timing(*(moment - request.submitted for moment in moments)),
            request.prompt.tolist(),
            self.prompt_logprobs(),
            request.warning,
            spell_out(search.records, params.length_penalty, self._vocabulary)
            if params.trace
            else None,
        )

    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        if not (scores := self._request.prompt_scores):
            return None
        logprobs, top = scores.values()
        pairs = enumerate(zip(scores.tokens.tolist(), logprobs.tolist(), strict=True))
        return [self._token(token, value, self._top(top, row)) for row, (token, value) in pairs]

    def logprobs(self, paths: Paths, row: int, length: int, start: int = 0) -> list[TokenLogprob]:
        """For the first `length` tokens of one of `paths`, which begin at step `start`."""
        columns = (column[row, :length].tolist() for column in vars(paths).values())
        tops = self._search.lineage.tops[start : start + length]
        tokens = [
            self._token(token, logprob, self._top(top, parent))
            for top, parent, token, logprob in zip(tops, *columns, strict=True)
        ]
        if tokens and start == 0:  # The lead is not part of the text.
            own = tokens[0].bytes.removeprefix(self._search.endings.lead)
            tokens[0] = replace(tokens[0], bytes=own)
        return tokens

    def _outputs(self, hypotheses: Hypotheses) -> list[Output]:
        search, last, params = self._search, hypotheses.last, self._search.params
        paths = search.lineage.paths(last, hypotheses.lengths)
        lengths, endings = hypotheses.lengths.tolist(), hypotheses.endings.tolist()
        tokens = [
            path[:length] for path, length in zip(paths.tokens.tolist(), lengths, strict=True)
        ]
        entries = self._entries(tokens, endings)
        scores, sums = hypotheses.scores.tolist(), last.sums.tolist()
        indices = range(len(last)) if params.uses_beams else last.pools.tolist()
        return [
            Output(
                decode(search.endings.spell(tokens[row], endings[row])),
                tokens[row],
                scores[row],
                sums[row],
                "length" if endings[row] >= LENGTH else "stop",
                index,
                None if params.logprobs is None else self.logprobs(paths, row, lengths[row]),
                entries[row],
            )
            for row, index in enumerate(indices)
        ]

    def _entries(self, outputs: list[list[int]], endings: list[int]) -> list[list[Entry] | None]:
        chain = self._search.chain
        catalog = next((p for p in chain.processors if isinstance(p, InCatalog)), None)
        if catalog is None:
            return [None] * len(outputs)
        first = chain.bounds.forced_first is not None
        found = catalog.entries_of([tokens[first:] for tokens in outputs])
        return [[] if end == CUT_OFF else names for names, end in zip(found, endings, strict=True)]

    def _top(self, top: Top | None, row: int) -> tuple[TokenLogprob, ...]:
        assert top is not None
        tokens: Ints = top.tokens[row]
        logprobs: Floats = top.logprobs[row]
        possible = np.isfinite(logprobs)
        return tuple(map(self._token, tokens[possible].tolist(), logprobs[possible].tolist()))

    def _token(
        self, token: int, logprob: float, top: tuple[TokenLogprob, ...] = ()
    ) -> TokenLogprob:
        label, piece = self._vocabulary.label(token), self._search.endings.pieces[token]
        return TokenLogprob(token, label, piece, max(logprob, _LEAST_LOGPROB), top)


def _nothing_legal(search: Search) -> str:
    params = search.params
    causes = [p.name for p in search.chain.processors if isinstance(p, Restriction) or p.is_plugin]
    causes += [f"min_tokens {params.min_tokens}"] * (params.min_tokens > 0)
    causes += ["stop"] * bool(params.stops) + ["stop_token_ids"] * bool(params.stop_token_ids)
    if not causes:
        return "The model gave no token a finite value. Try the server with --dtype float32."
    advice = "Relax one of them" if len(causes) > 1 else "Relax it"
    return f"No legal output was found under {' and '.join(causes)}. {advice}, or widen the beam."

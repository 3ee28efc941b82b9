"""A finished generation as its `Result`."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from operator import attrgetter

import numpy as np

from ..arrays import Array, Floats, Ints
from ..cache.nodes import Paths
from ..core.request import Request
from ..errors import NoLegalOutput
from ..processors.base import Naming, Restriction
from ..processors.text import decode_all, without_lead
from ..results import Output, Result, TokenLogprob, Usage
from ..search.beam.generation import Generation
from ..search.beam.state import CUT_OFF, END_TOKEN, LENGTH
from ..search.beam.trace import spell_out
from ..search.selection import Top
from ..tokenizer.vocabulary import Vocabulary
from .base import Report
from .columns import from_columns

_LEAST_LOGPROB = -9999.0  # JSON has no -inf


class GenerationReport(Report[Result]):
    _LOGPROB_VALUES = 4.0  # what one log-probability counts for in `size`

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(request, vocabulary)
        assert isinstance(request.search, Generation)
        self.search = request.search

    @property
    def size(self) -> int:
        search, params = self.search, self.search.params
        rows = params.max_rows if params.trace else params.output_count
        return self.size_of(rows * search.length, with_prompt=True)

    def size_of(self, tokens: int, with_prompt: bool) -> int:
        """Returns about how many values it takes to report so many tokens."""
        params, prompt = self.search.params, len(self._request.prompt) * with_prompt
        scored = (tokens, params.logprobs), (prompt, params.prompt_logprobs)
        logprobs = sum(count * (1 + top) for count, top in scored if top is not None)
        return tokens * (1 + 16 * params.trace) + prompt // 8 + int(self._LOGPROB_VALUES * logprobs)

    def result(self) -> Result:
        request, search, timing = self._request, self.search, self._timing()
        hypotheses, paths = search.outputs()
        if not len(hypotheses):
            raise NoLegalOutput(_nothing_legal(search), "logits_processors")
        outputs, version = self._outputs(hypotheses, paths)
        params, counters = search.params, request.counters
        generated = sum(map(len, map(attrgetter("token_ids"), outputs)))
        drafts = int(counters["drafted_tokens"]), int(counters["accepted_tokens"])
        result = Result(
            outputs,
            search.proven(hypotheses),
            Usage(len(request.prompt), generated, request.cached_tokens, *drafts),
            timing,
            request.prompt.tolist(),
            self.prompt_logprobs(),
            request.warning,
            spell_out(search.records, search.length_penalty, self._vocabulary)
            if params.trace
            else None,
            version,
            request.sent_ids.unknown,
        )
        vars(result)["_token_logprobs"] = search.own_logprobs(paths)
        return result

    def prompt_logprobs(self) -> Sequence[TokenLogprob] | None:
        if not (scores := self._request.prompt_scores):
            return None
        logprobs, top = scores.values()
        pairs = enumerate(zip(scores.tokens.tolist(), logprobs.tolist(), strict=True))
        return [self._token(token, value, self._top(top, row)) for row, (token, value) in pairs]

    def logprobs(
        self, paths: Paths, row: int, length: int, start: int = 0
    ) -> Sequence[TokenLogprob]:
        """Reports the first `length` tokens of one of `paths`, which begin at step `start`."""
        return [self._chosen(paths, row, start, step) for step in range(length)]

    def _outputs(self, hypotheses: Array, paths: Paths) -> tuple[list[Output], int | None]:
        """Returns the outputs and their catalog's version. It works by column, for wide beams."""
        search, params, count = self.search, self.search.params, len(hypotheses)
        tokens, lengths = paths.tokens.tolist(), paths.lengths.tolist()
        if min(lengths) < max(lengths):
            tokens = [path[:length] for path, length in zip(tokens, lengths, strict=True)]
        endings = hypotheses["ending"].tolist()
        texts = decode_all(search.endings.spell_all(tokens, endings))
        naming = self._naming(tokens, endings)
        if search.chain.ends_at_boundary:  # The end token only stood for it.
            tokens = [
                t[:-1] if end == END_TOKEN else t for t, end in zip(tokens, endings, strict=True)
            ]
            lengths = list(map(len, tokens))
        logprobs: Iterable[Sequence[TokenLogprob] | None] = repeat(None)
        if params.logprobs is not None:
            logprobs = map(self.logprobs, repeat(paths), range(count), lengths)
        outputs = from_columns(
            Output,
            count,
            texts,
            tokens,
            hypotheses["score"].tolist(),
            paths.sums.tolist(),
            ["length" if ending >= LENGTH else "stop" for ending in endings],
            range(count) if params.uses_beams else hypotheses["group"].tolist(),
            logprobs,
            map(self._as_sent, naming.entries) if naming else repeat(None),
            (naming and naming.attributes) or repeat(None),
        )
        return outputs, naming.version if naming else None

    def _naming(self, outputs: list[list[int]], endings: list[int]) -> Naming | None:
        chain = self.search.chain
        if chain.bounds.forced_first is not None:
            outputs = [tokens[1:] for tokens in outputs]
        if CUT_OFF in endings:  # Such an output is no entry, whatever its tokens.
            outputs = [[] if e == CUT_OFF else t for t, e in zip(outputs, endings, strict=True)]
        namings = (constraint.entries_of(outputs) for constraint in chain.constraints)
        return next(filter(None, namings), None)

    def _chosen(self, paths: Paths, row: int, start: int, step: int) -> TokenLogprob:
        # What belongs to the prompt is no part of the text, which the bytes must join to.
        endings, lead = self.search.endings, b""
        if not (start or self._vocabulary.has_encoder) and step < len(endings.lead):
            lead = endings.lead[len(endings.pieces.join(paths.tokens[row, :step].tolist())) :]
        top = self._top(self.search.tops[start + step], paths.beams.item(row, step), lead)
        return self._token(paths.tokens.item(row, step), paths.logprobs.item(row, step), top, lead)

    def _top(self, top: Top, row: int, lead: bytes = b"") -> tuple[TokenLogprob, ...]:
        tokens: Ints = top.tokens[row]
        logprobs: Floats = top.logprobs[row]
        possible = np.isfinite(logprobs)
        pairs = zip(tokens[possible].tolist(), logprobs[possible].tolist(), strict=True)
        return tuple(self._token(token, logprob, (), lead) for token, logprob in pairs)

    def _token(
        self, token: int, logprob: float, top: tuple[TokenLogprob, ...], lead: bytes = b""
    ) -> TokenLogprob:
        label, piece = self._vocabulary.label(token), self.search.endings.pieces[token]
        return TokenLogprob(
            token, label, without_lead(piece, lead), max(logprob, _LEAST_LOGPROB), top
        )


def _nothing_legal(search: Generation) -> str:
    params, least = search.params, search.chain.bounds.min_tokens
    causes = [p.name for p in search.chain.processors if isinstance(p, Restriction) or p.is_plugin]
    causes += [f"min_tokens {least}"] * (least > 0)
    causes += ["stop"] * bool(params.stops) + ["stop_token_ids"] * bool(params.stop_token_ids)
    if not causes:
        advice = "Check its weights for NaN, or try --dtype float32."
        return f"The model gave no token a finite value. {advice}"
    advice = "Relax one of them" if len(causes) > 1 else "Relax it"
    return f"No legal output was found under {' and '.join(causes)}. {advice}, or widen the beam."

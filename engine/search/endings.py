"""Which candidates end an output, why, and what text that leaves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Bools, Ints
from ..processors.automaton import Automaton
from ..processors.base import Constraint
from ..processors.chain import Chain
from ..processors.text import TextRules
from .candidates import (
    CUT_OFF,
    END_TOKEN,
    ENTRY,
    GOES_ON,
    LENGTH,
    STOP_STRING,
    Candidates,
    first_of_each,
)


@dataclass(frozen=True)
class Verdicts:
    """A candidate may end, go on, do both (an entry that begins a longer one) or neither."""

    endings: Ints
    goes_on: Bools
    merged: Bools  # It could go on, but a better candidate spells the same text.
    texts: Array
    matches: Ints  # its state among the stop strings


class Endings:
    def __init__(self, chain: Chain, rules: TextRules) -> None:
        self._chain, self.pieces, self.lead = chain, rules.pieces, rules.lead
        self._is_end = np.zeros(chain.bounds.vocab, np.bool_)
        self._is_end[chain.bounds.end_tokens] = True
        self._stops = stops = rules.stops
        self._automaton = Automaton([stops], self.pieces) if stops else None
        self._constraints = [p for p in chain.processors if isinstance(p, Constraint)]
        lone_catalog = chain.closed and len(self._constraints) == 1 and not chain.merges_texts
        self._keeps_texts = bool(self._constraints) and (bool(stops) or not lone_catalog)
        # Whether candidates that the masks allow may yet turn out unusable.
        self.drops_candidates = chain.merges_texts or bool(stops) or chain.ends_without_token
        self.texts: Array = np.array([b"" if self._keeps_texts else None], object)
        self._matches: Ints = np.zeros(1, np.int32)

    def judge(self, candidates: Candidates) -> Verdicts:
        chain, parents, tokens = self._chain, candidates.parents, candidates.tokens
        goes_on = ~self._is_end[tokens]
        endings = np.where(goes_on, GOES_ON, END_TOKEN if chain.forced is None else LENGTH)
        texts, matches = self.texts[parents], self._matches[parents]
        if self._keeps_texts:
            texts[goes_on] += self.pieces.array[tokens[goes_on]]
        verdicts = Verdicts(endings, goes_on, np.zeros(len(tokens), np.bool_), texts, matches)

        if chain.ends_without_token:
            self._end_entries(candidates, verdicts)
        elif chain.closed and len(chain.bounds.end_tokens) > 1:
            # A beam ends by its best end token alone, or its entry would be returned twice.
            ends = np.flatnonzero(~goes_on)
            keys = list(zip(candidates.pools[ends].tolist(), parents[ends].tolist(), strict=True))
            endings[np.delete(ends, first_of_each(keys))] = GOES_ON
        if self._automaton:
            self._end_at_stops(self._automaton, tokens, verdicts)
        if chain.length + 1 == chain.bounds.max_tokens:
            unfinished = (goes_on & (endings == GOES_ON)) | (endings == LENGTH)
            endings[unfinished] = self.at_limit(texts[unfinished])
            goes_on[:] = False
        elif chain.merges_texts:
            going = np.flatnonzero(goes_on)
            keys = list(zip(candidates.pools[going].tolist(), texts[going], strict=True))
            verdicts.merged[np.delete(going, first_of_each(keys))] = True
            goes_on[verdicts.merged] = False
        return verdicts

    def advance(self, verdicts: Verdicts, kept: Ints) -> None:
        self.texts, self._matches = verdicts.texts[kept], verdicts.matches[kept]

    def at_limit(self, texts: Array) -> Ints:
        """The endings of outputs that may not grow any longer."""
        if self._chain.closed or not self._constraints:
            return np.full(len(texts), CUT_OFF if self._chain.closed else LENGTH)
        return np.where(_accepted(texts, self._constraints), LENGTH, CUT_OFF)

    def spell(self, tokens: list[int], ending: int, before: bytes = b"") -> bytes:
        """An output's text, without its end token or stop string."""
        text = before + self.pieces.join(tokens[:-1] if ending == END_TOKEN else tokens)
        if ending == STOP_STRING:
            text = self._cut(text, tokens[-1])
        return text.removeprefix(self.lead)

    def safe_length(self, text: bytes) -> int:
        """How much of an unfinished text no stop string can take back."""
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        risky = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops))
        return next(risky, len(text))

    def _end_entries(self, candidates: Candidates, verdicts: Verdicts) -> None:
        chain, others = self._chain, []
        if chain.forced is not None:
            return
        complete = np.full(len(candidates), chain.length + 1 >= chain.bounds.min_tokens)
        for constraint, states in chain.each(Constraint):
            if constraint.ends_without_token:
                is_entry, has_more = constraint.ends(states[candidates.parents], candidates.tokens)
                complete &= is_entry
                verdicts.goes_on[~has_more] = False
            else:
                others.append(constraint)
        if others:
            complete[complete] = _accepted(verdicts.texts[complete], others)
        verdicts.endings[:] = np.where(complete, ENTRY, GOES_ON)

    def _end_at_stops(self, automaton: Automaton, tokens: Ints, verdicts: Verdicts) -> None:
        chain = self._chain
        at_lead = bool(self.lead) and chain.length == (chain.bounds.forced_first is not None)
        verdicts.matches[:], hits = automaton.walk(verdicts.matches, tokens, at_lead)
        if chain.length < chain.bounds.min_tokens:
            return
        stopped = np.flatnonzero((hits > 0) & ~self._is_end[tokens])
        verdicts.goes_on[stopped], verdicts.endings[stopped] = False, STOP_STRING
        if self._constraints:
            texts = verdicts.texts
            for index in stopped:
                texts[index] = self._cut(texts[index], tokens[index])
            verdicts.endings[stopped[~_accepted(texts[stopped], self._constraints)]] = GOES_ON

    def _cut(self, text: bytes, last_token: int) -> bytes:
        """Before the first stop string that ends within the last token."""
        lead = len(self.lead) * text.startswith(self.lead)
        old = len(text) - len(self.pieces[last_token])
        found = (text.find(stop, max(lead, old - len(stop) + 1)) for stop in self._stops)
        return text[: min((at for at in found if at >= 0), default=len(text))]


def _accepted(texts: Array, constraints: Sequence[Constraint]) -> Bools:
    return np.array([all(c.accepts(text) for c in constraints) for text in texts], np.bool_)

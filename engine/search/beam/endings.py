"""The endings that depend on an output's text: stop strings, and constraints that read text.

`judge` has found all others. Most requests have neither, and their steps never come here.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from ...arrays import Array, Bools, Ints
from ...params import Params
from ...processors.automaton import Automaton
from ...processors.base import Constraint
from ...processors.chain import Chain
from ...processors.text import TextRules, without_lead
from .spellings import Spellings
from .state import CUT_OFF, END_TOKEN, ENTRY, GOES_ON, LENGTH, STOP_STRING


class Endings:
    def __init__(self, chain: Chain, rules: TextRules, params: Params) -> None:
        self._chain, self.pieces, self.lead, self._stops = (
            chain,
            rules.pieces,
            rules.lead,
            rules.stops,
        )
        self.has_stops = bool(rules.stops)
        self._automaton = rules.automaton
        constraints = chain.constraints
        lone_catalog = chain.trie is not None and len(constraints) == 1
        self._keeps_texts = bool(constraints) and (self.has_stops or not lone_catalog)
        self.reads_texts = self._keeps_texts or self.has_stops
        merges = chain.merges_texts and params.uses_beams
        self._spellings = Spellings(params, chain.bounds.min_tokens) if merges else None
        # Each live beam's text and its state among the stop strings. From `review` until
        # `advance`, they are each candidate's.
        self._texts: Array = np.array([b""], object)
        self._matches: Ints = np.zeros(1, np.int32)

    def review(self, candidates: Array) -> None:
        if not self.reads_texts:
            return
        chain, parents, tokens = self._chain, candidates["beam"], candidates["token"]
        ends = chain.bounds.end_tokens
        is_text = ends.searchsorted(tokens, "left") == ends.searchsorted(tokens, "right")
        texts = self._texts = self._texts[parents]
        self._matches = self._matches[parents]
        if self._keeps_texts:
            texts[is_text] += self.pieces.array[tokens[is_text]]

        if chain.ends_without_token and chain.forced is None:
            self._review_entries(candidates)
        if self._automaton:
            self._end_at_stops(self._automaton, candidates, is_text)
        is_last = chain.length + 1 == chain.bounds.max_tokens
        if is_last:
            candidates["is_incomplete"] = self.at_limit(texts) == CUT_OFF
        if chain.merges_texts:
            candidates["text"] = hashes(texts)
            going = np.flatnonzero(candidates["goes_on"] & (not is_last))
            keys = list(zip(candidates["group"][going].tolist(), texts[going], strict=True))
            merged = np.delete(going, first_of_each(keys))
            candidates["is_merged"][merged], candidates["goes_on"][merged] = True, False
            if self._spellings and not is_last:
                late = self._spellings.surplus(candidates, texts, chain.length)
                candidates["is_merged"][late], candidates["goes_on"][late] = True, False

    def advance(self, candidates: Array, kept: Ints) -> None:
        if self._spellings:
            self._spellings.note(candidates, self._texts, kept, self._chain.length)
        if self.reads_texts:
            self._texts, self._matches = self._texts[kept], self._matches[kept]

    def texts(self, count: int) -> Array:
        """Returns the live beams' texts. They are empty unless some constraint reads them."""
        return self._texts if self._keeps_texts else np.full(count, b"", object)

    def at_limit(self, texts: Array) -> Ints:
        """Returns the endings of outputs that may not grow any longer."""
        constraints = self._chain.constraints
        if self._chain.closed or not constraints:
            return np.full(len(texts), CUT_OFF if self._chain.closed else LENGTH)
        return np.where(_accepted(texts, constraints), LENGTH, CUT_OFF)

    def spell(self, tokens: list[int], ending: int, before: bytes = b"") -> bytes:
        """Returns an output's text, without its end token or stop string."""
        text = before + self.pieces.join(tokens[:-1] if ending == END_TOKEN else tokens)
        if ending == STOP_STRING:
            text = self._cut(text, tokens[-1])
        return without_lead(text, self.lead)

    def spell_all(self, outputs: list[list[int]], endings: list[int]) -> Iterable[bytes]:
        """Spells many outputs, with no Python for each unless a stop string has to be cut."""
        if STOP_STRING in endings or len(self.lead) > 1:
            return map(self.spell, outputs, endings)
        if END_TOKEN in endings:
            pairs = zip(outputs, endings, strict=True)
            outputs = [tokens[:-1] if ending == END_TOKEN else tokens for tokens, ending in pairs]
        return map(bytes.removeprefix, self.pieces.join_all(outputs), repeat(self.lead))

    def safe_length(self, text: bytes) -> int:
        """Returns how much of an unfinished text no stop string can take back."""
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), len(text))
        return next((at for at in starts if self._begins_a_stop(text[at:])), len(text))

    def _begins_a_stop(self, text: bytes) -> bool:
        at = bisect_left(self._stops, text)
        return at < len(self._stops) and self._stops[at].startswith(text)

    def _review_entries(self, candidates: Array) -> None:
        """An entry that needs no end token is an output only if the other constraints agree."""
        is_whole, readers = candidates["ending"] == ENTRY, []
        for constraint, states in self._chain.each(Constraint):
            if constraint.ends_without_token:
                ends, has_more = constraint.ends(states[candidates["beam"]], candidates["token"])
                is_whole &= ends
                candidates["goes_on"] &= has_more
            else:
                readers.append(constraint)
        is_whole[is_whole] = _accepted(self._texts[is_whole], readers)
        candidates["ending"][~is_whole] = GOES_ON

    def _end_at_stops(self, automaton: Automaton, candidates: Array, is_text: Bools) -> None:
        chain, tokens, texts = self._chain, candidates["token"], self._texts
        self._matches, hits = automaton.walk(self._matches, tokens, self._bytes_of_lead(tokens))
        if (is_free := chain.is_free()) is not None:  # Stop strings wait for the marker too.
            self._matches[is_free[candidates["beam"]]] = hits[is_free[candidates["beam"]]] = 0
        if chain.length < chain.bounds.min_tokens:
            return
        stopped = np.flatnonzero((hits > 0) & is_text)
        candidates["goes_on"][stopped], candidates["ending"][stopped] = False, STOP_STRING
        if chain.constraints:
            for index in stopped:
                texts[index] = self._cut(texts[index], tokens[index])
            candidates["ending"][stopped[~_accepted(texts[stopped], chain.constraints)]] = GOES_ON

    def _bytes_of_lead(self, tokens: Ints) -> Ints | int:
        """Returns how many bytes of each candidate's token still belong to the lead."""
        chain, lead = self._chain, self.lead
        if not 0 <= (step := chain.length - (chain.bounds.forced_first is not None)) < len(lead):
            return 0
        pieces = self.pieces.array[tokens]
        pairs = zip(pieces, self._texts if step else pieces, strict=True)
        left = [
            len(lead) - len(text.removesuffix(piece)) if lead.startswith(text[: len(lead)]) else 0
            for piece, text in pairs
        ]
        return np.maximum(left, 0)

    def _cut(self, text: bytes, last_token: int) -> bytes:
        """Cuts the text before the first stop string that ends within the last token."""
        lead = len(self.lead) * text.startswith(self.lead)
        old = len(text) - len(self.pieces[last_token])
        found = (text.find(stop, max(lead, old - len(stop) + 1)) for stop in self._stops)
        return text[: min((at for at in found if at >= 0), default=len(text))]


def hashes(texts: Array) -> Ints:
    """Hashes texts, so that compiled code can tell which are equal."""
    return np.fromiter(map(hash, texts), np.int64, len(texts))


def first_of_each(keys: Sequence[Any]) -> Ints:
    """Returns the index at which each distinct key first stands, in order."""
    places = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
    return np.sort(np.fromiter(places.values(), np.int64))


def _accepted(texts: Array, constraints: Sequence[Constraint]) -> Bools:
    return np.array([all(c.accepts(text) for c in constraints) for text in texts], np.bool_)

"""The marker of `constrain_after`, and the free text that leads up to it."""

import numpy as np

from ..arrays import Array, Bools, Ints
from ..errors import InvalidRequest, quote
from ..tokenizer.vocabulary import Vocabulary
from .automaton import Automaton
from .base import Constraint, Plan
from .mask import Mask

PASSED = -1  # replaces the count of matched bytes once the whole marker has been written
_MATCHED, _WRITTEN = range(2)  # the columns of a state of `FreeText`


class Marker:
    """Matches the marker in any tokenization.

    It must end where a token does, since the constraints begin there.
    """

    def __init__(self, text: str, vocabulary: Vocabulary, end_tokens: Ints) -> None:
        vocabulary.require_tokenizer("constrain_after")
        self.text, self._pieces = text.encode(), vocabulary.marked_pieces
        self.shows = vocabulary.special_markers
        usual = vocabulary.spell_exactly(text)
        if not usual:
            message = f"constrain_after {quote(text)} {vocabulary.speller.why_not(text)}."
            raise InvalidRequest(message, "constrain_after")
        if vocabulary.special_within([text]) - self.shows or np.isin(usual, end_tokens).any():
            message = "constrain_after cannot hold a token that starts, pads or ends an output."
            raise InvalidRequest(message, "constrain_after")
        self._automaton = Automaton([[self.text]], self._pieces)
        self._holding = self._tokens_holding_it()
        self._finishing = list(map(self._tokens_finishing_it, range(len(self.text))))
        self.next_tokens, self.most_tokens = self._plan(usual)

    def advance(self, matched: Ints, tokens: Ints) -> Ints:
        after, hits = self._automaton.walk(np.maximum(matched, 0), tokens)
        return np.where((matched == PASSED) | (hits > 0), PASSED, after)

    def overshooting(self, matched: int) -> Ints:
        """Returns the tokens that would complete the marker and go on past its end."""
        so_far = self.text[:matched]
        starts = (n for n in range(1, matched + 1) if so_far.endswith(self.text[:n]))
        return np.concatenate([self._holding, *(self._finishing[n] for n in starts)])

    def rest(self, tokens: list[int]) -> list[int]:
        """Returns the tokens of an output that follow the marker."""
        if (start := self._pieces.join(tokens).find(self.text)) < 0:
            return []
        ends = np.cumsum([len(self._pieces[token]) for token in tokens])
        return tokens[int(ends.searchsorted(start + len(self.text))) + 1 :]

    def _tokens_holding_it(self) -> Ints:
        """Returns the tokens that hold the whole marker and more bytes after it."""
        data, bounds = self._pieces.flat
        starts = np.flatnonzero(data[: -len(self.text)] == self.text[0])
        for offset, byte in enumerate(self.text):
            starts = starts[data[starts + offset] == byte]
        owners = bounds.searchsorted(starts, "right") - 1
        return owners[starts + len(self.text) < bounds[owners + 1]]

    def _tokens_finishing_it(self, start: int) -> Ints:
        """Returns the tokens that begin with the marker's bytes from `start` on, and have more."""
        rest, pieces = self.text[start:], self._pieces
        tokens = pieces.continuations(rest) if start else []
        return np.array([token for token in tokens if len(pieces[token]) > len(rest)], np.int64)

    def _plan(self, usual: list[int]) -> tuple[list[list[int]], int]:
        """Returns the token to force (if any) by matched bytes, and the most tokens forced.

        A text that only happens to end as the marker begins gets all of the marker's usual tokens,
        which are what the model knows. Where those would overlap with the text, the rest is spelled
        out.
        """
        lengths = [len(self._pieces[token]) for token in usual]
        usual_at = dict(zip(np.cumsum([0, *lengths]).tolist(), usual, strict=False))
        next_tokens: list[list[int]] = [[] for _ in self.text]
        costs = [0] * (len(self.text) + 1)
        for matched in reversed(range(len(self.text))):
            if matched in usual_at:
                tokens = [usual_at[matched]]
            elif self._can_restart(matched, usual[0]):
                next_tokens[matched], costs[matched] = usual[:1], len(usual)
                continue
            else:
                tokens = (self._pieces.longest_match(self.text[matched:]) or [])[:1]
            next_tokens[matched] = tokens
            costs[matched] = sum(1 + costs[matched + len(self._pieces[t])] for t in tokens)
        return next_tokens, max(costs)

    def _can_restart(self, matched: int, first: int) -> bool:
        """Whether writing the marker's first token now gives the same state as from no match."""
        piece = self._pieces[first]
        text = self.text[:matched] + piece
        longer = (self.text[:n] for n in range(len(piece) + 1, len(self.text) + 1))
        return self.text not in text[:-1] and not any(map(text.endswith, longer))


class FreeText(Constraint):
    """Every output reaches the marker. After `most_tokens`, if there is a limit, it is forced."""

    name = "constrain_after"

    def __init__(self, marker: Marker, most_tokens: int | None, end_tokens: Ints) -> None:
        self._marker, self._most_tokens, self._end_tokens = marker, most_tokens, end_tokens
        self.shows = marker.shows

    def initial(self, plan: Plan) -> Array:
        return np.zeros((1, 2), np.int64)

    def advance(self, states: Array, tokens: Ints) -> Array:
        matched = self._marker.advance(states[:, _MATCHED], tokens)
        return np.stack([matched, states[:, _WRITTEN] + 1], axis=1)

    def restrict(self, states: Array, mask: Mask) -> None:
        is_forced = self._most_tokens is not None and states[0, _WRITTEN] >= self._most_tokens
        for matched in set(states[:, _MATCHED].tolist()) - {PASSED}:
            if is_forced:
                legal = Mask.of(np.array(self._marker.next_tokens[matched], np.int64), mask.vocab)
            else:
                illegal = np.concatenate([self._end_tokens, self._marker.overshooting(matched)])
                legal = Mask(1, mask.vocab)
                legal.remove(Mask.of(illegal, mask.vocab))
            mask.words[states[:, _MATCHED] == matched] &= legal.words

    def is_free(self, states: Array) -> Bools:
        return states[:, _MATCHED] != PASSED  # type: ignore[no-any-return]

    def accepts(self, text: bytes) -> bool:
        return self._marker.text in text

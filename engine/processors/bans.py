"""Restrictions that rule out tokens, or tokens after certain others."""

from collections import defaultdict

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import limits
from ..arrays import Array, Ints, expand
from ..errors import InvalidRequest
from .base import Remembering, Restriction, Setting
from .mask import Mask


class BanTokens(Restriction):
    """Never generate these token ids."""

    def __init__(self, setting: Setting, ids: list[int]) -> None:
        setting.vocabulary.check_ids(ids, "ids")
        self._banned = Mask.of(np.array(ids, np.int64), setting.vocabulary.size)

    def restrict(self, states: Array, mask: Mask) -> None:
        mask.remove(self._banned)


class AllowedTokens(Restriction):
    name = "allowed_token_ids"

    def __init__(self, setting: Setting, ids: list[int]) -> None:
        if not ids:
            raise InvalidRequest("allowed_token_ids must not be empty.", self.name)
        setting.vocabulary.check_ids(ids, self.name)
        self._allowed = Mask.of(np.array(ids), setting.vocabulary.size)

    def restrict(self, states: Array, mask: Mask) -> None:
        mask.keep(self._allowed)


class _Followers:
    """Token sequences of one length, sorted so that all but the last token can be looked up."""

    def __init__(self, sequences: Ints) -> None:
        self._width = sequences.shape[1] - 1
        keys = self._keys(sequences[:, :-1])
        order = keys.argsort()
        self._contexts, self._last = keys[order], sequences[order, -1]

    def ban(self, recent: Ints, mask: Mask) -> None:
        if recent.shape[1] >= self._width:
            keys = self._keys(recent[:, recent.shape[1] - self._width :])
            starts, stops = (self._contexts.searchsorted(keys, side) for side in ("left", "right"))
            rows, found = expand(starts, stops)
            mask.ban(rows, self._last[found])

    def _keys(self, contexts: Ints) -> Array:
        """Each row as one opaque value; the padding gives an empty context a size."""
        padded = np.zeros((len(contexts), self._width + 1), np.int32)
        padded[:, 1:] = contexts
        return padded.view(f"V{4 * (self._width + 1)}")[:, 0]


class NoRepeatNgram(Remembering, Restriction):
    """Never repeat a run of `size` tokens, the prompt's included."""

    def __init__(self, setting: Setting, size: int) -> None:
        if not 1 <= size <= limits.NGRAM:
            raise InvalidRequest(f"size must be between 1 and {limits.NGRAM}.")
        history, self._size = setting.history, size
        self._tail = history[max(0, len(history) - size + 1) :]
        self._prompt = _Followers(_ngrams(history, size))

    def restrict(self, states: Array, mask: Mask) -> None:
        states = _after(self._tail, states)
        self._prompt.ban(states, mask)
        if states.shape[1] >= self._size:
            ngrams = _ngrams(states, self._size)  # [rows, ngrams, size]
            rows, found = np.nonzero((ngrams[:, :, :-1] == ngrams[:, -1:, 1:]).all(axis=2))
            mask.ban(rows, ngrams[rows, found, -1])


class BadWords(Remembering, Restriction):
    """Never generate these words' usual tokens, with or without a space before them."""

    def __init__(self, setting: Setting, words: list[str]) -> None:
        if len(words) > limits.BAD_WORDS or not all(w.strip() and len(w) <= 256 for w in words):
            most = limits.BAD_WORDS
            raise InvalidRequest(f"words takes up to {most} words of 1 to 256 characters.")
        setting.vocabulary.require_tokenizer("words")
        by_length = defaultdict(set)
        words = [word.lstrip(" ") for word in words]
        # A space before a marker would only repeat the marker's ban.
        variants = [*words, *(" " + w for w in words if not setting.vocabulary.markers.begins(w))]
        # What the vocabulary cannot spell needs no ban.
        for tokens in filter(None, setting.vocabulary.spell_all(variants)):
            by_length[len(tokens)].add(tuple(tokens))
        self._tables = [_Followers(np.array(list(group))) for group in by_length.values()]
        self._tail = setting.history[-max(by_length, default=1) :]

    def restrict(self, states: Array, mask: Mask) -> None:
        recent = _after(self._tail, states)
        for table in self._tables:
            table.ban(recent, mask)


def _after(tail: Ints, generated: Ints) -> Ints:
    """Each beam's tokens, with the end of the prompt before them."""
    return np.concatenate([np.tile(tail, (len(generated), 1)), generated], axis=1)


def _ngrams(tokens: Ints, size: int) -> Ints:
    if tokens.shape[-1] < size:
        return np.empty((0, size), np.int64)
    return sliding_window_view(tokens, size, axis=-1)

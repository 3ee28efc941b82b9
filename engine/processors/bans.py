"""Restrictions that rule out tokens, or tokens after certain others."""

from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import copy
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import limits
from ..arrays import Array, Ints, expand
from ..errors import InvalidRequest
from ..model.generation_config import SearchDefaults
from .base import Processor, Remembering, Restriction, Setting
from .mask import Mask
from .specs import Arguments

_FEW_FOLLOWERS = 64
_SPELLED_AT_ONCE = 256  # words: a tokenizer takes about 150 bytes for each character
# One for each token of the longest context. A normalizer may write a character as dozens of bytes.
_FACTORS = np.random.default_rng().integers(-(2**63), 2**63, 64 * limits.BAD_WORD_CHARACTERS)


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
    """Token sequences of one length, in which the last token can be looked up by the others."""

    def __init__(self, sequences: Ints) -> None:
        self._width = sequences.shape[1] - 1
        contexts, last = _keys(sequences[:, :-1]), sequences[:, -1]
        order = np.lexsort((last, contexts))
        self._contexts, self._last = contexts[order], last[order]

    def ban(self, recent: Ints, mask: Mask) -> None:
        if recent.shape[1] < self._width:
            return
        keys = _keys(recent[:, recent.shape[1] - self._width :])
        starts, stops = (self._contexts.searchsorted(keys, side) for side in ("left", "right"))
        # Many followers make one mask, for all the rows that end in their context.
        for start in set(starts[stops - starts > _FEW_FOLLOWERS].tolist()):
            alike = np.flatnonzero(keys == self._contexts[start])
            mask.words[alike] &= ~Mask.of(self._last[start : stops[alike[0]]], mask.vocab).words
            stops[alike] = start
        rows, found = expand(starts, stops)
        mask.ban(rows, self._last[found])


class NoRepeatNgram(Remembering, Restriction):
    """Never repeat a run of `size` tokens, the prompt's included."""

    @classmethod
    def need_no_prompt(cls, each: Sequence[Arguments]) -> Sequence[int]:
        """The shortest bans all that the longer ones do."""
        return sorted(range(len(each)), key=lambda at: each[at]["size"])[1:]

    def __init__(self, setting: Setting, size: int) -> None:
        if not 1 <= size <= limits.NGRAM:
            raise InvalidRequest(f"size must be between 1 and {limits.NGRAM}.")
        self._size = size
        self._read(setting.history)

    def after(self, history: Ints) -> Self:
        other = copy(self)
        other._read(history)
        return other

    def restrict(self, states: Array, mask: Mask) -> None:
        states = _after(self._tail, states)
        self._prompt.ban(states, mask)
        if states.shape[1] >= self._size:
            ngrams = _ngrams(states, self._size)  # [rows, ngrams, size]
            rows, found = np.nonzero(_keys(ngrams[:, :, :-1]) == _keys(ngrams[:, -1:, 1:]))
            mask.ban(rows, ngrams[rows, found, -1])

    def _read(self, history: Ints) -> None:
        self._tail = history[max(0, len(history) - self._size + 1) :]
        self._prompt = _Followers(_ngrams(history, self._size))


class BanAtStep(Restriction):
    """Its state counts the tokens generated."""

    def __init__(self, setting: Setting, ids: Sequence[int], step: int) -> None:
        self._banned, self._step = Mask.of(np.array(ids, np.int64), setting.vocabulary.size), step

    def advance(self, states: Array, tokens: Ints) -> Array:
        return states + 1

    def restrict(self, states: Array, mask: Mask) -> None:
        if states[0] == self._step:
            mask.remove(self._banned)


class BanSequences(Remembering, Restriction):
    """Rules out the last token of each sequence, wherever its others have just come."""

    def __init__(self, setting: Setting, sequences: Iterable[Sequence[int]]) -> None:
        by_length: dict[int, array[int]] = defaultdict(lambda: array("i"))
        for tokens in filter(None, sequences):
            by_length[len(tokens)].extend(tokens)
        self._tables = [_Followers(np.reshape(flat, (-1, n))) for n, flat in by_length.items()]
        self._longest = max(by_length, default=1)
        self._tail = setting.history[-self._longest :]

    def after(self, history: Ints) -> Self:
        other = copy(self)
        other._tail = history[-self._longest :]
        return other

    def restrict(self, states: Array, mask: Mask) -> None:
        recent = _after(self._tail, states[:, -self._longest :])
        for table in self._tables:
            table.ban(recent, mask)


class BadWords(BanSequences):
    """Never generate these words' usual tokens, with or without a space before them."""

    def __init__(self, setting: Setting, words: list[str]) -> None:
        most, longest = limits.BAD_WORDS, limits.BAD_WORD_CHARACTERS
        if len(words) > most or not all(w.strip() and len(w) <= longest for w in words):
            raise InvalidRequest(f"words takes up to {most} words of 1 to {longest} characters.")
        setting.vocabulary.require_tokenizer("words")
        words = list(dict.fromkeys(word.lstrip(" ") for word in words))
        # A space before a marker would only repeat the marker's ban.
        variants = [*words, *(" " + w for w in words if not setting.vocabulary.markers.begins(w))]
        spelled = (
            tokens or ()  # What the vocabulary cannot spell needs no ban.
            for start in range(0, len(variants), _SPELLED_AT_ONCE)
            for tokens in setting.vocabulary.spell_all(variants[start : start + _SPELLED_AT_ONCE])
        )
        super().__init__(setting, spelled)


def checkpoint_bans(
    defaults: SearchDefaults,
    setting: Setting,
    kinds: Collection[type[Processor]],
    has_forced_first: bool,
) -> Iterator[Restriction]:
    """Yields a generation config's bans, as transformers applies them. `kinds` are those of the
    request's own processors.
    """

    def known(tokens: Sequence[int]) -> list[int]:
        return [token for token in tokens if 0 <= token < setting.vocabulary.size]

    def named(name: str, ban: Restriction) -> Restriction:
        ban.name = f"the checkpoint's {name}"
        return ban

    if (size := defaults.no_repeat_ngram_size) and NoRepeatNgram not in kinds:
        yield named("no_repeat_ngram_size", NoRepeatNgram(setting, size))
    if words := defaults.bad_words_ids:
        ends = [[token] for token in setting.end_tokens.tolist()]
        yield named("bad_words_ids", BanSequences(setting, (w for w in words if w not in ends)))
    if tokens := known(defaults.suppress_tokens):
        yield named("suppress_tokens", BanTokens(setting, tokens))
    if tokens := known(defaults.begin_suppress_tokens):
        yield named("begin_suppress_tokens", BanAtStep(setting, tokens, step=has_forced_first))


def _keys(contexts: Ints) -> Ints:
    """Hashes along the last axis to 64 bits, so that a table does not grow with its contexts.

    The factors are random, and two different contexts agree less than once in 10**13.
    """
    keys: Ints = contexts @ _FACTORS[: contexts.shape[-1]]
    return keys


def _after(tail: Ints, generated: Ints) -> Ints:
    """Returns each beam's tokens, with the end of the prompt before them."""
    return np.concatenate([np.tile(tail, (len(generated), 1)), generated], axis=1)


def _ngrams(tokens: Ints, size: int) -> Ints:
    if tokens.shape[-1] < size:
        return np.empty((0, size), np.int64)
    # Tokens get the factors' type, or `_keys` would copy every window.
    return sliding_window_view(tokens.astype(np.int64, copy=False), size, axis=-1)

"""Entries as tokens, under each prefix that requests may ask for."""

from collections.abc import Sequence
from itertools import chain, compress
from numbers import Integral
from typing import NamedTuple

import numpy as np

from ... import limits
from ...arrays import offsets
from ...errors import InvalidEntry, quote
from ...tokenizer.spelling import Spelled
from ...tokenizer.vocabulary import Prefix, Vocabulary
from .forms import Chunk, Content, Flat
from .ragged import Ragged

_SHOWN = 5  # how many unspellable entries are quoted as examples


class Skipped(NamedTuple):
    """The entries that were left out, as unspellable or for an unknown id."""

    entries: int
    sample: list[str]  # the first few

    def plus(self, more: Sequence[str]) -> "Skipped":
        return Skipped(self.entries + len(more), [*self.sample, *more[:_SHOWN]][:_SHOWN])


class Spelling:
    """Spells a catalog chunk by chunk, leaving out and counting the entries that it cannot."""

    def __init__(self, prefixes: Sequence[Prefix], vocabulary: Vocabulary) -> None:
        self._prefixes, self._vocabulary = prefixes, vocabulary
        self.left_out: list[int] = []  # the entries' indices
        self._sample: list[str] = []

    @property
    def skipped(self) -> Skipped:
        return Skipped(len(self.left_out), self._sample.copy())

    def spell(self, chunk: Chunk) -> tuple[dict[Prefix, Ragged], list[bool] | None]:
        """Returns the kept entries' tokens by prefix, and a mask of those kept (None if all are).

        Prefixes that spell the chunk alike share one object.
        """
        numbers: Sequence[int] = range(chunk.first, chunk.first + len(chunk.ids))
        contents = chunk.contents
        if isinstance(contents, Flat):
            tokens = self._pack(contents.tokens, contents.lengths, numbers)
            return dict.fromkeys(self._prefixes, tokens), None

        texts = [content for content in contents if isinstance(content, str)]
        apart = sum(map(self._vocabulary.stands_apart, texts))
        effects = {prefix: _effect(prefix, len(texts), apart) for prefix in self._prefixes}
        spelled = {
            effect: spell_contents(contents, effect, self._vocabulary)
            for effect in dict.fromkeys(effects.values())
        }
        kept = list(map(all, zip(*spelled.values(), strict=True)))
        if not all(kept):
            self._skip(chunk.first, contents, kept)
            numbers = list(compress(numbers, kept))
            spelled = {effect: list(compress(rows, kept)) for effect, rows in spelled.items()}
        packed = {effect: self._pack_rows(rows, numbers) for effect, rows in spelled.items()}
        by_prefix = {prefix: packed[effect] for prefix, effect in effects.items()}
        return by_prefix, None if all(kept) else kept

    def refusal(self, offer_to_skip: bool) -> InvalidEntry:
        """The error for the entries that were left out."""
        number, (text, *others) = self.left_out[0], self._sample
        reason = f"{self._vocabulary.speller.why_not(text)}: {quote(text)}"
        if others:
            shown = ", ".join(quote(text, 40) for text in others)
            reason += f". In all, {len(self.left_out)} entries cannot be spelled, such as {shown}"
        return InvalidEntry(number, reason + ". skip_unspellable loads the rest" * offer_to_skip)

    def _skip(self, first: int, contents: list[Content], kept: list[bool]) -> None:
        for at in (at for at, is_kept in enumerate(kept) if not is_kept):
            self.left_out.append(first + at)
            if len(self._sample) < _SHOWN:
                self._sample.append(str(contents[at]))

    def _pack_rows(self, rows: Sequence[Spelled], numbers: Sequence[int]) -> Ragged:
        sequences = list(filter(None, rows))
        tokens = list(chain.from_iterable(sequences))
        if set(map(type, tokens)) - {int}:
            for number, sequence in zip(numbers, sequences, strict=True):
                if bad := [t for t in sequence if type(t) is bool or not isinstance(t, Integral)]:
                    raise self._no_token_id(number, bad[0])
        return self._pack(tokens, list(map(len, sequences)), numbers)

    def _pack(self, tokens: list[int], lengths: list[int], numbers: Sequence[int]) -> Ragged:
        """Validates the tokens and packs them. `numbers` are the entries' indices, for errors."""
        size, counts = self._vocabulary.size, np.array(lengths, np.int32)
        if len(long := np.flatnonzero(counts > limits.ENTRY_TOKENS)):
            raise InvalidEntry(numbers[long[0]], f"is longer than {limits.ENTRY_TOKENS} tokens")
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            at = next(at for at, token in enumerate(tokens) if not 0 <= token < size)
            owner = int(counts.cumsum().searchsorted(at, "right"))
            raise self._no_token_id(numbers[owner], tokens[at])
        return Ragged(offsets(counts), np.array(tokens, np.int32))

    def _no_token_id(self, number: int, value: object) -> InvalidEntry:
        last = self._vocabulary.size - 1
        return InvalidEntry(number, f"holds {quote(value)}; token ids run from 0 to {last}")


def spell_contents(
    contents: Sequence[Content], prefix: Prefix, vocabulary: Vocabulary
) -> list[Spelled]:
    """Tokenizes each text under `prefix`. Token ids stay as they are."""
    texts = [content for content in contents if isinstance(content, str)]
    spelled = iter(vocabulary.spell_openings(texts, prefix) if texts else ())
    return [next(spelled) if isinstance(content, str) else content for content in contents]


def _effect(prefix: Prefix, texts: int, apart: int) -> Prefix:
    """Returns the simplest prefix that spells a chunk the same way as `prefix`.

    The chunk has `texts` texts, and `Vocabulary.stands_apart` is true for `apart` of them.
    """
    if not texts or not (apart or prefix.before_all):
        return Prefix("")
    return prefix if apart < texts else Prefix(prefix.text)

"""Entries as tokens, under each prefix that requests may ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, compress
from numbers import Integral

import numpy as np

from .. import limits
from ..arrays import Ints
from ..errors import InvalidEntry, quote
from ..model.spelling import Spelled
from ..model.vocabulary import Prefix, Vocabulary
from .entries import Chunk, Content, TokenChunk

_SHOWN = 5  # of the entries that cannot be spelled


@dataclass(frozen=True, eq=False)
class Sequences:
    tokens: Ints  # of all the entries, end to end
    lengths: Ints


class Spelling:
    """Spells a catalog chunk by chunk, leaving out and counting the entries that it cannot."""

    def __init__(self, prefixes: Sequence[Prefix], vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        # Prefixes that spell a chunk alike share one object for it.
        self.chunks: dict[Prefix, list[Sequences]] = {prefix: [] for prefix in prefixes}
        self.token_count = 0  # over the distinct spellings
        self.texts = self.marked_texts = 0  # text entries, and those that begin with a marker
        self.skipped = 0
        self._first_skipped: list[tuple[int, str]] = []

    @property
    def skipped_sample(self) -> list[str]:
        return [text for _, text in self._first_skipped]

    def add(self, chunk: Chunk | TokenChunk) -> list[str]:
        """The keys of the entries that were kept."""
        numbers: Sequence[int] = range(chunk.first, chunk.first + len(chunk.keys))
        if isinstance(chunk, TokenChunk):
            sequences = self._pack(chunk.tokens, chunk.lengths, numbers)
            self.token_count += len(chunk.tokens)
            for chunks in self.chunks.values():
                chunks.append(sequences)
            return chunk.keys

        texts = [content for content in chunk.contents if type(content) is str]
        marked = sum(map(self._vocabulary.markers.begins, texts))
        self.texts, self.marked_texts = self.texts + len(texts), self.marked_texts + marked
        effects = {prefix: _effect(prefix, len(texts), marked) for prefix in self.chunks}
        spelled = {
            effect: spell_contents(chunk.contents, effect, self._vocabulary)
            for effect in dict.fromkeys(effects.values())
        }
        kept = list(map(all, zip(*spelled.values(), strict=True))) if texts else None
        keys = chunk.keys
        if kept and not all(kept):
            self._skip(chunk, kept)
            numbers, keys = list(compress(numbers, kept)), list(compress(keys, kept))
            spelled = {effect: list(compress(rows, kept)) for effect, rows in spelled.items()}
        packed = {effect: self._pack_rows(rows, numbers) for effect, rows in spelled.items()}
        self.token_count += sum(len(sequences.tokens) for sequences in packed.values())
        for prefix, effect in effects.items():
            self.chunks[prefix].append(packed[effect])
        return keys

    def refusal(self, offer_to_skip: bool) -> InvalidEntry:
        """The error for the entries that were left out."""
        (number, text), *others = self._first_skipped
        reason = f"{self._vocabulary.speller.why_not(text)}: {quote(text)}"
        if others:
            shown = ", ".join(quote(text, 40) for _, text in others)
            reason += f". In all, {self.skipped} entries cannot be spelled, such as {shown}"
        return InvalidEntry(number, reason + ". skip_unspellable loads the rest" * offer_to_skip)

    def _skip(self, chunk: Chunk, kept: list[bool]) -> None:
        for at in (at for at, is_kept in enumerate(kept) if not is_kept):
            self.skipped += 1
            if len(self._first_skipped) < _SHOWN:
                self._first_skipped.append((chunk.first + at, str(chunk.contents[at])))

    def _pack_rows(self, rows: Sequence[Spelled], numbers: Sequence[int]) -> Sequences:
        sequences = list(filter(None, rows))
        tokens = list(chain.from_iterable(sequences))
        if set(map(type, tokens)) - {int}:
            for number, sequence in zip(numbers, sequences, strict=True):
                if bad := [t for t in sequence if type(t) is bool or not isinstance(t, Integral)]:
                    raise self._no_token_id(number, bad[0])
        return self._pack(tokens, list(map(len, sequences)), numbers)

    def _pack(self, tokens: list[int], lengths: list[int], numbers: Sequence[int]) -> Sequences:
        """`numbers` are the entries' indices, for errors."""
        size, counts = self._vocabulary.size, np.array(lengths, np.int32)
        if len(long := np.flatnonzero(counts > limits.ENTRY_TOKENS)):
            raise InvalidEntry(numbers[long[0]], f"is longer than {limits.ENTRY_TOKENS} tokens")
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            at = next(at for at, token in enumerate(tokens) if not 0 <= token < size)
            owner = int(counts.cumsum().searchsorted(at, "right"))
            raise self._no_token_id(numbers[owner], tokens[at])
        return Sequences(np.array(tokens, np.int32), counts)

    def _no_token_id(self, number: int, value: object) -> InvalidEntry:
        last = self._vocabulary.size - 1
        return InvalidEntry(number, f"holds {quote(value)}; token ids run from 0 to {last}")


def spell_contents(
    contents: Sequence[Content], prefix: Prefix, vocabulary: Vocabulary
) -> list[Spelled]:
    """Token ids stay as they are."""
    texts = [content for content in contents if isinstance(content, str)]
    spelled = iter(vocabulary.spell_openings(texts, prefix) if texts else ())
    return [next(spelled) if isinstance(content, str) else content for content in contents]


def _effect(prefix: Prefix, texts: int, marked: int) -> Prefix:
    """The simplest prefix that spells these texts as `prefix` does."""
    if not texts or (marked == texts and not prefix.before_markers):
        return Prefix("")
    return prefix if marked else Prefix(prefix.text)

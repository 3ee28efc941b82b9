"""A catalog: what its entries are called, and their trie for each prefix."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import islice, repeat
from typing import Any

import numpy as np

from .. import limits
from ..arrays import Array, Ints, expand
from ..errors import InvalidEntry, InvalidRequest, quote
from ..model.vocabulary import Prefix, Vocabulary
from ..results import Entry
from .aliases import Aliases, find_aliases
from .entries import (
    INTEGER,
    STRING,
    TOKEN_IDS,
    TOKEN_NAMES,
    Entries,
    key_of_id,
    name_of,
    read_entries,
    read_entry,
)
from .spelling import Sequences, Spelling, spell_contents
from .trie import Trie

_BYTES_PER_TOKEN = 20  # a node of its own, at worst


class Catalog:
    """Immutable, so a running request can keep one that has been replaced."""

    def __init__(
        self,
        entries: Entries,
        prefixes: Sequence[Prefix],
        vocabulary: Vocabulary,
        room: int,
        skip_unspellable: bool = False,
    ) -> None:
        if max(len(prefix.text) for prefix in prefixes) > (
            most := limits.CATALOG_PREFIX_CHARACTERS
        ):
            raise InvalidRequest(f"A prefix takes at most {most} characters.", "prefixes")
        self._vocabulary = vocabulary
        self._aliases: dict[Trie, Aliases] = {}
        self.prefixes = list(dict.fromkeys(prefix.text for prefix in prefixes))
        spelling = Spelling(prefixes, vocabulary)
        try:
            self._read(entries, spelling, room, skip_unspellable)
        except InvalidEntry as error:
            if not isinstance(entries, Mapping):
                raise
            name = next(islice(entries, error.index, None))
            raise InvalidEntry(error.index, error.reason, quote(name)) from None
        self.skipped, self.skipped_sample = spelling.skipped, spelling.skipped_sample
        self.has_text = spelling.texts > spelling.skipped
        self.has_tokens = spelling.texts < self.size + spelling.skipped  # given as ids or names
        self.has_words = spelling.marked_texts < spelling.texts  # a text that no marker begins

        tries = {
            chunks: _build(chunks, vocabulary)
            for chunks in set(map(tuple, spelling.chunks.values()))
        }
        self._tries = {prefix: tries[tuple(chunks)] for prefix, chunks in spelling.chunks.items()}
        self.sample = {
            prefix.text: [vocabulary.name(token) for token in _first_entry(chunks)]
            for prefix, chunks in spelling.chunks.items()
            if prefix.before_markers
        }
        self.longest = max(trie.longest for trie in tries.values())
        lengths = np.strings.str_len(self._names)
        arrays: list[Array | Trie] = [self._names, self._hashes, self._by_hash, *tries.values()]
        # Names of more than 15 bytes are stored outside the array.
        self.nbytes = sum(part.nbytes for part in arrays) + int(lengths[lengths > 15].sum())

    @cached_property
    def holds_only_ids(self) -> bool:
        """Whether every entry is token ids, token names or added tokens, and so none is prose."""
        if not self.has_text or (self.has_tokens and not self.has_words):
            return True
        vocabulary, trie = self._vocabulary, next(iter(self._tries.values()))
        used = set(np.flatnonzero(np.bincount(trie.nodes["token"][1:-1])).tolist())
        return all(vocabulary.pieces[token].isspace() for token in used - vocabulary.added)

    @property
    def is_ready_to_rank(self) -> bool:
        """Whether `aliases` has nothing left to work out."""
        return self._aliases.keys() == set(self._tries.values())

    def aliases(self, trie: Trie) -> Aliases:
        """Worked out when first asked for: a catalog that is never ranked has no use for them."""
        if trie not in self._aliases:
            names = self._names[self._by_hash]
            numbers = np.empty(self.size, np.int64)
            numbers[self._by_hash] = np.append(0, names[1:] != names[:-1]).cumsum()
            numbers[(self._names == TOKEN_IDS) | (self._names == TOKEN_NAMES)] = -1
            self._aliases = {each: find_aliases(each, numbers) for each in {*self._tries.values()}}
        return self._aliases[trie]

    def serves(self, prefix: Prefix) -> bool:
        return self._find_trie(prefix) is not None

    def trie(self, prefix: Prefix) -> Trie:
        if (trie := self._find_trie(prefix)) is None:
            raise InvalidRequest(
                f"this catalog was tokenized for the prefixes {self.prefixes}, not for "
                f"{quote(prefix.text)}: pass one of those as prefix, or upload it with this one."
            )
        return trie

    def names(self, entries: Ints, sequences: Sequence[list[int]]) -> list[Entry]:
        """What outputs with these tokens call these entries."""
        return list(
            map(name_of, self._names[entries].tolist(), sequences, repeat(self._vocabulary))
        )

    def look_up(self, items: Sequence[Any], prefix: Prefix) -> tuple[Ints, Ints]:
        """The entries that `items` stand for, after the index of the item.

        An item is an id; failing that, an entry's text or tokens. 7 and "7" are the same id,
        since a CSV file cannot tell them apart.
        """
        parsed = [self._read_item(item, number) for number, item in enumerate(items)]
        keys = [
            kind + key[1:] if key.startswith((INTEGER, STRING)) else "-"
            for key, _ in parsed
            for kind in (INTEGER, STRING)
        ]
        wanted = np.fromiter(map(hash, keys), np.int64, len(keys))
        owners, places = expand(
            self._hashes.searchsorted(wanted, "left"), self._hashes.searchsorted(wanted, "right")
        )
        entries = self._by_hash[places]
        same = self._names[entries] == np.array(keys, self._names.dtype)[owners]
        owners, entries = owners[same] // 2, entries[same]

        unnamed = np.flatnonzero(np.bincount(owners, minlength=len(items)) == 0)
        if not len(unnamed):
            return owners, entries
        # Tokens are in the trie as they were given, with no prefix.
        spelt_as = prefix if self.has_text else Prefix("")
        spelled = spell_contents([parsed[n][1] for n in unnamed], spelt_as, self._vocabulary)
        size, trie = self._vocabulary.size, self.trie(prefix)
        known = [t if t and 0 <= min(t) <= max(t) < size else [] for t in spelled]
        more_owners, more = trie.entries(trie.find(known))
        return np.concatenate([owners, unnamed[more_owners]]), np.concatenate([entries, more])

    def _read(self, entries: Entries, spelling: Spelling, room: int, may_skip: bool) -> None:
        names: list[Array] = []
        hashes: list[Ints] = []
        for chunk in read_entries(entries, self._vocabulary):
            keys = spelling.add(chunk)
            room -= sum(map(len, keys))
            if spelling.token_count * _BYTES_PER_TOKEN > room:
                message = "The catalogs would outgrow --max-catalog-bytes: delete one, or raise it."
                raise InvalidRequest(message, "entries")
            names.append(np.array(keys, np.dtypes.StringDType()))
            hashes.append(np.fromiter(map(hash, keys), np.int64, len(keys)))
        self.size = sum(map(len, names))
        if spelling.skipped and not (may_skip and self.size):
            raise spelling.refusal(offer_to_skip=self.size > 0)
        if not self.size:
            raise InvalidRequest("A catalog needs at least one entry.", "entries")
        self._names, unsorted = np.concatenate(names), np.concatenate(hashes)
        self._by_hash = unsorted.argsort().astype(np.int32)
        self._hashes = unsorted[self._by_hash]

    def _read_item(self, item: Any, number: int) -> tuple[str, str | list[int]]:
        if type(item) is int or (type(item) is str and item and self._vocabulary.tokenizer is None):
            return key_of_id(item, number), []
        key, content = read_entry(item, number, self._vocabulary)
        if type(content) is list and (bad := [t for t in content if type(t) is not int]):
            raise InvalidEntry(number, f"holds {quote(bad[0])}, which is no token id")
        return key, content

    def _find_trie(self, prefix: Prefix) -> Trie | None:
        if not self.has_text:
            return next(iter(self._tries.values()))
        if prefix not in self._tries and not (self.has_words or prefix.before_markers):
            prefix = Prefix("")
        return self._tries.get(prefix)


def _build(chunks: Sequence[Sequences], vocabulary: Vocabulary) -> Trie:
    tokens = np.concatenate([chunk.tokens for chunk in chunks])
    return Trie(tokens, np.concatenate([chunk.lengths for chunk in chunks]), vocabulary.size)


def _first_entry(chunks: Sequence[Sequences]) -> list[int]:
    first = next(chunk for chunk in chunks if len(chunk.lengths))
    return list(first.tokens[: first.lengths[0]].tolist())

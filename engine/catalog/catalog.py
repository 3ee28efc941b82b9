"""A catalog: what its entries are called, and their trie for each prefix."""

from collections.abc import Iterable, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np

from .. import limits
from ..arrays import Array, Ints, expand
from ..errors import InvalidEntry, InvalidRequest, quote
from ..model.vocabulary import Vocabulary
from ..results import Entry
from .trie import Trie

_CHUNK = 8192  # entries held as Python objects at once
_BYTES_PER_TOKEN = 20  # a node of its own, at worst

Content = str | list[int]


class Catalog:
    """Immutable, so a running request can keep one that has been replaced."""

    def __init__(
        self, entries: Iterable[Any], prefixes: Sequence[str], vocabulary: Vocabulary, room: int
    ) -> None:
        if max(map(len, prefixes)) > (most := limits.CATALOG_PREFIX_CHARACTERS):
            raise InvalidRequest(f"A prefix takes at most {most} characters.", "prefixes")
        self._vocabulary = vocabulary
        self.prefixes = list(dict.fromkeys(prefixes))
        spelled: list[list[tuple[Ints, Ints]]] = [[] for _ in self.prefixes]
        names: list[Array] = []
        hashes: list[Ints] = []
        self.size, self.has_text, remaining = 0, False, iter(entries)
        while chunk := list(islice(remaining, _CHUNK)):
            keys, contents = _parse_all(chunk, self.size)
            has_text = str in map(type, contents)
            self.has_text |= has_text
            for number, prefix in enumerate(self.prefixes):
                fresh = has_text or number == 0  # Token ids are the same under every prefix.
                spelled[number].append(self._spell(contents, prefix) if fresh else spelled[0][-1])
                room -= fresh * len(spelled[number][-1][0]) * _BYTES_PER_TOKEN
            if (room := room - sum(map(len, keys))) < 0:
                message = "The catalogs would outgrow --max-catalog-bytes: delete one, or raise it."
                raise InvalidRequest(message, "entries")
            names.append(np.array(keys, np.dtypes.StringDType()))
            hashes.append(np.fromiter(map(hash, keys), np.int64, len(keys)))
            self.size += len(chunk)
        if not self.size:
            raise InvalidRequest("A catalog needs at least one entry.", "entries")

        self._tries = [
            Trie(tokens, lengths, vocabulary.size)
            for chunks in spelled[: len(spelled) if self.has_text else 1]
            for tokens, lengths in [map(np.concatenate, zip(*chunks, strict=True))]
        ]
        self._names, unsorted = np.concatenate(names), np.concatenate(hashes)
        self._by_hash = unsorted.argsort().astype(np.int32)
        self._hashes = unsorted[self._by_hash]
        self.longest = max(trie.longest for trie in self._tries)
        lengths = np.strings.str_len(self._names)
        arrays: list[Array | Trie] = [self._names, self._hashes, self._by_hash, *self._tries]
        # Names of more than 15 bytes are stored outside the array.
        self.nbytes = sum(part.nbytes for part in arrays) + int(lengths[lengths > 15].sum())

    def trie(self, prefix: str) -> Trie:
        if not self.has_text:
            return self._tries[0]
        if prefix not in self.prefixes:
            raise InvalidRequest(
                f"this catalog was tokenized for the prefixes {self.prefixes}, not for "
                f"{quote(prefix)}: pass one of those as prefix, or upload it with this one."
            )
        return self._tries[self.prefixes.index(prefix)]

    def name(self, entry: int, tokens: list[int]) -> Entry:
        key = self._names[entry]
        return tokens if not key else int(key[1:]) if key[0] == "#" else str(key[1:])

    def look_up(self, items: Sequence[Any], prefix: str) -> tuple[Ints, Ints]:
        """The entries that `items` stand for, after the index of the item.

        An item is an id; failing that, an entry's text or tokens. 7 and "7" are the same id,
        since a CSV file cannot tell them apart.
        """
        parsed = [
            (_key(item), None) if type(item) is int else _parse(item, number)
            for number, item in enumerate(items)
        ]
        for number, (_, content) in enumerate(parsed):
            if type(content) is list and (bad := [t for t in content if type(t) is not int]):
                raise InvalidEntry(number, f"holds {quote(bad[0])}, which is no token id")
        keys = [kind + key[1:] if key else "-" for key, _ in parsed for kind in '#"']
        wanted = np.fromiter(map(hash, keys), np.int64, len(keys))
        owners, places = expand(
            self._hashes.searchsorted(wanted, "left"), self._hashes.searchsorted(wanted, "right")
        )
        entries = self._by_hash[places]
        same = self._names[entries] == np.array(keys, self._names.dtype)[owners]
        owners, entries = owners[same] // 2, entries[same]

        unnamed = np.setdiff1d(np.arange(len(items)), owners)
        spelled = self._tokenize([parsed[number][1] or [] for number in unnamed], prefix)
        size, trie = self._vocabulary.size, self.trie(prefix)
        known = [t if t and 0 <= min(t) <= max(t) < size else [] for t in spelled]
        more_owners, more = trie.entries(trie.find(known))
        return np.concatenate([owners, unnamed[more_owners]]), np.concatenate([entries, more])

    def _tokenize(self, contents: Sequence[Content], prefix: str) -> list[list[int] | None]:
        lead = self._vocabulary.lead + prefix
        texts = iter(self._vocabulary.spell_all([lead + c for c in contents if isinstance(c, str)]))
        return [next(texts) if isinstance(content, str) else content for content in contents]

    def _spell(self, contents: Sequence[Content], prefix: str) -> tuple[Ints, Ints]:
        """A chunk's tokens, end to end, and the length of each entry."""
        size, sequences = self._vocabulary.size, []
        for number, tokens in enumerate(self._tokenize(contents, prefix), self.size):
            if tokens is None:
                text = quote(contents[number - self.size])
                raise InvalidEntry(number, f"cannot be spelled in this model's vocabulary: {text}")
            if len(tokens) > limits.ENTRY_TOKENS:
                raise InvalidEntry(number, f"is longer than {limits.ENTRY_TOKENS} tokens")
            sequences.append(tokens)
        flat = list(chain.from_iterable(sequences))
        if set(map(type, flat)) != {int} or not 0 <= min(flat) <= max(flat) < size:
            for number, tokens in enumerate(sequences, self.size):
                if bad := [t for t in tokens if type(t) is not int or not 0 <= t < size]:
                    reason = f"holds {quote(bad[0])}; token ids run from 0 to {size - 1}"
                    raise InvalidEntry(number, reason)
        return np.array(flat, np.int32), np.fromiter(map(len, sequences), np.int32, len(sequences))


def _parse_all(entries: list[Any], first: int) -> tuple[list[str], list[Content]]:
    """Keeps no pair for each entry: the garbage collector would walk the whole upload for them."""
    if set(map(type, entries)) == {list} and all(entries):
        return [""] * len(entries), entries
    keys, contents = [], []
    for key, content in map(_parse, entries, count(first)):
        keys.append(key)
        contents.append(content)
    return keys, contents


def _parse(entry: Any, number: int) -> tuple[str, Content]:
    """An entry's name as a key, and its text or tokens."""
    name = content = entry
    if type(entry) is dict:
        field = "text" if "text" in entry else "token_ids"
        if len(entry) != 1 + ("id" in entry) or field not in entry:
            keys = quote(list(entry))
            raise InvalidEntry(number, f"has the keys {keys}; give text or token_ids, and maybe id")
        content = entry[field]
        if type(content) is not (str if field == "text" else list):
            raise InvalidEntry(number, f"has a {field} of the wrong type: {quote(content)}")
        if "id" in entry and type(entry["id"]) not in (str, int):
            raise InvalidEntry(number, f"has the id {quote(entry['id'])}; give a string or integer")
        name = entry.get("id", content)
    elif type(entry) not in (str, list):
        raise InvalidEntry(number, f"is {quote(entry)}; give a string, token ids or an object")
    if not content:
        raise InvalidEntry(number, "is empty")
    if type(content) is str and len(content) > limits.ENTRY_CHARACTERS:
        raise InvalidEntry(number, f"is longer than {limits.ENTRY_CHARACTERS} characters")
    return _key(name), content


def _key(name: Entry) -> str:
    """Entries that are only tokens need no name: an output's tokens say it."""
    return f"#{name}" if type(name) is int else f'"{name}' if type(name) is str else ""

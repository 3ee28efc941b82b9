"""The forms in which callers give entries, read into one."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np

from .. import limits
from ..errors import InvalidEntry, InvalidRequest, quote
from ..model.vocabulary import Vocabulary
from ..results import Entry

log = logging.getLogger(__name__)

Entries = Iterable[Any] | Mapping[Any, Any]
Content = str | list[int]  # text, or token ids

# A key says what an output calls its entry. It is a string, so that NumPy can hold a million:
# a sign for the kind of name, then the id or text. Tokens need no copy, as the output has them.
INTEGER, STRING, TOKEN_NAMES, TOKEN_IDS = "#", '"', "*", ""

_CHUNK = 8192  # entries held as Python objects at once
_CONTENT_FIELDS = ("text", "token_ids", "tokens")
_FIELDS = ("id", *_CONTENT_FIELDS)


@dataclass(frozen=True)
class Chunk:
    """Consecutive entries, by column: the garbage collector would walk an object for each."""

    first: int  # the index of the first among all entries
    keys: list[str]
    contents: list[Content]


@dataclass(frozen=True)
class TokenChunk:
    """The same for entries that are all tokens, as those of large catalogs are."""

    first: int
    keys: list[str]
    tokens: list[int]  # of all the entries, end to end
    lengths: list[int]


def read_entries(entries: Entries, vocabulary: Vocabulary) -> Iterator[Chunk | TokenChunk]:
    if isinstance(entries, str | bytes):
        raise InvalidRequest(f"entries is {quote(entries)}; give a list or a mapping.", "entries")
    ids: Iterator[Any] | None = None
    if isinstance(entries, Mapping):
        _check_mapping(entries)
        ids, entries = iter(entries), entries.values()
    elif hasattr(entries, "columns") and hasattr(entries, "to_dict"):
        entries = _rows(entries)
    first, remaining = 0, iter(entries)
    while items := list(islice(remaining, _CHUNK)):
        if ids is None:
            yield _read_chunk(items, first, vocabulary)
        else:
            yield _read_pairs(list(islice(ids, len(items))), items, first, vocabulary)
        first += len(items)


def read_entry(entry: Any, number: int, vocabulary: Vocabulary) -> tuple[str, Content]:
    """An entry's key, and its text or token ids. The ids' range is not checked here."""
    if type(entry) not in (str, list, dict):
        entry = _plain(entry)
    if type(entry) is dict:
        field, content = _content_of(entry, number)
    elif type(entry) is list:
        field, content = "tokens" if entry and isinstance(entry[0], str) else "token_ids", entry
    elif type(entry) is str:
        field, content = "text", entry
    else:
        forms = "a string, token ids, token names or an object"
        raise InvalidEntry(number, f"is {quote(entry)}; give {forms}")
    if not content:
        raise InvalidEntry(number, "is empty")
    if field != "token_ids" and vocabulary.tokenizer is None:
        raise InvalidEntry(
            number, f"is {quote(content)}, but this model has no tokenizer; give token ids"
        )
    if field == "text" and len(content) > limits.ENTRY_CHARACTERS:
        raise InvalidEntry(number, f"is longer than {limits.ENTRY_CHARACTERS} characters")

    key = STRING + content if field == "text" else TOKEN_NAMES if field == "tokens" else TOKEN_IDS
    if type(entry) is dict and "id" in entry:
        key = key_of_id(entry["id"], number)
    return key, _ids_of(content, number, vocabulary) if field == "tokens" else content


def key_of_id(name: Any, number: int) -> str:
    if type(name) not in (str, int) and type(name := _plain(name)) not in (str, int):
        raise InvalidEntry(number, f"has the id {quote(name)}; give a string or integer")
    return f"{INTEGER if type(name) is int else STRING}{name}"


def name_of(key: str, tokens: list[int], vocabulary: Vocabulary) -> Entry:
    """What an output with these tokens calls its entry."""
    if key == TOKEN_IDS:
        return tokens
    if key == TOKEN_NAMES:
        return [vocabulary.name(token) for token in tokens]
    return int(key[1:]) if key[0] == INTEGER else key[1:]


def _read_chunk(items: list[Any], first: int, vocabulary: Vocabulary) -> Chunk | TokenChunk:
    if tokens := _read_tokens(items, first, vocabulary):
        return tokens
    chunk = Chunk(first, [], [])
    for number, item in enumerate(items, first):
        key, content = read_entry(item, number, vocabulary)
        chunk.keys.append(key)
        chunk.contents.append(content)
    return chunk


def _read_tokens(items: list[Any], first: int, vocabulary: Vocabulary) -> TokenChunk | None:
    """Without a step for each entry, if all are token ids or all are names, and none is faulty."""
    ids, field = None, None
    if set(map(type, items)) == {dict} and set(map(len, items)) == {2}:
        field = "tokens" if "tokens" in items[0] else "token_ids"
        ids, items = [item.get("id") for item in items], [item.get(field) for item in items]
    if set(map(type, items)) != {list} or not all(items):
        return None
    tokens = list(chain.from_iterable(items))
    are_names = field == "tokens" if field else type(tokens[0]) is str
    if set(map(type, tokens)) != {str if are_names else int} or None in (ids or ()):
        return None
    if are_names and None in (tokens := list(map(vocabulary.token_ids.get, tokens))):
        return None
    unnamed = TOKEN_NAMES if are_names else TOKEN_IDS
    keys = _keys_of_ids(ids, first) if ids else [unnamed] * len(items)
    return TokenChunk(first, keys, tokens, list(map(len, items)))


def _read_pairs(
    ids: list[Any], items: list[Any], first: int, vocabulary: Vocabulary
) -> Chunk | TokenChunk:
    """Part of a mapping from id to entry."""
    if dict in map(type, items):
        for number, (name, item) in enumerate(zip(ids, items, strict=True), first):
            if type(item) is dict and str(item.get("id", name)) != str(name):
                raise InvalidEntry(number, f"has a second id, {quote(item['id'])}")
    return replace(_read_chunk(items, first, vocabulary), keys=_keys_of_ids(ids, first))


def _keys_of_ids(ids: list[Any], first: int) -> list[str]:
    if len(kinds := set(map(type, ids))) == 1 and kinds <= {int, str}:
        sign = INTEGER if int in kinds else STRING
        return [f"{sign}{name}" for name in ids]
    return list(map(key_of_id, ids, count(first)))


def _check_mapping(entries: Mapping[Any, Any]) -> None:
    """One entry, or a table by columns, would read as ids called "id" and "text"."""
    if 0 < len(entries) <= len(_FIELDS) and set(entries) <= {*_FIELDS, "entries"}:
        raise InvalidRequest(
            f"entries is a mapping with the keys {list(entries)}, which would become ids. "
            "Give a list of entries, or a mapping from id to entry.",
            "entries",
        )


def _rows(table: Any) -> list[dict[str, Any]]:
    """A pandas DataFrame's rows. Iterating over it would give the names of its columns."""
    if "id" not in table.columns and table.index.name == "id":
        table = table.reset_index()
    columns = list(table.columns)
    if not any(field in columns for field in _CONTENT_FIELDS):
        message = f"The table has the columns {quote(columns)}; it needs text, token_ids or tokens."
        raise InvalidRequest(message, "entries")
    read = [column for column in columns if column in _FIELDS]
    if "id" not in columns and (others := [c for c in columns if c not in read]):
        log.warning("The table has no column id, and these were not read as ids: %s", others)
    return list(table[read].to_dict("records"))


def _content_of(entry: dict[Any, Any], number: int) -> tuple[str, Any]:
    """The field of an object that holds its content. pandas fills the others with null or NaN."""
    fields = [name for name, value in entry.items() if name != "id" and not _is_null(value)]
    if len(fields) != 1 or fields[0] not in _CONTENT_FIELDS:
        keys = quote([name for name in entry if name == "id" or name in fields])
        reason = f"has the keys {keys}; give one of text, token_ids and tokens, and maybe id"
        raise InvalidEntry(number, reason)
    field, content = fields[0], entry[fields[0]]
    kind = str if field == "text" else list
    if type(content) is not kind and type(content := _plain(content)) is not kind:
        raise InvalidEntry(number, f"has a {field} of the wrong type: {quote(content)}")
    return field, content


def _ids_of(names: Sequence[Any], number: int, vocabulary: Vocabulary) -> list[int]:
    for name in names:
        if not isinstance(name, str) or name not in vocabulary.token_ids:
            raise InvalidEntry(number, f"holds {quote(name)}, which names no token of this model")
    return [vocabulary.token_ids[name] for name in names]


def _is_null(value: Any) -> bool:
    is_nan = type(value) is float and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"  # pandas' own null


def _plain(value: Any) -> Any:
    """NumPy's values and tuples, as JSON would have given them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return list(value) if type(value) is tuple else value

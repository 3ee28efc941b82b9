"""Reads entries, in any of the forms that callers may give, into uniform chunks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count, islice, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ... import limits
from ...errors import InvalidEntry, InvalidRequest, quote
from ...plain import is_null, plain, whole
from ...tokenizer.vocabulary import Vocabulary
from .fields import CONTENT_FIELDS, FIELDS

if TYPE_CHECKING:
    from .attributes import Columns

Entries = Iterable[Any] | Mapping[Any, Any]  # or a DataFrame or an Arrow table
Id = str | int
Content = str | list[int]  # text, or token ids

# How an entry was given. A marked text begins with a marker, and so may go without a prefix.
TEXT, MARKED_TEXT, TOKEN_IDS, TOKEN_NAMES = range(4)

_CHUNK = 8192  # entries held as Python objects at once
_CHUNK_CHARACTERS = 1 << 18  # tokenized at once, so that a bad entry is soon found


class Parsed(NamedTuple):
    id: Id | None
    form: int
    content: Content


@dataclass(frozen=True)
class Flat:
    """The contents of a chunk whose entries are all tokens, as is usual in large catalogs."""

    tokens: list[int]  # of all the entries, concatenated
    lengths: list[int]


@dataclass(frozen=True)
class Chunk:
    """Consecutive entries, stored by column to spare the garbage collector an object per entry."""

    first: int  # the index of the first among all entries
    ids: list[Id | None]
    forms: list[int]
    contents: list[Content] | Flat
    attributes: "Columns | None" = None


def read_entries(entries: Entries, vocabulary: Vocabulary) -> Iterator[Chunk]:
    first = 0
    for ids, items, attributes in _slices(entries):
        if ids is not None:
            _check_second_ids(ids, items, first)
        chunk = _read_tokens(items, first, vocabulary) or _read_each(items, first, vocabulary)
        if ids is not None:
            chunk = replace(chunk, ids=_read_ids(ids, first))
        if attributes := attributes or _read_attributes(items, first):
            attributes.check(first)
        yield from _split(replace(chunk, attributes=attributes))
        first += len(items)


def read_entry(entry: Any, number: int, vocabulary: Vocabulary) -> Parsed:
    """Parses an entry, except for its attributes. Token ids are not range-checked here."""
    if type(entry) not in (str, list, dict):
        entry = plain(entry)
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

    name = read_id(entry["id"], number) if type(entry) is dict and "id" in entry else None
    if field == "text":
        return Parsed(name, MARKED_TEXT if vocabulary.markers.begins(content) else TEXT, content)
    if field == "tokens":
        return Parsed(name, TOKEN_NAMES, _ids_of(content, number, vocabulary))
    return Parsed(name, TOKEN_IDS, content)


def read_id(name: Any, number: int) -> Id:
    if type(name) not in (str, int) and type(name := whole(name)) not in (str, int):
        given = "no id" if is_null(name) else f"the id {quote(name)}"
        raise InvalidEntry(number, f"has {given}; give a string or integer")
    assert isinstance(name, str | int)
    return name


def as_objects(entries: Entries) -> list[Any]:
    """Returns the entries as a list, in which each carries its own id and attributes."""
    if _is_table(entries):
        from .dataframes import EntryFrame

        return list(EntryFrame(entries, needs_content=False).objects())
    objects: list[Any] = []
    for ids, items, _ in _slices(entries):
        if ids is not None:
            _check_second_ids(ids, items, len(objects))
        objects += items if ids is None else map(_with_id, ids, map(plain, items))
    return objects


def _is_table(entries: Entries) -> bool:
    """Whether `entries` is a table, and so cannot be iterated: a DataFrame yields column names."""
    is_series = hasattr(entries, "iloc") and not hasattr(entries, "columns")
    return hasattr(entries, "__arrow_c_stream__") and not is_series


def _slices(entries: Entries) -> Iterator[tuple[list[Any] | None, list[Any], "Columns | None"]]:
    """Yields batches of (ids, entries, attributes).

    The ids are a mapping's keys and the attributes are a table's columns. Otherwise they are None.
    """
    if _is_table(entries):
        from .dataframes import EntryFrame

        yield from ((None, items, columns) for items, columns in EntryFrame(entries).slices(_CHUNK))
        return
    if isinstance(entries, str | bytes) or not isinstance(entries, Iterable):
        raise InvalidRequest(f"entries is {quote(entries)}; give a list or a mapping.", "entries")
    ids: Iterator[Any] | None = None
    if isinstance(entries, Mapping):
        _check_mapping(entries)
        ids, entries = iter(entries), entries.values()
    remaining = iter(entries)
    while items := list(islice(remaining, _CHUNK)):
        yield None if ids is None else list(islice(ids, len(items))), items, None


def _read_each(items: list[Any], first: int, vocabulary: Vocabulary) -> Chunk:
    ids, forms, contents = zip(
        *map(read_entry, items, count(first), repeat(vocabulary)), strict=True
    )
    return Chunk(first, list(ids), list(forms), list(contents))


def _read_tokens(items: list[Any], first: int, vocabulary: Vocabulary) -> Chunk | None:
    """Reads entries that are all token ids or all token names, without a Python loop over them.

    Returns None for any other input, or if an entry is faulty.
    """
    ids, field = None, None
    if set(map(type, items)) == {dict}:
        keys = set(chain.from_iterable(items)) - {"attributes"}
        field = "tokens" if "tokens" in keys else "token_ids"
        if keys - {"id"} != {field}:
            return None
        ids = list(map(dict.get, items, repeat("id"))) if "id" in keys else None
        items = list(map(dict.get, items, repeat(field)))
    if set(map(type, items)) != {list} or not all(items):
        return None
    tokens = list(chain.from_iterable(items))
    are_names = field == "tokens" if field else type(tokens[0]) is str
    if set(map(type, tokens)) != {str if are_names else int} or None in (ids or ()):
        return None
    if are_names and None in (tokens := list(map(vocabulary.token_ids.get, tokens))):
        return None
    return Chunk(
        first,
        _read_ids(ids, first) if ids else [None] * len(items),
        [TOKEN_NAMES if are_names else TOKEN_IDS] * len(items),
        Flat(tokens, list(map(len, items))),
    )


def _read_ids(ids: list[Any], first: int) -> list[Id | None]:
    return ids if set(map(type, ids)) <= {int, str} else list(map(read_id, ids, count(first)))


def _read_attributes(items: list[Any], first: int) -> "Columns | None":
    if dict not in map(type, items):
        return None
    objects: list[Any] = [item.get("attributes") if type(item) is dict else None for item in items]
    if set(map(type, objects)) != {dict} and objects.count(None) < len(objects):
        objects = list(map(read_attributes, objects, count(first)))
    if not any(objects):
        return None
    from .attributes import to_columns

    return to_columns(objects, first)


def read_attributes(attributes: Any, number: int) -> dict[Any, Any]:
    if not isinstance(attributes, Mapping) and not is_null(attributes):
        raise InvalidEntry(number, f"has the attributes {quote(attributes)}; give an object")
    return {} if is_null(attributes) else dict(attributes)


def _split(chunk: Chunk) -> Iterator[Chunk]:
    contents = chunk.contents
    if isinstance(contents, Flat) or sum(map(len, contents)) <= _CHUNK_CHARACTERS:
        yield chunk
        return
    pieces = np.fromiter(map(len, contents), np.int64).cumsum() // _CHUNK_CHARACTERS
    for rows in np.split(np.arange(len(contents)), np.flatnonzero(np.diff(pieces)) + 1):
        part, columns = slice(rows[0], rows[-1] + 1), chunk.attributes
        first, attributes = chunk.first + int(rows[0]), columns and columns.take(rows)
        yield Chunk(first, chunk.ids[part], chunk.forms[part], contents[part], attributes)


def _with_id(name: Any, entry: Any) -> Any:
    if type(entry) is dict:
        return entry | {"id": name}
    if type(entry) is list:
        field = "tokens" if entry and isinstance(entry[0], str) else "token_ids"
        return {"id": name, field: entry}
    return {"id": name, "text": entry}


def _check_second_ids(ids: list[Any], items: list[Any], first: int) -> None:
    if dict in map(type, items):
        for number, (name, item) in enumerate(zip(ids, items, strict=True), first):
            if type(item) is dict and str(whole(item.get("id", name))) != str(whole(name)):
                raise InvalidEntry(number, f"has a second id, {quote(item['id'])}")


def _check_mapping(entries: Mapping[Any, Any]) -> None:
    """Refuses a lone entry or a dict of columns, whose keys ("id", "text") would be read as ids."""
    keys = {*FIELDS, "attributes", "entries"}
    if 0 < len(entries) < len(keys) and set(entries) <= keys:
        raise InvalidRequest(
            f"entries is a mapping with the keys {list(entries)}, which would become ids. "
            "Give a list of entries, or a mapping from id to entry.",
            "entries",
        )


def _content_of(entry: dict[Any, Any], number: int) -> tuple[str, Any]:
    """Returns the name and value of the field that holds an entry's content.

    Fields that are null or NaN are ignored, since pandas fills the unused ones that way.
    """
    beside = ("id", "attributes")
    fields = [name for name, value in entry.items() if name not in beside and not is_null(value)]
    if not fields:
        raise InvalidEntry(number, "has no text, token_ids or tokens")
    if len(fields) != 1 or fields[0] not in CONTENT_FIELDS:
        keys = quote([name for name in entry if name in beside or name in fields])
        wanted = "one of text, token_ids and tokens, and maybe id and attributes"
        raise InvalidEntry(number, f"has the keys {keys}; give {wanted}")
    field, content = fields[0], entry[fields[0]]
    kind = str if field == "text" else list
    if type(content) is not kind and type(content := plain(content)) is not kind:
        raise InvalidEntry(number, f"has a {field} of the wrong type: {quote(content)}")
    return field, content


def _ids_of(names: Sequence[Any], number: int, vocabulary: Vocabulary) -> list[int]:
    for name in names:
        if not isinstance(name, str) or name not in vocabulary.token_ids:
            raise InvalidEntry(number, f"holds {quote(name)}, which names no token of this model")
    return [vocabulary.token_ids[name] for name in names]

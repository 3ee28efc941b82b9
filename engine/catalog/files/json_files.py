"""A catalog as JSON or JSON Lines."""

from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...errors import LoadError, quote
from ...plain import whole
from ...tables.files import error_at, read_json, read_json_lines
from ...tables.names import is_surely_id
from ..entries.fields import CONTENT_FIELDS, FIELDS, find_fields

Items = Iterator[tuple[str, Any]]  # (place in the file, item)

_FIELDS = {*FIELDS, "attributes"}
_SAMPLE = 8192  # how many entries are sampled to find which keys the file has


def read_items(path: Path) -> Items:
    if path.suffix.lower() == ".json":
        return _read_document(path)
    return ((f"line {number}", item) for number, item in read_json_lines(path))


def read_entries(path: Path, needs_content: bool) -> Items:
    """Turns items into entries, reading an object's keys as a table's column names are read."""
    head = list(islice(items := read_items(path), _SAMPLE))
    renamed = _find_synonyms([item for _, item in head], needs_content)
    guessed = [name for name in renamed if renamed[name] == "id" and not is_surely_id(name)]
    seen: set[str] = set()
    for place, item in chain(head, items):
        for name in guessed if isinstance(item, dict) else ():
            if (value := str(item.get(name))) in seen or item.get(name) is None:
                problem = f"{quote(name)} is missing or repeats. If it is the id, name it id"
                raise error_at(path, place, f"{problem}; if not, give it a name without id")
            seen.add(value)
        if renamed and isinstance(item, dict):
            item = {renamed.get(key, key): value for key, value in item.items()}
        yield place, _gather_attributes(path, place, item, needs_content)


def _find_synonyms(objects: list[Any], needs_content: bool) -> dict[str, str]:
    """Maps keys such as `item_id` to the fields that they stand for."""

    def is_key(name: str) -> bool:
        values = (str(each[name]) for each in objects if each.get(name) is not None)
        return needs_content and len(set(values)) == size

    if not (size := len(objects)) or not all(isinstance(each, dict) for each in objects):
        return {}
    fields = find_fields(list(dict.fromkeys(chain.from_iterable(objects))), is_key, needs_content)
    return {name: field for field, name in fields.items() if name != field}


def _gather_attributes(path: Path, place: str, entry: object, needs_content: bool) -> object:
    """Moves the keys that are not entry fields into the entry's attributes."""
    if not isinstance(entry, dict) or entry.keys() <= _FIELDS:
        return entry
    given = {} if entry.get("attributes") is None else entry["attributes"]
    if not isinstance(given, dict) or (needs_content and entry.keys().isdisjoint(CONTENT_FIELDS)):
        return entry  # The engine says what is wrong with it.
    further = {key: value for key, value in entry.items() if key not in _FIELDS}
    if twice := [key for key in further if key in given]:
        raise error_at(path, place, f"{quote(twice[0])} stands both in attributes and beside it")
    return {key: entry[key] for key in entry if key in _FIELDS} | {"attributes": given | further}


def _read_document(path: Path) -> Items:
    """Reads a list of entries or a mapping from id to entry, bare or under an "entries" key."""
    data = read_json(path)
    if isinstance(data, dict) and isinstance(data.get("entries"), list | dict):
        if others := [key for key in data if key != "entries"]:
            raise error_at(path, f"key {quote(others[0])}", "nothing may stand beside entries")
        data = data["entries"]
    if isinstance(data, list):
        yield from ((f"item {number} (from 0)", entry) for number, entry in enumerate(data))
    elif isinstance(data, dict) and not (data and data.keys() <= _FIELDS):
        yield from ((f"key {quote(key)}", _with_id(path, key, data[key])) for key in data)
    else:  # This includes a lone entry or a dict of columns, whose keys would be mistaken for ids.
        raise LoadError(
            f"{path} holds {quote(data)}. Write a list of entries, or a mapping from id to entry."
        )


def _with_id(path: Path, key: str, value: object) -> object:
    if isinstance(value, str):
        return {"id": key, "text": value}
    if isinstance(value, list):
        return {"id": key, "tokens" if value and isinstance(value[0], str) else "token_ids": value}
    if not isinstance(value, dict):
        raise error_at(path, f"key {quote(key)}", f"{quote(value)} is no entry")
    if value.get("id") is not None and str(whole(value["id"])) != key:
        raise error_at(path, f"key {quote(key)}", f"the entry has another id, {quote(value['id'])}")
    return value | {"id": key}

"""A catalog as JSON or JSON Lines."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ...engine.catalog.entries.fields import CONTENT_FIELDS, FIELDS, find_fields
from ...engine.errors import InvalidRequest, LoadError, quote
from ...engine.plain import whole
from ...engine.tables.files import error_at, nonblank_lines, read_lines
from ...engine.tables.names import is_surely_id
from ..wire.body import parse_json, parse_line

Items = Iterator[tuple[str, Any]]  # (place in the file, item)

_FIELDS = {*FIELDS, "attributes"}
_SAMPLE = 8192  # how many entries are sampled to find which keys the file has


def read_jsonl(path: Path) -> Items:
    return _as_entries(path, _read_lines(path))


def read_json(path: Path) -> Items:
    return _as_entries(path, _read_items(path))


def _as_entries(path: Path, items: Items) -> Items:
    """Turns items into entries, reading an object's keys as a table's column names are read."""
    head = list(islice(items, _SAMPLE))
    renamed = _find_synonyms([item for _, item in head])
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
        yield place, _gather_attributes(path, place, item)


def _find_synonyms(objects: list[Any]) -> dict[str, str]:
    """Maps keys such as `item_id` to the fields that they stand for."""

    def is_key(name: str) -> bool:
        return len({str(each[name]) for each in objects if each.get(name) is not None}) == size

    if not (size := len(objects)) or not all(isinstance(each, dict) for each in objects):
        return {}
    fields = find_fields(list(dict.fromkeys(chain.from_iterable(objects))), is_key)
    return {name: field for field, name in fields.items() if name != field}


def _read_lines(path: Path) -> Items:
    for number, row in nonblank_lines(path):
        try:
            yield f"line {number}", parse_line(row)
        except InvalidRequest as error:
            raise error_at(path, f"line {number}", error.message) from error


def _gather_attributes(path: Path, place: str, entry: object) -> object:
    """Moves the keys that are not entry fields into the entry's attributes."""
    if not isinstance(entry, dict) or entry.keys() <= _FIELDS:
        return entry
    given = {} if entry.get("attributes") is None else entry["attributes"]
    if not isinstance(given, dict) or entry.keys().isdisjoint(CONTENT_FIELDS):
        return entry  # The engine says what is wrong with it.
    further = {key: value for key, value in entry.items() if key not in _FIELDS}
    if twice := [key for key in further if key in given]:
        raise error_at(path, place, f"{quote(twice[0])} stands both in attributes and beside it")
    return {key: entry[key] for key in entry if key in _FIELDS} | {"attributes": given | further}


def _read_items(path: Path) -> Items:
    """Reads a list of entries or a mapping from id to entry, bare or under an "entries" key."""
    data = _parse(path)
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


def _parse(path: Path) -> Any:
    def refuse_repeats(pairs: list[tuple[str, object]]) -> None:
        if len(dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise error_at(path, f"key {quote(key)}", "it is given more than once")

    text = "".join(read_lines(path))
    try:
        data = parse_json(text)
    except InvalidRequest as error:
        advice = " For one entry a line, name the file .jsonl." * ("trailing ch" in error.message)
        raise LoadError(f"{path}: {error.message}{advice}") from error
    if isinstance(data, dict):  # `parse_json` keeps only the last value of a repeated key.
        json.loads(text, object_pairs_hook=refuse_repeats)
    return data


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

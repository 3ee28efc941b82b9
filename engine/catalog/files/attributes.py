"""A file of attributes by id, such as a stock table or an item.json."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...errors import InvalidEntry, InvalidRequest, LoadError, quote
from ...tables import cells
from ...tables.delimited import Expected
from ...tables.files import TABLE_SUFFIXES, error_at
from ...tables.names import ITEM_SYNONYMS, item_column
from ...tables.table import Table, is_key
from ..entries.attributes import Columns, to_array
from ..entries.dataframes import as_attributes
from ..entries.forms import read_id
from ..entries.rows import name_of
from .json_files import read_items
from .tables import further_columns

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AttributeRows:
    names: list[bytes]  # each row's id, as `name_of` gives it
    columns: Columns


def read_attributes(path: Path) -> AttributeRows:
    place: Callable[[int], str]
    if path.suffix.lower() in TABLE_SUFFIXES:
        table = Table.open(path, Expected({"id"}, ITEM_SYNONYMS))
        place = table.place
    else:
        places, objects = _read_objects(path)
        table, place = Table(path, _as_columns(path, places, objects)), places.__getitem__
    try:
        if (key := item_column(table.names, lambda name: is_key(table.columns[name]))) is None:
            raise InvalidRequest(f"It has the columns {quote(table.names, 400)}; it needs id.")
        log.info("%s: the ids are in %s", path, quote(key))
        rows: dict[bytes, int] = {}
        for row, given in enumerate(table.read(key, cells.ids).to_pylist()):
            if (first := rows.setdefault(name_of(read_id(given, row)), row)) != row:
                raise InvalidEntry(row, f"has the id {quote(given)}, as {place(first)} does")
        columns = as_attributes(further_columns(table, [key]))
        columns.check(0)
    except InvalidEntry as error:
        raise error_at(path, place(error.index), f"it {error.reason}") from error
    except InvalidRequest as error:
        raise LoadError(f"{path}: {error.message}") from error
    if not columns.arrays:
        raise LoadError(f"{path} holds no attribute beside its ids.")
    return AttributeRows(list(rows), columns)


def _read_objects(path: Path) -> tuple[list[str], list[dict[str, Any]]]:
    places, objects = [], []
    for place, item in read_items(path):
        # A mapping's list is read as an entry's tokens.
        if not isinstance(item, dict) or item.keys() in ({"id", "tokens"}, {"id", "token_ids"}):
            raise error_at(path, place, "it is no object of attributes")
        inner = item.pop("attributes") if isinstance(item.get("attributes"), dict) else {}
        places.append(place)
        objects.append(inner | item)
    return places, objects


def _as_columns(path: Path, places: list[str], objects: list[dict[str, Any]]) -> pa.Table:
    """An empty string is a missing value, as an empty cell is."""
    columns = {}
    for name in dict.fromkeys(chain.from_iterable(objects)):
        values = [None if (value := each.get(name)) == "" else value for each in objects]
        try:
            if name == "id":
                values = [str(read_id(value, row)) for row, value in enumerate(values)]
            name.encode()
            if (array := to_array(name, values, 0)) is not None:
                columns[name] = array
        except InvalidEntry as error:
            if name == "id":
                raise error_at(path, places[error.index], f"it {error.reason}") from error
            message = "%s: %s is not read, since %s %s"
            log.warning(message, path, quote(name), places[error.index], error.reason)
        except UnicodeEncodeError:
            log.warning("%s: %s is not read, since it has a lone surrogate", path, quote(name))
    return pa.table(columns)

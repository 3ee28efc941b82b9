"""Who bought what, in order: a mapping from customer to items, or a table with a row for each."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..engine.arrays import Ints, offsets
from ..engine.errors import InvalidRequest, LoadError, quote
from ..engine.plain import whole
from ..engine.tables import cells
from ..engine.tables.dates import LIKE_A_DATE
from ..engine.tables.files import error_at, read_json
from ..engine.tables.names import ITEM_SYNONYMS, normalized, one_of
from ..engine.tables.table import Table
from .terminal import note

USERS = ("user", "user_id", "userid", "uid", "customer", "customer_id", "reviewerid")
_TIMES = ("time", "timestamp", "ts", "time_ms", "unixreviewtime")
_TIME_NAME = re.compile(r"(?!watch|play|dwell|read).*(time|timestamp|date|_at)")  # no duration


class Customer(NamedTuple):
    number: int  # the line of their first row, or their place in a mapping, from 1
    id: Any
    items: list[Any]  # oldest first


def read_mapping(path: Path) -> Iterator[Customer]:
    for number, (customer, items) in enumerate(read_json(path).items(), 1):
        if not isinstance(items, list):
            raise error_at(path, f"key {quote(customer)}", f"{quote(items)} is no list of item ids")
        yield Customer(number, customer, items)


def has_interactions(table: Table) -> bool:
    names = set(map(normalized, table.names))
    return not (names.isdisjoint(USERS) or names.isdisjoint(ITEM_SYNONYMS))


def read_table(table: Table) -> Iterator[Customer]:
    """Customers come in the order of their first rows. Rows of one time keep the file's order."""
    times = [normalized(name) for name in table.names if _may_be_time(table, name)]
    try:
        user, item = one_of(table.names, USERS, "user"), one_of(table.names, ITEM_SYNONYMS, "item")
        time = one_of(table.names, _TIMES, "time") or one_of(table.names, times, "time")
    except InvalidRequest as error:
        raise LoadError(f"{table.path}: {error.message}") from error
    assert user and item
    order = "the file's order" if time is None else f"the order of {quote(time)}"
    note(f"{table.path}: each {quote(user)} has the items of {quote(item)}, in {order}.")

    users, items = (_encoded(table, name) for name in (user, item))
    owners, item_ids = users.indices.to_numpy(), list(map(whole, items.dictionary.to_pylist()))
    rows = np.lexsort([owners] if time is None else [_times(table, time), owners])
    bought, bounds = items.indices.to_numpy()[rows], offsets(np.bincount(owners))
    for at, customer in enumerate(users.dictionary):
        own = slice(bounds[at], bounds[at + 1])
        number = int(table.numbers[rows[own].min()])
        history = list(map(item_ids.__getitem__, bought[own].tolist()))
        yield Customer(number, whole(customer.as_py()), history)


def _may_be_time(table: Table, name: str) -> bool:
    first = next(iter(table.columns[name][:1].to_pylist()), "")
    return bool(_TIME_NAME.fullmatch(normalized(name)) or re.match(LIKE_A_DATE, str(first)))


def _encoded(table: Table, name: str) -> Any:
    """Returns a column of ids as a dictionary array, numbered in order of appearance."""
    return _filled(table, name, table.read(name, cells.ids)).dictionary_encode()


def _times(table: Table, name: str) -> Ints:
    column = _filled(table, name, table.read(name))
    if cells.are_text(column):
        try:  # Nanoseconds since 1970 are too large for the doubles of `values`.
            column = column.cast(pa.int64())
        except pa.ArrowInvalid:
            column = _filled(table, name, table.values(name))
    if cells.are_text(column):
        column = cells.instants(column.cast(pa.large_string()))
        if (row := pc.index(column.is_null(), True).as_py()) >= 0:
            cell = f"{quote(table.columns[name][row].as_py())} in the column {quote(name)}"
            advice = "Write all as numbers, or as in 2024-01-31 09:05"
            raise error_at(table.path, table.place(row), f"{cell} cannot be put in order. {advice}")
    times: Ints = column.to_numpy(zero_copy_only=False)
    return times


def _filled(table: Table, name: str, column: Any) -> Any:
    if pa.types.is_nested(column.type):
        raise LoadError(
            f"{table.path}: the column {quote(name)} holds {column.type}. Give each item a row, or "
            "name a column of lists of items history."
        )
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    table.refuse_gaps(name, column)
    return column

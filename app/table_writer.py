"""Writes rows as CSV, TSV or Parquet, with only some of them in memory at a time."""

import csv
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import to_json

from ..engine.tables.delimited import SEPARATORS
from .wire.body import Json

_CHUNK = 8192  # rows
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")
_MIXED = pa.large_string()  # Values of several types, such as 7 and "B07", are written as text.


def write_table(rows: Callable[[], Iterable[Json]], first: Iterable[str], target: Path) -> None:
    """`rows` is called twice: any row may bring a new column or type. `first` names the columns
    that the table begins with, even if it is empty.
    """
    if target.suffix.lower() == ".parquet":
        schema = _schema(rows(), first)
        with target.open("wb") as file, pq.ParquetWriter(file, schema) as parquet:
            for chunk in _chunks(rows()):
                columns = [_array(_column(chunk, field.name), field.type) for field in schema]
                parquet.write_table(pa.table(columns, schema=schema))
        return
    names = list(dict.fromkeys(chain(first, chain.from_iterable(rows()))))
    with target.open("w", encoding="utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=SEPARATORS[target.suffix.lower()][0])
        writer.writerow(names)
        writer.writerows(map(_as_cell, map(row.get, names)) for row in rows())


def _schema(rows: Iterable[Json], first: Iterable[str]) -> pa.Schema:
    types = dict.fromkeys(first, pa.null())
    for chunk in _chunks(rows):
        for name in dict.fromkeys(chain.from_iterable(chunk)):
            try:
                both = types.get(name, pa.null()), pa.array(_column(chunk, name)).type
                schemas = [pa.schema({name: kind}) for kind in both]
                types[name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):
                types[name] = _MIXED
    return pa.schema(types)


def _chunks(rows: Iterable[Json]) -> Iterator[list[Json]]:
    remaining = iter(rows)
    return iter(lambda: list(islice(remaining, _CHUNK)), [])


def _column(chunk: list[Json], name: str) -> list[Any]:
    """Parquet cannot hold an object without keys."""
    return [None if (value := row.get(name)) == {} else value for row in chunk]


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == _MIXED:
        values = [v if v is None or isinstance(v, str) else to_json(v).decode() for v in values]
    return pa.array(values, kind)


def _as_cell(value: Any) -> Any:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    if isinstance(value, list | dict):
        return to_json(value).decode()
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_SIGNS) else value

"""A batch's responses as CSV, TSV or Parquet, with a row for each output or ranked entry."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic_core import from_json, to_json

from ..engine.outputs.dataframes import of_one_type
from ..engine.tables.delimited import SEPARATORS
from .wire.body import Json

_ON_EVERY_ROW = ("catalog_version", "warning")
_ON_THE_FIRST_ROW = ("prompt_logprobs", "trace")
_FORMULA_SIGNS = ("=", "+", "-", "@", "\t", "\r")


def write_table(responses: Path, requests: Sequence[tuple[int, object]], target: Path) -> None:
    """`responses` is JSON Lines. `requests` has the line number and the id of each."""
    columns: dict[str, list[Any]] = {"id": [], "line": [], "rank": []}
    with responses.open("rb") as lines:
        pairs = zip(requests, map(from_json, lines), strict=True)
        rows = ({"id": id, "line": n} | row for (n, id), each in pairs for row in _rows(each))
        for count, row in enumerate(rows):
            for name in row:
                if name not in columns:
                    columns[name] = [None] * count
            for name, column in columns.items():
                column.append(row.get(name))
    if target.suffix.lower() == ".parquet":
        with target.open("wb") as file:
            pq.write_table(pa.table({n: of_one_type(c) for n, c in columns.items()}), file)
        return
    with target.open("w", encoding="utf-8", newline="") as text:
        writer = csv.writer(text, delimiter=SEPARATORS[target.suffix.lower()][0])
        writer.writerow(columns)
        writer.writerows(map(_as_cell, row) for row in zip(*columns.values(), strict=True))


def _rows(response: Json) -> Iterator[Json]:
    if "error" in response:
        yield {"error": response["error"]["message"]}
        return
    shared = {name: response[name] for name in _ON_EVERY_ROW if name in response}
    first = {name: response[name] for name in _ON_THE_FIRST_ROW if name in response}
    items, proven = response.get("results") or response.get("outputs", ()), response["proven"]
    if not items:  # Its warning says why.
        yield shared
    for rank, item in enumerate(items, 1):
        is_proven = None if proven is None else rank <= proven
        yield {"rank": rank, **item, "proven": is_proven, **shared, **(first if rank == 1 else {})}


def _as_cell(value: Any) -> Any:
    """A spreadsheet shows text that follows an apostrophe, and does not run it."""
    if isinstance(value, list | dict):
        return to_json(value).decode()
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_SIGNS) else value

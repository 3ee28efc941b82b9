"""The files of ids that are no catalog files: arrays and tables of codes."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from ...engine.arrays import Ints
from ...engine.catalog.files.arrays import open_npy
from ...engine.catalog.files.catalog_file import CATALOG_SUFFIXES, check_file
from ...engine.catalog.files.tables import further_columns
from ...engine.errors import InvalidRequest, LoadError, quote
from ...engine.tables import cells
from ...engine.tables.delimited import Expected
from ...engine.tables.files import TABLE_SUFFIXES, error_at, nonblank_lines, read_json
from ...engine.tables.names import ITEM_SYNONYMS, item_column, normalized
from ...engine.tables.table import Table, is_key
from .torch_files import read_torch_file

_TORCH_SUFFIXES = (".pt", ".pth")
_HEADER = Expected({"id", "text", "token_ids", "tokens", "sid", "codes"}, ITEM_SYNONYMS)
_NAME = "<[^<>\\s]+>"
_NAMES, _NUMBERS = rf"({_NAME}[,\s]*)+", r"\[[\d,\s]+\]|\d+([,\s]+\d+)+"
_COUNTER = re.compile(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])|[0-9]+")


@dataclass(frozen=True)
class CodeTable:
    """Each item's codes: numbers as an array of [items, levels], or else lists of token names."""

    codes: Any
    place: Callable[[int], str]  # an item's place in the file
    ids: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    may_be_transposed: bool = False


def read_codes(path: Path, are_codes: bool) -> CodeTable | None:
    """Returns None for a catalog file. With `are_codes`, even `token_ids` are code numbers."""
    check_file(path, "a file of ids", (*CATALOG_SUFFIXES, *_TORCH_SUFFIXES))
    suffix = path.suffix.lower()
    if suffix in TABLE_SUFFIXES:
        try:
            return _read_table(Table.open(path, _HEADER), are_codes)
        except InvalidRequest as error:
            raise LoadError(f"{path}: {error.message}") from error
    if suffix in _TORCH_SUFFIXES:
        if not isinstance(tensor := read_torch_file(path), Tensor):
            raise LoadError(f"{path} holds no single tensor. Save the codes as one, or as .npy.")
        return _read_array(
            path, (tensor.double() if tensor.is_floating_point() else tensor).numpy()
        )
    if suffix == ".npy":
        return None if (array := open_npy(path)).dtype.kind == "U" else _read_array(path, array)
    return {".json": _read_lists, ".txt": _read_titled}.get(suffix, lambda _: None)(path)


def series(names: Iterable[str]) -> list[list[str]]:
    """Sorts names into groups that differ only in a lone letter or a number, as c0 and c1 do."""

    def order(name: str) -> list[str]:
        return [counter.zfill(20) for counter in _COUNTER.findall(name.lower())]

    groups = defaultdict[str, list[str]](list)
    for name in sorted(names, key=order):
        groups[_COUNTER.sub("*", name.lower())].append(name)
    return list(groups.values())


def _read_array(path: Path, array: Any) -> CodeTable:
    if array.ndim not in (1, 2) or not array.size:
        raise LoadError(f"{path} has the shape {array.shape}. Save it as [items, levels].")
    if array.dtype.kind not in "iuf" or (array % 1 != 0).any():
        raise LoadError(f"{path} holds {array.dtype}, and not only whole numbers as codes are.")
    codes: Ints = array.astype(np.int64).reshape(len(array), -1)
    return CodeTable(codes, "item {} (from 0)".format, may_be_transposed=array.ndim == 2)


def _read_lists(path: Path) -> CodeTable | None:
    """Reads a mapping from id to a list of numbers, or a list of such lists."""
    data = read_json(path)
    ids, lists = (list(data), list(data.values())) if isinstance(data, dict) else (None, data)
    if not (isinstance(lists, list) and lists and type(lists[0]) is list and lists[0]):
        return None
    if type(lists[0][0]) not in (int, float):
        return None

    def place(row: int) -> str:
        return f"key {quote(ids[row])}" if ids else f"item {row} (from 0)"

    return CodeTable(_as_array(path, lists, place), place, ids)


def _read_titled(path: Path) -> CodeTable | None:
    """Reads lines of an item's tokens, its title and its id, with tabs between them."""
    rows = {number: line.split("\t") for number, line in nonblank_lines(path)}
    if all(len(row) == 1 for row in rows.values()):
        return None
    for number, row in rows.items():
        if len(row) < 3 or not re.fullmatch(_NAMES, row[0]):
            problem = f"{quote(row, 200)} is not tokens such as <a_1><b_2>, a title and an id"
            raise error_at(path, f"line {number}", problem)
    numbers = list(rows)
    return CodeTable(
        pa.array([re.findall(_NAME, row[0]) for row in rows.values()]),
        lambda row: f"line {numbers[row]}",
        [row[-1].strip() for row in rows.values()],
        {
            "title": pa.array(
                ["\t".join(row[1:-1]).strip() or None for row in rows.values()], pa.string()
            )
        },
    )


def _read_table(table: Table, are_codes: bool) -> CodeTable | None:
    names = table.names
    if {"text", "tokens", *["token_ids"] * (not are_codes)}.intersection(map(normalized, names)):
        return None
    lists = [[name] for name in names if _holds(table, name, _NUMBERS, _is_list_of_numbers)]
    lists += [[name] for name in names if _holds(table, name, _NAMES, lambda _: False)]
    whole = [name for name in names if _holds(table, name, r"\d+(\.0)?", pa.types.is_integer)]
    if not (found := lists or [columns for columns in series(whole) if len(columns) > 1]):
        return None
    if len(found) > 1:
        listed = " or ".join(map(quote, found))
        raise InvalidRequest(f"The codes could be in {listed}. Save the table with only one.")
    [taken] = found
    for name in taken:
        if (row := pc.index(table.columns[name].is_null(), True).as_py()) >= 0:
            raise error_at(table.path, table.place(row), f"the column {quote(name)} is empty")
    if not lists:
        codes = np.stack([table.read(name, cells.ids).cast(pa.int64()) for name in taken], axis=1)
    elif _holds(table, taken[0], _NAMES, lambda _: False):
        codes = cells.token_names(table.read(taken[0]))
    else:
        codes = _as_array(table.path, table.read(taken[0], _number_lists).to_pylist(), table.place)
    others = [name for name in names if name not in taken]
    key = item_column(others, lambda name: is_key(table.columns[name]))
    ids = None if key is None else table.read(key, cells.ids)
    return CodeTable(codes, table.place, ids, further_columns(table, [*taken, key or ""]))


def _holds(table: Table, name: str, pattern: str, is_type: Callable[[Any], bool]) -> bool:
    """Whether a column has such a type, or begins with text of this pattern."""
    column = table.columns[name]
    if column.type not in (pa.string(), pa.large_string()):
        return is_type(column.type)
    first = column.drop_null()[:1].to_pylist()
    return (table.is_text or pattern == _NAMES) and any(re.fullmatch(pattern, c) for c in first)


def _is_list_of_numbers(kind: Any) -> bool:
    return bool(pa.types.is_nested(kind) and pa.types.is_integer(getattr(kind, "value_type", kind)))


def _number_lists(column: Any) -> Any:
    return cells.token_ids(pc.replace_substring(column, ",", ", "))


def _as_array(path: Path, lists: list[Any], place: Callable[[int], str]) -> Ints:
    for row, codes in enumerate(lists):
        if type(codes) is not list or not all(type(c) is int and abs(c) < 2**31 for c in codes):
            raise error_at(path, place(row), f"{quote(codes)} is no list of codes")
        if len(codes) != len(lists[0]):
            problem = f"it has {len(codes)} codes, where the first item has {len(lists[0])}"
            raise error_at(
                path, place(row), f"{problem}. If they are token ids, call them token_ids"
            )
    return np.array(lists, np.int64)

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
from ...engine.plain import whole
from ...engine.tables import cells
from ...engine.tables.delimited import Expected
from ...engine.tables.files import TABLE_SUFFIXES, error_at, nonblank_lines, read_json
from ...engine.tables.names import ITEM_SYNONYMS, item_column, normalized
from ...engine.tables.table import Table, is_key
from .torch_files import read_torch_file

_TORCH_SUFFIXES = (".pt", ".pth")
_CODE_COLUMNS = ("codes", "sid", "semantic_id", "token_ids")
_HEADER = Expected({"id", "text", "tokens", *_CODE_COLUMNS}, ITEM_SYNONYMS)
_NUMBERS = r"\[[\d,\s]+\]|\d+([,\s]+\d+)+"
_COUNTER = re.compile(r"(?<![a-zA-Z])[a-zA-Z](?![a-zA-Z])|[0-9]+")


@dataclass(frozen=True)
class CodeTable:
    """Each item's codes: numbers as an array of [items, levels], or else lists of token names."""

    codes: Any
    place: Callable[[int], str]  # an item's place in the file
    ids: Any = None
    attributes: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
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
        if len(row) < 3 or not re.fullmatch(cells.MARKERS, row[0]):
            problem = f"{quote(row, 200)} is not tokens such as <a_1><b_2>, a title and an id"
            raise error_at(path, f"line {number}", problem)
    numbers, titles = list(rows), ["\t".join(row[1:-1]).strip() or None for row in rows.values()]
    return CodeTable(
        pa.array([re.findall(cells.MARKER, row[0]) for row in rows.values()]),
        lambda row: f"line {numbers[row]}",
        [row[-1].strip() for row in rows.values()],
        {"title": pa.array(titles, pa.string())},
    )


def _read_table(table: Table, are_codes: bool) -> CodeTable | None:
    if not len(table.columns):
        raise InvalidRequest("It has no rows.")
    if not (taken := _code_columns(table, are_codes)):
        return None
    for name in taken:
        table.refuse_gaps(name, table.columns[name])
    if len(taken) > 1:
        rows = zip(*(map(whole, table.values(name).to_pylist()) for name in taken), strict=True)
        codes = _as_array(table.path, list(map(list, rows)), table.place)
    elif _holds_names(table, taken[0]):
        codes = cells.token_names(table.read(taken[0]))
    else:
        codes = _as_array(table.path, table.read(taken[0], _number_lists).to_pylist(), table.place)
    others = [name for name in table.names if name not in taken]
    key = item_column(others, lambda name: is_key(table.columns[name]))
    ids = None if key is None else table.read(key, cells.ids)
    notes = [f"The codes are in {quote(taken, 200)}, and the ids in {quote(key)}."] if key else []
    return CodeTable(codes, table.place, ids, further_columns(table, [*taken, key or ""]), notes)


def _code_columns(table: Table, are_codes: bool) -> list[str]:
    """Returns the one column of lists, or each level's column. A catalog file has neither."""
    names = {normalized(name): name for name in table.names}
    if "tokens" in names or ("token_ids" in names and not are_codes):
        return []
    lists = [
        name
        for name in table.names
        if _holds(table, name, _NUMBERS, _is_list_of_numbers) or _holds_names(table, name)
    ]
    if sure := [name for name in lists if normalized(name) in _CODE_COLUMNS]:
        found = [[name] for name in sure]
    else:
        numbers = {name for name in table.names if _holds(table, name, r"\d+(\.0)?", _is_number)}
        found = [[name] for name in lists if normalized(name) != "text"]
        found += [each for each in series(table.names) if len(each) > 1 and numbers & set(each)]
        found += [[names["text"]]] if found and "text" in names else []
    if len(found) > 1:
        listed = " or ".join(map(quote, found))
        raise InvalidRequest(f"The items could be in {listed}. Save the table with only one.")
    return found[0] if found else []


def _holds_names(table: Table, name: str) -> bool:
    column = table.columns[name]
    return cells.are_text(column) and _begins_with(column, cells.MARKERS)


def _holds(table: Table, name: str, pattern: str, is_type: Callable[[Any], bool]) -> bool:
    """Whether a column has such a type or, in a text file, begins with a cell of this pattern."""
    column = table.columns[name]
    return _begins_with(column, pattern) if table.is_text else is_type(column.type)


def _begins_with(column: Any, pattern: str) -> bool:
    return any(re.fullmatch(pattern, cell) for cell in column.drop_null()[:1].to_pylist())


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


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

"""Entries from a pandas DataFrame or an Arrow table. Further columns are attributes."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import limits
from ...errors import InvalidRequest, quote
from ...tables.names import may_name_ids
from ...tables.table import is_key
from .attributes import TYPES, Columns, to_array, to_columns, without_negative_zero
from .fields import find_fields
from .schema import is_attribute_name

log = logging.getLogger(__name__)

_UNNAMED_INDEX = "__index_level_"  # as pandas writes it to Parquet


class EntryFrame:
    def __init__(self, table: Any, needs_content: bool = True) -> None:
        is_pandas = hasattr(table, "iloc")
        if is_pandas and table.index.name is not None and table.index.name not in table.columns:
            table = table.reset_index()
        table = table if is_pandas else pa.table(table)
        names = list(table.columns if is_pandas else table.column_names)
        if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise InvalidRequest(f"The table has two columns {quote(twice[0])}.", "entries")
        names = [name for name in names if not str(name).startswith(_UNNAMED_INDEX)]

        def could_be_ids(name: str) -> bool:
            if not needs_content:  # In a small patch, any column may look like unique ids.
                return False  # A wrong guess would replace other entries.
            column = _from_pandas(name, table[name]) if is_pandas else table[name]
            return column is not None and is_key(column)

        fields = find_fields(names, could_be_ids, needs_content)
        if "id" not in fields and (others := list(filter(may_name_ids, names))):
            log.warning("No column is named id, and these were not read as ids: %s", quote(others))
        self._size = len(table)
        self._fields = {
            field: table[name].to_numpy(object) if is_pandas else table[name].combine_chunks()
            for field, name in fields.items()
        }
        further = {str(name): table[name] for name in names if name not in fields.values()}
        if is_pandas:
            further = {name: _from_pandas(name, column) for name, column in further.items()}
        self._attributes = as_attributes(further).arrays

    def slices(self, size: int) -> Iterator[tuple[list[dict[str, Any]], Columns]]:
        """Yields `size` entries at a time: the entries without attributes, and their attributes."""
        for start in range(0, self._size, size):
            part = slice(start, start + size)
            rows = zip(*(column[part].tolist() for column in self._fields.values()), strict=True)
            entries = [dict(zip(self._fields, row, strict=True)) for row in rows]
            yield entries, Columns({name: array[part] for name, array in self._attributes.items()})

    def objects(self) -> Iterator[dict[str, Any]]:
        for entries, columns in self.slices(limits.INLINE_ENTRIES):
            found = columns.read(np.arange(len(entries)))
            yield from (e | {"attributes": a} for e, a in zip(entries, found, strict=True))


def as_attributes(columns: Mapping[str, Any]) -> Columns:
    """Casts Arrow columns to the attributes' types. One that fits none is left out."""
    arrays: dict[str, Any] = {}

    def add(name: str, column: Any) -> None:
        array = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
        if array.null_count == len(array):
            return
        if name == "attributes" and pa.types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                add(field.name, child)
        elif name in arrays:
            raise InvalidRequest(f"The table has two columns {quote(name)}.", "entries")
        elif not is_attribute_name(name):
            log.warning("The column %s was not read: that is no attribute's name", quote(name))
        elif (converted := _convert(array)) is None:
            log.warning("The column %s was not read: no attribute is a %s", quote(name), array.type)
        else:
            arrays[name] = converted

    for name, column in columns.items():
        add(name, column)
    return Columns(arrays)


def _from_pandas(name: str, column: Any) -> Any:
    """Converts a pandas column to an Arrow array.

    Object columns are checked here, because Arrow would turn True among numbers into 1, and does
    not name the row when types are mixed.
    """
    if column.dtype != object:
        return pa.array(column, from_pandas=True)
    values = column.tolist()
    example = next(iter(column.dropna()), None)
    if name == "attributes" and type(example) is dict:
        arrays = to_columns([v if type(v) is dict else {} for v in values], 0).arrays
        if arrays:
            return pa.StructArray.from_arrays(list(arrays.values()), list(arrays))
        return pa.nulls(len(values))
    if not isinstance(example, str | int | float):  # such as dates, lists or embeddings
        try:
            return pa.array(values, from_pandas=True)
        except pa.ArrowException:
            pass  # `to_array` reports the faulty row.
    return to_array(name, values, 0)


def _convert(array: Any) -> Any | None:
    """Casts an array to one of the attribute types, or returns None if none fits."""
    kinds = pa.types
    if kinds.is_dictionary(array.type):
        array = array.dictionary_decode()
    type_ = array.type
    if kinds.is_boolean(type_):
        return array
    if kinds.is_integer(type_):
        extremes = pc.min_max(array).as_py().values()
        return array.cast(TYPES["number" if max(map(abs, extremes)) <= limits.NUMBER else "string"])
    if kinds.is_floating(type_) or kinds.is_decimal(type_):
        if type_ != TYPES["number"]:  # by way of its digits, so that 19.99 stays 19.99
            array = array.cast(pa.string()).cast(TYPES["number"])
        return without_negative_zero(pc.if_else(pc.is_nan(array), None, array))
    if _is_text(type_) or kinds.is_date(type_) or kinds.is_time(type_) or kinds.is_timestamp(type_):
        return array.cast(TYPES["string"])
    is_list = kinds.is_list(type_) or kinds.is_large_list(type_) or kinds.is_fixed_size_list(type_)
    if is_list and (_is_text(type_.value_type) or kinds.is_null(type_.value_type)):
        return array.cast(TYPES["list"])
    return None


def _is_text(type_: Any) -> bool:
    return type_ in (pa.string(), pa.large_string(), pa.string_view())

"""Entries' attributes as Arrow columns. Imported only when a catalog has attributes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ... import limits
from ...arrays import NONE, Bools, Floats, Ints, offsets
from ...errors import InvalidEntry, InvalidRequest, quote
from ...meter import charge
from ...plain import is_null, plain
from ...results import Attributes
from ...tables import cells
from ...tables.dates import is_time
from .ragged import Ragged
from .schema import (
    KINDS,
    Attribute,
    Kind,
    is_attribute_name,
    mixed_kinds,
    one_too_many,
)

TYPES: dict[Kind, Any] = {
    "string": pa.large_string(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
    "list": pa.large_list(pa.large_string()),
}
_KIND_OF_TYPE = {type_: kind for kind, type_ in TYPES.items()}
_COMPARISONS = {"$lt": "less", "$lte": "less_equal", "$gt": "greater", "$gte": "greater_equal"}
_HASHING, _PARSING = 4, 16  # They take about so many times as long as comparing does.
_OBJECT_BYTES = 64  # of a Python value, beside its characters
_SLICE_BYTES = 256 << 10


@dataclass(frozen=True)
class Times:
    """A text attribute, parsed as dates and times."""

    instants: Any  # by value, or by item of a list; null for other text
    are_times: Bools  # by row
    are_others: Bools  # by row: text that is neither a time nor the mark of a missing value


@dataclass(frozen=True, eq=False)
class Columns:
    """Arrow arrays of one length, each of one of `TYPES`. A null is a missing value."""

    arrays: dict[str, Any]
    _times: dict[str, Times] = field(default_factory=dict)

    @staticmethod
    def join(parts: Sequence["Columns | None"], lengths: Sequence[int]) -> "Columns":
        """Concatenates parts. If an attribute changes kind, only the last kind's values stay."""
        found = [{n: part.arrays[n] for n in part.schema()} if part else {} for part in parts]
        types = {name: array.type for arrays in found for name, array in arrays.items()}

        def piece(name: str, arrays: dict[str, Any], length: int) -> Any:
            is_there = name in arrays and arrays[name].type == types[name]
            return arrays[name] if is_there else pa.nulls(length, types[name])

        pieces = {name: list(map(piece, repeat(name), found, lengths)) for name in types}
        return Columns({name: pa.concat_arrays(arrays) for name, arrays in pieces.items()})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def schema(self) -> dict[str, Attribute]:
        """Returns the kind and count of each attribute that at least one row has."""
        return {
            name: Attribute(_KIND_OF_TYPE[array.type], len(array) - array.null_count)
            for name, array in self.arrays.items()
            if array.null_count < len(array)
        }

    def take(self, rows: Ints) -> "Columns":
        indices = pa.array(rows)
        taken = {name: array.take(indices) for name, array in self.arrays.items()}
        return Columns({n: array for n, array in taken.items() if array.null_count < len(array)})

    def overwritten(self, other: "Columns", rows: Ints) -> "Columns":
        """Row `i` gets the cells of `other`'s row `rows[i]`, empty or not, unless that is NONE."""
        indices = pa.array(rows, mask=rows == NONE)
        arrays = dict(self.arrays)
        for name, array in other.arrays.items():
            old = arrays[name] if name in arrays else pa.nulls(len(rows), array.type)
            if old.type != array.type:
                reason = mixed_kinds(name, _KIND_OF_TYPE[array.type], _KIND_OF_TYPE[old.type])
                raise InvalidRequest(f"It {reason}.", "entries")
            arrays[name] = pc.if_else(indices.is_valid(), array.take(indices), old)
        return Columns(arrays)

    def cells(self, name: str, rows: Ints, type_: Any) -> Any:
        """Returns an attribute of these rows. It is null for NONE, or if it is of another type."""
        if name not in self.arrays or self.arrays[name].type != type_:
            return pa.nulls(len(rows), type_)
        return self.arrays[name].take(pa.array(rows, mask=rows == NONE))

    def read(self, rows: Ints) -> list[Attributes]:
        found: list[Attributes] = [{} for _ in range(len(rows))]
        for name, array in self.take(rows).arrays.items():
            for attributes, value in zip(found, _as_python(array), strict=True):
                if value is not None:
                    is_whole = type(value) is float and value.is_integer()
                    attributes[name] = int(value) if is_whole else value
        return found

    def result_bytes(self) -> Ints:
        """Returns about how much memory each row takes once it is read."""
        sizes: Any = 0
        for name, array in self.arrays.items():
            sizes = sizes + _as_flags(array.is_valid()) * (_OBJECT_BYTES + len(name))
            if array.type == TYPES["string"]:
                sizes = sizes + _byte_lengths(array)
            elif array.type == TYPES["list"]:
                sizes = sizes + _add_up_by_list(
                    array, _byte_lengths(array.flatten()) + _OBJECT_BYTES
                )
        return np.asarray(sizes)

    def first_with(self, name: str) -> int:
        return int(pc.index(self.arrays[name].is_valid(), True).as_py())

    def has(self, name: str, kind: Kind) -> bool:
        return name in self.arrays and bool(self.arrays[name].type == TYPES[kind])

    def numbers(self, name: str) -> Floats:
        """Returns an attribute as floats. True becomes 1, and a missing value 0."""
        numbers: Floats = self.arrays[name].cast(pa.float64()).fill_null(0).to_numpy()
        return numbers

    def codes(self, name: str) -> Ragged:
        """Returns each row's values, or items of a list, as int32 numbers. Equal ones share one."""
        charge(_HASHING * (array := self.arrays[name]).nbytes)
        sizes = pc.list_value_length(array) if self.has(name, "list") else array.is_valid()
        codes = pc.dictionary_encode(self._values(name).drop_null()).indices
        return Ragged(offsets(sizes.cast(pa.int64()).fill_null(0).to_numpy()), np.array(codes))

    def present(self, name: str) -> Bools:
        return _as_flags(self.arrays[name].is_valid())

    def compare(self, name: str, operator: str, operands: tuple[Any, ...]) -> Bools:
        """Returns a mask of the rows with a value that satisfies `$in` or a comparison like `$lt`.

        Text that is a date or a time is compared as a point in time.
        """
        values = self._values(name)
        charge(values.nbytes * (_HASHING if len(operands) > 1 or self.has(name, "list") else 1))
        wanted = pa.array(operands, values.type)
        has_times = values.type == TYPES["string"] and any(map(is_time, operands))
        times = cells.instants(wanted).drop_null() if has_times else ()
        holds = np.zeros(len(values), np.bool_)
        if len(times) < len(wanted):
            holds |= _test(values, operator, wanted)
        if len(times):
            holds |= _test(self.times(name).instants, operator, times)
        return self._by_row(name, holds)

    def any_string(self, test: Callable[[Any], Any]) -> Bools:
        """Returns a mask of the rows in which some string passes `test`, in any attribute."""
        passes = np.zeros(max(map(len, self.arrays.values()), default=1), np.bool_)
        for name in self.arrays:
            if self.has(name, "string") or self.has(name, "list"):
                passes |= self._by_row(name, _as_flags(test(self._values(name))))
        return passes

    def times(self, name: str) -> Times:
        """Parses a text attribute as times, and caches the result.

        Caching by filter would not help: one such as "the last seven days" differs in every
        request.
        """
        if name not in self._times:
            charge(_PARSING * self.arrays[name].nbytes)
            instants = cells.instants(values := self._values(name))
            are_times = _as_flags(instants.is_valid())
            are_others = ~are_times & ~_as_flags(cells.are_gaps(values))
            by_row = self._by_row(name, are_times), self._by_row(name, are_others)
            self._times[name] = Times(instants, *by_row)
        return self._times[name]

    def check(self, first: int) -> None:
        """Refuses a row that is past a limit. `first` is the first row's index among entries."""
        sizes: Any = 0
        for name, array in self.arrays.items():
            if array.type == TYPES["number"]:
                _refuse(np.abs(self.numbers(name)) > limits.NUMBER, first, _too_large(name))
            elif array.type == TYPES["string"]:
                sizes = sizes + _byte_lengths(array)
            elif array.type == TYPES["list"]:
                items = array.flatten()
                nulls = _add_up_by_list(array, _as_flags(items.is_null()))
                _refuse(nulls > 0, first, f"has a null in its attribute {quote(name)}")
                sizes = sizes + _add_up_by_list(array, _byte_lengths(items) + 1)
        most = limits.ATTRIBUTE_BYTES
        _refuse(np.asarray(sizes) > most, first, f"has more than {most} bytes of attributes")

    def _values(self, name: str) -> Any:
        """Returns an attribute's values. Lists are flattened into their items."""
        return self.arrays[name].flatten() if self.has(name, "list") else self.arrays[name]

    def _by_row(self, name: str, by_value: Bools) -> Bools:
        """Turns flags per value into flags per row. A list is flagged if any of its items is."""
        is_list = self.has(name, "list")
        return _add_up_by_list(self.arrays[name], by_value) > 0 if is_list else by_value


def to_columns(objects: Sequence[dict[Any, Any]], first: int) -> Columns:
    """Builds columns from one dict per entry. `first` is the first's index among all entries."""
    arrays = {}
    for count, name in enumerate(dict.fromkeys(chain.from_iterable(objects))):
        if count >= limits.ATTRIBUTES or not is_attribute_name(name):
            rule = f"up to {limits.ATTRIBUTE_NAME} characters that do not begin with $"
            reason = f"has an attribute called {quote(name)}; give a string of {rule}"
            at = next(at for at, attributes in enumerate(objects) if name in attributes)
            raise InvalidEntry(
                first + at, one_too_many(name) if is_attribute_name(name) else reason
            )
        array = to_array(name, list(map(dict.get, objects, repeat(name))), first)
        if array is not None:
            arrays[name] = array
    return Columns(arrays)


def to_array(name: str, values: list[Any], first: int) -> Any | None:
    """Converts one attribute's values to an Arrow array, or returns None if all are missing.

    None and NaN mark a missing value.
    """
    kind = _common_kind(values)
    if kind is None:
        values = [None if is_null(value := plain(given)) else value for given in values]
        values = [list(map(plain, v)) if type(v) is list else v for v in values]
        kind = _check_each(name, values, first)
    if kind is None:
        return None
    try:
        array = pa.array(values, TYPES[kind], from_pandas=True)
    except (pa.ArrowException, OverflowError):  # an integer that no double equals
        _check_each(name, values, first)
        raise
    return without_negative_zero(array) if kind == "number" else array


def are_equal(first: Any, second: Any) -> Bools:
    """Compares two arrays of one type, cell by cell. Two missing values are equal."""
    if first.type == TYPES["list"]:
        separator = pa.scalar("\0", TYPES["string"])
        first, second = pc.binary_join(first, separator), pc.binary_join(second, separator)
    return _as_flags(pc.equal(first, second)) | _as_flags(
        pc.and_(first.is_null(), second.is_null())
    )


def without_negative_zero(numbers: Any) -> Any:
    """Turns -0.0 into 0.0, since `$in` compares bits and would not match the two."""
    return pc.add(numbers, 0.0)


def _common_kind(values: list[Any]) -> Kind | None:
    """Returns the kind that all the values share, without a Python loop over them.

    Returns None unless they are all valid and of plain JSON types.
    """
    kinds = set(map(KINDS.get, set(map(type, values)) - {NoneType}))
    if kinds == {"list"} and set(map(type, chain.from_iterable(filter(None, values)))) - {str}:
        return None
    return kinds.pop() if len(kinds) == 1 else None


def _check_each(name: str, values: list[Any], first: int) -> Kind | None:
    common: Kind | None = None
    for number, value in enumerate(values, first):
        if value is None:
            continue
        kind = KINDS.get(type(value))
        if kind is None or (kind == "list" and any(type(item) is not str for item in value)):
            kinds = "a string, a number, a boolean or a list of strings"
            reason = f"has {quote(value)} as its attribute {quote(name)}; give {kinds}"
            raise InvalidEntry(number, reason)
        if kind == "number" and abs(value) > limits.NUMBER:
            raise InvalidEntry(number, _too_large(name))
        if kind != (common := common or kind):
            raise InvalidEntry(number, mixed_kinds(name, kind, common))
    return common


def _as_python(array: Any) -> Iterator[Any]:
    """Converts a slice at a time, so that other threads get the GIL in between."""
    step = max(1, len(array) * _SLICE_BYTES // max(1, array.nbytes))
    for start in range(0, len(array), step):
        yield from array[start : start + step].to_pylist()


def _test(values: Any, operator: str, wanted: Any) -> Bools:
    if operator == "$in" and len(wanted) != 1:
        return _as_flags(pc.is_in(values, wanted))
    return _as_flags(pc.call_function(_COMPARISONS.get(operator, "equal"), [values, wanted[0]]))


def _as_flags(booleans: Any) -> Bools:
    flags: Bools = booleans.fill_null(False).to_numpy(zero_copy_only=False)
    return flags


def _too_large(name: str) -> str:
    return f"has a number beyond ±2^53 as its attribute {quote(name)}; give it as a string"


def _refuse(is_faulty: Bools, first: int, reason: str) -> None:
    if is_faulty.any():
        raise InvalidEntry(first + int(is_faulty.argmax()), reason)


def _byte_lengths(strings: Any) -> Ints:
    lengths: Ints = pc.binary_length(strings).fill_null(0).to_numpy()
    return lengths


def _add_up_by_list(lists: Any, by_item: Ints | Bools) -> Ints:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    sums = np.zeros(len(by_item) + 1, np.int64)
    by_item.cumsum(out=sums[1:])
    by_list: Ints = np.diff(sums[lengths.cumsum()], prepend=0)
    return by_list

"""Parses a request's attribute filters into cacheable values, and matches them against rows."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from ... import limits
from ...arrays import NONE, Bools
from ...errors import InvalidRequest, nearest, quote
from ...plain import plain
from ...tables.dates import DAY_OR_MONTH_FIRST, LIKE_A_DATE, is_time
from ..entries.rows import Rows
from ..entries.schema import KINDS, Kind
from ..entries.table import EntryTable

if TYPE_CHECKING:
    from ..entries.attributes import Columns

_ORDERS = ("$lt", "$lte", "$gt", "$gte")
_OPERATORS = ("$eq", "$ne", *_ORDERS, "$in", "$nin", "$exists")
_JOINS = ("$and", "$or")
_WRITE_ISO = "write dates as 2024-01-31, and times as 2024-01-31T10:00:00Z"


@dataclass(frozen=True)
class Condition:
    """Tests that an attribute exists, or has a value in `operands` or passing a comparison."""

    attribute: str
    kind: Kind
    operator: str  # "$in", "$exists", or one of `_ORDERS`
    operands: tuple[Any, ...]
    is_negated: bool

    @property
    def attributes(self) -> frozenset[str]:
        return frozenset([self.attribute])

    def matches(self, rows: Rows) -> Bools:
        """Returns a mask of the rows that pass."""
        name, kind, test = self.attribute, self.kind, (self.operator, self.operands)
        if self.operator == "$exists":
            holds = rows.scan(name, kind, lambda columns: columns.present(name), np.bool_)
        else:
            holds = rows.scan(name, kind, lambda columns: columns.compare(name, *test), np.bool_)
        return ~holds if self.is_negated else holds


@dataclass(frozen=True)
class Join:
    needs_all: bool
    parts: tuple["Filter", ...]

    @property
    def attributes(self) -> frozenset[str]:
        return frozenset[str]().union(*(part.attributes for part in self.parts))

    def matches(self, rows: Rows) -> Bools:
        if not self.parts:
            return np.ones(len(rows), np.bool_)
        join = np.logical_and if self.needs_all else np.logical_or
        return reduce(join, (part.matches(rows) for part in self.parts))


Filter = Condition | Join


class FilterReader:
    """Reads the filters of one request, which share its limits."""

    def __init__(self, entries: EntryTable) -> None:
        self._entries, self._schema, self._field = entries, entries.schema, "filter"
        self._conditions = self._values = self._characters = 0

    def read(self, data: Any, path: str = "filter") -> Filter:
        """Parses a filter. `path` is its place in the request, such as "boost[2].filter"."""
        self._field = path.partition("[")[0]
        return self._read(data, path, depth=0)

    def kind_of(self, attribute: Any, path: str) -> Kind:
        if type(attribute) is str and attribute in self._schema:
            return self._schema[attribute].kind
        advice = nearest(str(attribute), self._schema) if self._schema else "They have none."
        message = f"{path} names the attribute {quote(attribute)}, which no entry has. {advice}"
        raise InvalidRequest(message, path.partition("[")[0].partition(".")[0])

    def _read(self, data: Any, path: str, depth: int) -> Filter:
        if not isinstance(data, Mapping):
            example = '{"price": {"$lt": 20}}'
            raise self._error(f"{path} must be an object such as {example}, not {quote(data)}")
        if not data:
            self._count(0)
        parts: list[Filter] = []
        for key, value in data.items():
            if key in _JOINS:
                parts.append(self._join(key, plain(value), f"{path}.{key}", depth + 1))
            elif str(key).startswith("$"):
                problem = "where an attribute, $and or $or belongs"
                raise self._error(f"{path} has {quote(key)} {problem}")
            else:
                parts += self._conditions_on(key, value, path)
        return parts[0] if len(parts) == 1 else Join(True, tuple(parts))

    def _join(self, operator: str, filters: Any, path: str, depth: int) -> Filter:
        if depth > limits.FILTER_DEPTH:
            raise self._error(f"$and and $or may nest {limits.FILTER_DEPTH} deep in a filter")
        if type(filters) is not list or not filters:
            raise self._error(f"{path} must be a list of one or more filters")
        parts = (self._read(item, f"{path}[{at}]", depth) for at, item in enumerate(filters))
        return Join(operator == "$and", tuple(parts))

    def _conditions_on(self, attribute: Any, tests: Any, path: str) -> list[Filter]:
        kind, path = self.kind_of(attribute, path), f"{path}.{attribute}"
        if not isinstance(tests, Mapping):
            return [self._condition(attribute, kind, "$eq", tests, path)]
        if not tests:
            raise self._error(f"{path} needs a value, or one of {', '.join(_OPERATORS)}")
        if unknown := [operator for operator in tests if operator not in _OPERATORS]:
            raise self._error(f"{path} has {quote(unknown[0])}; use one of {', '.join(_OPERATORS)}")
        return [self._condition(attribute, kind, o, tests[o], f"{path}.{o}") for o in tests]

    def _condition(self, name: str, kind: Kind, operator: str, given: Any, path: str) -> Filter:
        given, takes_list = plain(given), operator in ("$in", "$nin")
        if takes_list != (type(given) is list):
            problem = "must be a list" if takes_list else "takes one value; for several, use $in"
            raise self._error(f"{path} {problem}")
        if operator in _ORDERS and kind == "boolean":
            raise self._error(f"{path} needs an order, and {quote(name)} holds booleans")
        values = list(map(plain, given)) if takes_list else [given]
        self._count(len(values))
        if operator == "$exists":
            if type(given) is not bool:
                raise self._error(f"{path} must be true or false, not {quote(given)}")
            return Condition(name, kind, operator, (), is_negated=not given)
        if operator in _ORDERS:
            operand = self._operand(name, kind, given, path)
            self._check_order(name, operand, path)
            return Condition(name, kind, operator, (operand,), is_negated=False)

        operands = tuple(self._operand(name, kind, v, path) for v in values if v is not None)
        self._check_dates(name, operands, path)
        among = Condition(name, kind, "$in", operands, is_negated=operator in ("$ne", "$nin"))
        if None not in values:
            return among
        missing = replace(among, operator="$exists", operands=(), is_negated=not among.is_negated)
        return Join(among.is_negated, (among, missing))

    def _check_order(self, name: str, operand: Any, path: str) -> None:
        """Refuses a comparison that would order dates as text."""
        if type(operand) is not str:
            return
        if re.match(DAY_OR_MONTH_FIRST, operand):
            raise self._error(f"{path} has {quote(operand)}; {_WRITE_ISO}")
        if is_time(operand):
            value = self._find(name, lambda columns: columns.times(name).are_others)
            if value is not None:
                problem = f"compares times, and an entry's {quote(name)} is {quote(value)}"
                raise self._error(f"{path} {problem}; in the catalog, {_WRITE_ISO}")
        else:
            self._check_dates(name, (operand,), path)

    def _check_dates(self, name: str, operands: tuple[Any, ...], path: str) -> None:
        """Refuses a malformed date if the attribute holds times, since it would match nothing."""
        like_dates = (text for text in map(str, operands) if re.match(LIKE_A_DATE, text))
        dates = [text for text in like_dates if not is_time(text)]
        if dates and self._find(name, lambda columns: columns.times(name).are_times):
            raise self._error(f"{path} has {quote(dates[0])}; {_WRITE_ISO}")

    def _find(self, name: str, test: Callable[["Columns"], Bools]) -> Any:
        """Returns the attribute's value in the first entry that passes `test`, or None."""
        rows, passes = self._entries.rows, self._entries.scan(name, test, np.bool_)
        found = np.flatnonzero(passes[rows] & (rows != NONE)) if passes.any() else ()
        return self._entries.attributes(np.array(found[:1]))[0][name] if len(found) else None

    def _operand(self, name: str, kind: Kind, value: Any, path: str) -> Any:
        wanted = "string" if kind == "list" else kind
        if KINDS.get(type(value)) != wanted:
            problem = f"compares {quote(name)}, which holds {wanted}s, with {quote(value)}"
            raise self._error(f"{path} {problem}")
        if wanted == "string":
            self._characters += len(value)
            if self._characters > limits.FILTER_CHARACTERS:
                most = limits.FILTER_CHARACTERS
                raise self._error(f"A request's filters may hold {most} characters")
        if wanted != "number":
            return value
        if not abs(value) <= limits.NUMBER:
            raise self._error(f"{path} has {quote(value)}; numbers lie within ±2^53")
        return value + 0.0  # which also makes -0.0 a plain zero

    def _count(self, values: int) -> None:
        """Counts one condition and its values against the request's limits."""
        self._conditions, self._values = self._conditions + 1, self._values + values
        if self._conditions > limits.FILTER_CONDITIONS:
            raise self._error(f"A request's filters may have {limits.FILTER_CONDITIONS} conditions")
        if self._values > limits.FILTER_VALUES:
            raise self._error(f"A request's filters may list {limits.FILTER_VALUES} values")

    def _error(self, message: str) -> InvalidRequest:
        return InvalidRequest(f"{message}.", self._field)

"""Parses a column of text as ids, numbers, booleans, times or lists.

Each function takes a whole Arrow column, whose empty cells are null, and returns one.
"""

import json
import re
from ast import literal_eval
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from .. import limits
from .dates import LIKE_A_DATE, LOCAL_TIME, ZONED_TIME

Column = Any  # an Arrow array

# How spreadsheets, pandas, R and databases mark a missing value.
# In a column of text, these stay text.
_MISSING = (
    r"(?i)|n/?a|nan|nat|null|none|<na>|\\n|\?|[-\p{Pd}]+"
    r"|#(n/a|div/0!|value!|ref!|num!|null!|name\?)|0000-00-00( 00:00:00)?"
)
_CURRENCY = r"\p{Sc}"
_GROUPING = r"[\p{Zs}'\x{2019}]"  # between thousands, in any country
_EXPONENT = "([eE][+-]?[0-9]{1,3})"
_LOOKS_NUMERIC = rf"([-+({_CURRENCY}]|[A-Z]{{3}} ?)*\d[\d.,'\p{{Zs}}]*([%){_CURRENCY}]|[A-Z]{{3}})?"

_DATE_ORDERS = {  # each with the groups that hold its year, month and day
    r"(\d{4})[./-](\d\d?)[./](\d\d?)": r"\1-\2-\3",
    r"(\d\d?)[./-](\d\d?)[./-](\d{4})": r"\3-\2-\1",
    r"(\d\d?)[/-](\d\d?)[/-](\d{4})": r"\3-\1-\2",
}

_BEFORE_CAST = {r"(\.\d{6})\d+": r"\1", " UTC$": "Z", r" ([+-][\d:]+)$": r"\1"}

_TOKEN_ID = "[0-9]{1,18}"
# A bare 1,234 is refused: a spreadsheet writes one number so.
_TOKEN_IDS = rf"{_TOKEN_ID}((\s*,)?\s+{_TOKEN_ID})*|\[\s*({_TOKEN_ID}[,\s]+)*({_TOKEN_ID}\s*)?\]"
MARKER = r"<[^<>\s]+>"
MARKERS = rf"({MARKER}[,\s]*)+"
_QUOTED = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_QUOTED_LIST = rf"\[\s*(({_QUOTED})[,\s]*)*\]"  # of JSON, Python or NumPy


class BadCell(Exception):
    """A cell that cannot be read. `problem` completes a sentence that starts by naming the cell."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


class StaysText(BadCell):
    """A cell that keeps its column from being numbers or times. Keeping it as text is safe."""


def values(column: Column, may_be_european: bool) -> Column:
    """Parses a column of only booleans, numbers, dates (to ISO) or lists. Others stay text.

    With `may_be_european`, a point may separate thousands, so 1.200 could be 1.2 or 1200.
    """
    cells = _without_gaps(column)
    if cells.null_count == len(cells):
        return column
    if _all(cells, "(?i)true|false"):
        return pc.starts_with(cells, "t", ignore_case=True)
    if _all(cells, _QUOTED_LIST):
        return _quoted_lists(cells)
    if _all(cells, f"{LIKE_A_DATE}.*"):
        return _iso_dates(cells)
    numbers = _numbers(cells, may_be_european)
    return column if numbers is None else numbers


def ids(column: Column) -> Column:
    """Parses ids as text, which keeps 007. Undoes pandas' 1.0 for 1 in a column with gaps."""
    rounded = _matches(column, r"\d(\.\d+)?[eE]\+\d+")
    _refuse(rounded, "was rounded when the file was saved; save ids as text")
    numbers = _without_gaps(column)
    if numbers.null_count < len(numbers) and _all(numbers, r"-?\d+(\.0)?"):
        return pc.replace_substring(numbers, ".0", "")
    return column


def id_lists(column: Column) -> Column:
    """Parses cells into lists of ids. A cell is one id, or a list like [7, 8] or ["a", "b"]."""
    are_listed = _matches(column, r"(?s)\[.*\]")
    numbers = _keep(column, _matches(column, r"\[[-\d.,\s]*\]"))
    whole = pc.replace_substring_regex(numbers, r"\.0?([,\s\]])", r"\1")
    quoted = pc.replace_substring_regex(whole, r"[-\d.]+", r'"\0"')
    listed = pc.coalesce(quoted, _keep(column, are_listed))
    _refuse(pc.invert(_matches(listed, _QUOTED_LIST)), 'is no list such as [7, 8] or ["a", "b"]')
    single = pc.split_pattern(ids(_keep(column, pc.invert(are_listed))), "\0")
    return pc.coalesce(_quoted_lists(listed), single)


def token_ids(column: Column) -> Column:
    _refuse(pc.invert(_matches(column, _TOKEN_IDS)), "is no list such as 5 17 3 or [5, 17, 3]")
    spaced = pc.replace_substring(pc.utf8_trim(column, "[], \t\n"), ",", " ")
    return pc.utf8_split_whitespace(_keep(spaced, pc.not_equal(spaced, ""))).cast(
        pa.list_(pa.int64())
    )


def token_names(column: Column) -> Column:
    are_listed = _matches(column, r"""(?s)\[['"].*""")
    are_broken = pc.and_(are_listed, pc.invert(_matches(column, _QUOTED_LIST)))
    _refuse(are_broken, 'is no list such as <a_1> <b_2> or ["<a_1>", "<b_2>"]')
    apart = pc.replace_substring(pc.replace_substring(column, ">,", ">"), "><", "> <")
    words = pc.utf8_split_whitespace(pc.if_else(_matches(column, MARKERS), apart, column))
    return pc.coalesce(_quoted_lists(_keep(column, are_listed)), words)


def instants(column: Column) -> Column:
    """Parses ISO dates and times into timestamps, and other text to null. No zone means UTC."""
    cells = pc.replace_substring(column, "/", "-")
    for pattern, replacement in _BEFORE_CAST.items():
        if pc.any(pc.match_substring_regex(cells, pattern)).as_py():  # faster than replacing
            cells = pc.replace_substring_regex(cells, pattern, replacement)
    utc = pa.timestamp("us", "UTC")
    zoned = _keep(cells, _matches(cells, ZONED_TIME)).cast(utc)
    local = _keep(cells, _matches(cells, LOCAL_TIME)).cast(pa.timestamp("us"))
    return pc.coalesce(zoned, local.cast(utc))


def are_text(column: Column) -> bool:
    return column.type in (pa.string(), pa.large_string())


def are_gaps(column: Column) -> Column:
    return _matches(column, _MISSING).fill_null(True)


def _numbers(cells: Column, may_be_european: bool) -> Column | None:
    plain = _number_pattern(r"\.", None)
    if not may_be_european and _all(cells, plain):
        return _exact(cells.cast(pa.float64()))
    are_numeric = _matches(cells, f"{_LOOKS_NUMERIC}|{plain}")
    if pc.mean(are_numeric).as_py() < 0.5:
        return None

    if _all(cells, r"\(\d+\)"):  # such as years
        return None
    # Accountants write -5 as (5).
    bare = pc.replace_substring_regex(cells, r"^\((.*)\)$|^\x{2212}(.*)", r"-\1\2")
    signs = pc.struct_field(pc.extract_regex(bare, f"(?P<sign>{_CURRENCY})"), 0)
    if currency := next(iter(signs.drop_null().slice(0, 1).to_pylist()), ""):
        if (row := _first(pc.not_equal(signs, currency))) is not None:
            raise StaysText(row, f"is in another currency than {currency}")
        pattern = rf"^(-?){_CURRENCY}\p{{Zs}}?|\p{{Zs}}?{_CURRENCY}$"
        bare = pc.replace_substring_regex(bare, pattern, r"\1")

    readings, misfits = [], []
    for decimal, grouping in (r"\.", ","), (",", r"\."):
        fits = _matches(bare, _number_pattern(decimal, f"({grouping}|{_GROUPING})"))
        if (row := _first(pc.invert(fits))) is not None:
            misfits.append(row)
            continue
        digits = pc.replace_substring_regex(bare, f"{grouping}|{_GROUPING}", "")
        readings.append(pc.replace_substring(digits, ",", ".").cast(pa.float64()))
    if not readings:
        raise StaysText(max(misfits), "is no number in a form such as 1234.5")
    if currency not in ("$", "£") and (row := _difference(readings)) is not None:
        first, second = (f"{reading[row].as_py():.15g}" for reading in readings)
        raise BadCell(row, f"may be {first} or {second}; write it as one of those")
    return _exact(readings[0])


def _number_pattern(decimal: str, grouping: str | None) -> str:
    """Returns a regex for numbers.

    It rejects a leading zero or plus sign, which marks a code such as a postal code or phone
    number.
    """
    whole = r"0|[1-9]\d*" + (rf"|[1-9]\d{{0,2}}({grouping}\d{{3}})+" if grouping else "")
    return rf"-?(({whole})({decimal}\d+)?|{decimal}\d+){_EXPONENT}?"


def _exact(numbers: Column) -> Column:
    if (row := _first(pc.greater_equal(pc.abs(numbers), float(limits.NUMBER)))) is not None:
        raise StaysText(row, "is too large to be kept exactly as a number")
    return numbers


def _iso_dates(cells: Column) -> Column:
    if instants(cells).null_count == cells.null_count and not _all(cells, r"\d{4}/.*"):
        return cells
    readings, misfits = [], []
    for pattern, order in _DATE_ORDERS.items():
        iso = pc.replace_substring_regex(cells, rf"^{pattern}\b", order)
        for _ in range(2):  # One pass cannot pad two numbers that share a hyphen.
            iso = pc.replace_substring_regex(iso, r"([- ])(\d)\b", r"\10\2")
        if (row := _first(pc.and_(instants(iso).is_null(), cells.is_valid()))) is None:
            readings.append(iso)
        else:
            misfits.append(row)
    if not readings:
        raise StaysText(max(misfits), "is no date in a form such as 2024-01-31")
    if (row := _difference(readings)) is not None:
        raise StaysText(row, "may be {} or {}".format(*(each[row].as_py() for each in readings)))
    return readings[0]


def _quoted_lists(cells: Column) -> Column:
    distinct = cells.dictionary_encode()

    def lists() -> Iterator[list[str]]:
        for cell in distinct.dictionary.to_pylist():
            try:
                yield _unquote(cell)
            except (ValueError, SyntaxError) as error:
                row = pc.index(cells, cell).as_py()
                raise StaysText(row, "has a backslash that stands for no character") from error

    return pa.array(lists(), pa.list_(cells.type)).take(distinct.indices)


def _unquote(cell: str) -> list[str]:
    quoted = re.findall(_QUOTED, cell)
    if "\\" not in cell:
        return [item[1:-1] for item in quoted]
    found = [json.loads(item) if item[0] == '"' else literal_eval(item) for item in quoted]
    "".join(found).encode()  # An escape may stand for half a character.
    return found


def _difference(readings: list[Column]) -> int | None:
    """Returns the first row in which two readings of a column differ, if any."""
    return _first(pc.not_equal(readings[0], readings[-1]))


def _without_gaps(column: Column) -> Column:
    return _keep(column, pc.invert(are_gaps(column)))


def _keep(column: Column, wanted: Column) -> Column:
    return pc.if_else(wanted, column, None)


def _matches(column: Column, pattern: str) -> Column:
    return pc.match_substring_regex(column, f"^(?:{pattern})$")


def _all(column: Column, pattern: str) -> bool:
    """Whether all cells match. A few are tried first, which rules out most patterns cheaply."""
    parts = column.slice(0, 64), column
    return all(pc.all(_matches(part, pattern), min_count=0).as_py() for part in parts)


def _first(flags: Column) -> int | None:
    row: int = pc.index(flags, True).as_py()
    return None if row < 0 else row


def _refuse(are_faulty: Column, problem: str) -> None:
    if (row := _first(are_faulty)) is not None:
        raise BadCell(row, problem)

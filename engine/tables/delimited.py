"""Reads CSV and TSV as columns of text. A file may have a title, or be several files joined.

Python's csv module cuts the rows into cells, since it counts lines and is strict. Arrow's reader
would take all that follows an unclosed quotation mark for one cell, and say nothing.
"""

import csv
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import Ints
from ..errors import LoadError, quote
from .files import error_at, read_lines
from .names import may_name_ids, normalized

SEPARATORS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # the usual one first
_TITLE_LINES = 100
_SURE = 4  # the weight of two known names, such as id and text
_BATCH = 4096  # rows that are Python objects at once


@dataclass(frozen=True)
class Expected:
    """The column names that tell a header from a title and from data rows."""

    names: Collection[str]
    synonyms: Collection[str] = ()  # These count only if a row has none of `names`.

    def weight(self, cells: Sequence[str]) -> int:
        """Scores how much a row looks like the header."""
        names = set(map(normalized, cells))
        known = 2 * len(names.intersection(self.names)) or not names.isdisjoint(self.synonyms)
        return known + 2 * (len(names - {""}) > 1 and any(map(may_name_ids, cells)))


@dataclass(frozen=True)
class Delimited:
    columns: pa.Table  # without white space around the cells, and null where they are empty
    lines: Ints  # the line on which each row begins
    separator: str


def read_delimited(path: Path, expected: Expected) -> Delimited:
    lines = read_lines(path)
    head = list(islice(lines, _TITLE_LINES))
    title, separator = _find_header(head, path, expected)
    reader = _Reader(path, expected, separator)
    return reader.read(chain(head[title:], lines), title)


def read_header(path: Path, expected: Expected) -> list[str]:
    """Returns the names that `read_delimited` would find, without reading the rows."""
    head = list(islice(read_lines(path), _TITLE_LINES))
    title, separator = _find_header(head, path, expected)
    return next(csv.reader([head[title][:8192]], delimiter=separator, skipinitialspace=True))


def _find_header(head: list[str], path: Path, expected: Expected) -> tuple[int, str]:
    """Returns the number of lines above the header, and the separator."""
    rows = [
        (number, separator, cells)
        for number, line in enumerate(head)
        for separator in SEPARATORS[path.suffix.lower()]
        for cells in csv.reader([line[:8192]], delimiter=separator, skipinitialspace=True)
        if any(map(str.strip, cells))
    ]
    if not rows:
        raise LoadError(f"{path} has no header row.")
    best = max(rows, key=lambda row: (expected.weight(row[2]), -row[0], len(row[2])))
    weight, above = expected.weight(best[2]), [row for row in rows if row[0] < best[0]]
    # The best match may be a data row that holds a name by chance, so look for a header above it.
    for number, separator, cells in above:
        has_rows = number < above[-1][0]
        is_wide = separator == best[1] and _width(cells) >= _width(best[2])
        if has_rows and normalized(cells[0]) in expected.names:
            return number, separator
        if is_wide and weight < _SURE and (expected.weight(cells) or (has_rows and len(cells) > 1)):
            return number, separator
    return best[:2]


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class _Reader:
    def __init__(self, path: Path, expected: Expected, separator: str) -> None:
        self._path, self._expected, self._separator = path, expected, separator
        self._header: list[str] = []
        self._rows: list[list[str]] = []  # rows that are not yet in `_parts`
        self._parts: list[pa.Table] = []
        self._lines = array("q")

    def read(self, lines: Iterator[str], title: int) -> Delimited:
        """Reads the table. `lines` begin with the header, which has `title` lines above it."""
        rows = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        number = title + 1
        try:
            self._begin(next(rows), number)
            names = {"id", *self._expected.names, *(cell.lower() for cell in self._header)} - {""}
            number = title + rows.line_num + 1
            for cells in rows:
                if first := cells[0] or "".join(cells) if cells else "":
                    if first.strip().lower() in names and self._is_header(cells, number):
                        self._begin(cells, number)
                    elif not first.isspace() or "".join(cells).strip():
                        self._add(cells, number)
                number = title + rows.line_num + 1
        except csv.Error as error:
            advice = 'put a cell that begins with " in quotes, and double each " in it'
            raise self._error(number, f"{error}; {advice}") from error
        self._flush()
        columns = pa.concat_tables(self._parts, promote_options="default").combine_chunks()
        return Delimited(columns, np.asarray(self._lines), self._separator)

    def _is_header(self, cells: list[str], number: int) -> bool:
        """Whether this is another file's header, and not a row with a word such as "text"."""
        old, new = (set(map(normalized, row)) - {""} for row in (self._header, cells))
        if len(new) > 1:
            return len(new & {"id", *old, *self._expected.names}) > 1
        is_named = not old.isdisjoint(self._expected.names)
        if len(old) == 1 and (cells == self._header or not (is_named or new == old)):
            problem = f"{quote(cells[0])} may be a header or a row; delete the line above or this"
            raise self._error(number, f"{problem} one, or write the header in another letter case")
        return False

    def _begin(self, cells: list[str], number: int) -> None:
        header = [cell.strip() for cell in cells]
        names = [normalized(cell) for cell in header if cell]
        if twice := [name for at, name in enumerate(names) if name in names[:at]]:
            raise self._error(number, f"there are two columns {quote(twice[0])}")
        if self._header:
            if ("id" in names) != ("id" in map(normalized, self._header)):
                raise self._error(number, "this is a second header, and only one of them has id")
            self._flush()
        spellings = {normalized(n): n for part in self._parts[-1:] for n in part.column_names}
        self._header = [spellings.get(normalized(cell), cell) for cell in header]

    def _add(self, cells: list[str], number: int) -> None:
        if len(cells) > len(self._header) and "".join(cells[len(self._header) :]).strip():
            problem = f"more cells than the header {quote(self._header)} has"
            raise self._error(number, f"{problem}; quote a cell that holds the separator")
        self._rows.append(cells)
        self._lines.append(number)
        if len(self._rows) == _BATCH:
            self._flush()

    def _flush(self) -> None:
        columns, first = {}, len(self._lines) - len(self._rows)
        joined = f"\ufeff{self._header[0]}"
        for name, *cells in zip_longest(self._header, *self._rows):
            if name:
                column = pc.utf8_trim_whitespace(pa.array(cells, pa.large_string()))
                if (row := pc.index(pc.ends_with(column, joined), True).as_py()) >= 0:
                    problem = "another file's header begins in mid-line; put a line break before it"
                    raise self._error(self._lines[first + row], problem)
                columns[name] = pc.if_else(pc.equal(column, ""), None, column)
        self._parts.append(pa.table(columns))
        self._rows = []

    def _error(self, number: int, problem: str) -> LoadError:
        return error_at(self._path, f"line {number}", problem)

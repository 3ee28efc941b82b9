"""A table from a file: CSV, TSV or Parquet."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..arrays import Ints
from ..errors import LoadError, quote
from . import cells
from .cells import BadCell, Column, StaysText
from .delimited import Expected, read_delimited
from .files import error_at

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Table:
    """A file's columns. Parquet's are typed; those of CSV and TSV are text until they are read."""

    path: Path
    columns: pa.Table
    lines: Ints | None = None  # each row's line number, for a text file
    separator: str | None = None

    @staticmethod
    def open(path: Path, expected: Expected) -> "Table":
        if path.suffix.lower() != ".parquet":
            found = read_delimited(path, expected)
            return Table(path, found.columns, found.lines, found.separator)
        try:
            with path.open("rb") as file:
                columns = pq.ParquetFile(file).read()
        except (pa.ArrowException, OSError) as error:
            raise LoadError(f"Cannot read {path} as Parquet: {error}") from error
        if len(set(columns.column_names)) < columns.num_columns:
            raise LoadError(f"{path} has two columns of one name: {quote(columns.column_names)}.")
        return Table(path, columns)

    @property
    def names(self) -> list[str]:
        return list(self.columns.column_names)

    @property
    def is_text(self) -> bool:
        return self.lines is not None

    @property
    def numbers(self) -> range | Ints:
        """Each row's line in a text file, or else its place, from 1."""
        return range(1, len(self.columns) + 1) if self.lines is None else self.lines

    def place(self, row: int) -> str:
        return f"row {row} (from 0)" if self.lines is None else f"line {self.lines[row]}"

    def read(self, name: str, meaning: Callable[[Column], Column] = lambda text: text) -> Column:
        """Returns a column. In a text file it is parsed by `meaning`, a function from `cells`."""
        column = self.columns[name].combine_chunks()
        try:
            return meaning(column) if self.is_text else column
        except BadCell as bad:
            raise error_at(self.path, self.place(bad.row), self._about(name, bad)) from bad

    def values(self, name: str) -> Column:
        """Returns a column, with its type inferred from its cells if the file is text."""

        def meaning(column: Column) -> Column:
            try:
                # Spreadsheets separate cells by semicolons where the comma is the decimal mark.
                return cells.values(column, may_be_european=self.separator == ";")
            except StaysText as odd:
                message = "%s, %s: %s. The column is read as text"
                log.warning(message, self.path, self.place(odd.row), self._about(name, odd))
                return column

        found = self.read(name, meaning)
        if self.is_text and pa.types.is_floating(found.type):
            row = pc.index(pc.match_substring_regex(self.columns[name], ",|\\("), True).as_py()
            if row >= 0:  # 1,2 could also be a list.
                message = "%s, %s: the column %s is read as numbers, such as %s here"
                log.info(message, self.path, self.place(row), quote(name), found[row])
        return found

    def refuse_gaps(self, name: str, column: Column) -> None:
        """`column` is that of `name`, as it is or as it was read."""
        if (row := pc.index(column.is_null(nan_is_null=True), True).as_py()) >= 0:
            raise error_at(self.path, self.place(row), f"the column {quote(name)} is empty")

    def _about(self, name: str, bad: BadCell) -> str:
        cell = self.columns[name][bad.row].as_py()
        return f"{quote(cell)} in the column {quote(name)} {bad.problem}"


def is_key(column: Any) -> bool:
    """Whether a column could hold ids: it has no gap and no repeat."""
    if pa.types.is_nested(column.type) or column.null_count:
        return False
    return len(pc.unique(column)) == len(column)

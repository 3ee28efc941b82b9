"""Catalogs from .txt, .jsonl and .csv files. Every error names its line."""

import csv
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

from ..engine.errors import InvalidEntry, InvalidRequest, LoadError, quote
from .files import read_lines, read_rows
from .wire.body import parse_json, parse_line

Rows = Iterator[tuple[int, object]]  # line number, entry

_SEPARATORS = ",;\t|"
_COLUMNS = ("id", "text", "token_ids")
_TOKEN_IDS = re.compile(r"[0-9]{1,18}(?:(?:\s*,\s+|\s+)[0-9]{1,18})*|\[[0-9,\s]*\]")


class CatalogFile:
    """The entries of a file, read as they are consumed."""

    def __init__(self, path: Path) -> None:
        readers = {".txt": read_rows, ".jsonl": _read_jsonl, ".csv": _read_csv}
        if path.suffix.lower() not in readers:
            raise LoadError(f"{path}: a catalog file ends in .txt, .jsonl or .csv.")
        if not path.is_file():
            raise LoadError(f"Cannot read {path}: there is no such file.")
        self.path = path
        self._read = readers[path.suffix.lower()]
        self._lines = array("q")

    def __iter__(self) -> Iterator[object]:
        del self._lines[:]
        for line, entry in self._read(self.path):
            self._lines.append(line)
            yield entry

    def explain(self, error: InvalidRequest) -> LoadError:
        """The engine's complaint about these entries, in terms of the file."""
        if isinstance(error, InvalidEntry):
            return _at(self.path, self._lines[error.index], f"the entry {error.reason}")
        return LoadError(f"{self.path}: {error.message}")


def _at(path: Path, line: int, problem: str) -> LoadError:
    return LoadError(f"{path}, line {line}: {problem.rstrip('.')}.")


def _read_jsonl(path: Path) -> Rows:
    for line, row in read_rows(path):
        try:
            yield line, parse_line(row)
        except InvalidRequest as error:
            raise _at(path, line, error.message) from error


def _read_csv(path: Path) -> Rows:
    lines = read_lines(path)
    line = 0
    try:
        # Whatever stands above the header is a title.
        for line, text in enumerate(lines, 1):  # noqa: B007
            if found := _as_header(text):
                break
        else:
            raise LoadError(f"{path} has no header row with a text or token_ids column.")
        separator, header = found
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
        top, line = line, line + 1
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, _as_entry(header, cells)
            line = top + reader.line_num + 1
    except (csv.Error, ValueError, InvalidRequest) as error:
        raise _at(path, line, str(error)) from error


def _column(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _as_header(text: str) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line has a column of entries."""
    for separator in _SEPARATORS:
        [cells] = csv.reader([text], delimiter=separator, skipinitialspace=True)
        header = [_column(cell) for cell in cells]
        if "text" in header or "token_ids" in header:
            if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                raise ValueError(f"there are two {twice[0]} columns")
            return separator, header
    return None


def _as_entry(header: list[str], cells: list[str]) -> object:
    if [_column(cell) for cell in cells] == header and len(header) > 1:
        raise ValueError("the header is repeated")
    if any(cells[len(header) :]):
        raise ValueError("more cells than the header has; quote a cell that holds the separator")
    row = dict(zip(header, cells, strict=False))
    text, ids = row.get("text"), row.get("token_ids")
    if bool(text) == bool(ids):
        raise ValueError("a row needs either text or token_ids")
    value = _token_ids(ids) if ids else text
    if "id" not in header:
        return value
    if not row.get("id"):
        raise ValueError("the id is empty")
    return {"id": row["id"], "token_ids" if ids else "text": value}


def _token_ids(cell: str) -> object:
    # A bare 1,234 is refused: a spreadsheet writes one number so.
    if not _TOKEN_IDS.fullmatch(cell):
        raise ValueError(f"write token_ids as 5 17 3 or [5, 17, 3], not {quote(cell)}")
    if cell.startswith("["):
        return parse_json(cell)
    return [int(token) for token in cell.replace(",", " ").split()]

"""A catalog or a patch in a file of any kind."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TypeVar

from ...errors import InvalidEntry, InvalidRequest, LoadError, quote
from ...tables.files import TABLE_SUFFIXES, error_at, nonblank_lines
from . import json_files
from .arrays import read_npy

T = TypeVar("T")
FileName = str | PathLike[str]

CATALOG_SUFFIXES = (".txt", ".json", ".jsonl", ".npy", *TABLE_SUFFIXES)


def check_file(path: Path, what: str, suffixes: Iterable[str]) -> None:
    *others, last = suffixes
    if path.suffix.lower() not in (*others, last):
        raise LoadError(f"{path}: {what} ends in {', '.join(others)} or {last}.")
    if not path.is_file():
        raise LoadError(f"Cannot read {path}: there is no such file.")


class CatalogFile:
    def __init__(self, path: Path, needs_content: bool = True) -> None:
        """`needs_content` is false for a patch, whose rows may have only ids and attributes."""
        check_file(path, "a catalog file", CATALOG_SUFFIXES)
        self.path, self._needs_content = path, needs_content
        self._suffix = path.suffix.lower()

    def entries(self) -> Iterable[object]:
        """Returns an Arrow table, or an iterator that reads the entries lazily."""
        if self._suffix not in TABLE_SUFFIXES:
            return (entry for _, entry in self._read())
        from .tables import read_entries  # Commands start faster without pyarrow.

        return read_entries(self.path, self._needs_content)

    def explain(self, error: InvalidRequest) -> LoadError:
        """Restates the engine's error about these entries with the file's name and place."""
        if not isinstance(error, InvalidEntry):
            return LoadError(f"{self.path}: {error.message}")
        return error_at(self.path, self._place(error.index), f"the entry {error.reason}")

    def _read(self) -> Iterator[tuple[str, object]]:
        """Yields (place, entry) from a file that is no table. A place is like "line 3"."""
        if self._suffix == ".txt":
            return _read_txt(self.path)
        if self._suffix == ".npy":
            return read_npy(self.path)
        return json_files.read_entries(self.path, self._needs_content)

    def _place(self, index: int) -> str:
        """Finds an entry's place by rereading the file, which beats storing millions of places."""
        if self._suffix not in TABLE_SUFFIXES:
            return next(islice(self._read(), index, None))[0]
        from .tables import open_table

        return open_table(self.path).place(index)


@contextmanager
def reading(given: T | FileName, needs_content: bool = True) -> Iterator[T | Iterable[object]]:
    """Yields the entries of the file that `given` names, or else `given` itself."""
    if not isinstance(given, str | PathLike):
        yield given
        return
    file = CatalogFile(Path(given).expanduser(), needs_content)
    try:
        yield file.entries()
    except InvalidRequest as error:
        if error.param not in ("entries", "upsert"):
            raise
        raise file.explain(error) from error


def _read_txt(path: Path) -> Iterator[tuple[str, object]]:
    for number, text in nonblank_lines(path):
        if "\t" in text:
            cells = text.split("\t")
            problem = (
                f"tabs separate {len(cells)} columns, {quote(cells, 200)}. Name the file .tsv, "
                "with a header row that says which is text, token_ids or tokens, and which is id"
            )
            raise error_at(path, f"line {number}", problem)
        yield f"line {number}", text

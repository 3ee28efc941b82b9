"""Catalogs from files. Every error names its line, key or row."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from ...engine.errors import InvalidEntry, InvalidRequest, LoadError
from ..files import error_at, read_rows
from .arrays import read_npy
from .json_files import read_json, read_jsonl
from .parquet import read_arrow_table, read_parquet
from .tables import read_table


def _read_txt(path: Path) -> Iterator[tuple[str, object]]:
    return ((f"line {number}", text) for number, text in read_rows(path))


# A reader yields each entry after its place in the file, such as "line 3".
_READERS: dict[str, Callable[[Path], Iterator[tuple[str, object]]]] = {
    ".txt": _read_txt,
    ".json": read_json,
    ".jsonl": read_jsonl,
    ".csv": read_table,
    ".tsv": read_table,
    ".parquet": read_parquet,
    ".npy": read_npy,
}


class CatalogFile:
    """The entries of a file, read as they are consumed."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in _READERS:
            *others, last = _READERS
            raise LoadError(f"{path}: a catalog file ends in {', '.join(others)} or {last}.")
        if not path.is_file():
            raise LoadError(f"Cannot read {path}: there is no such file.")
        self.path = path
        self._read = _READERS[path.suffix.lower()]

    def __iter__(self) -> Iterator[object]:
        return (entry for _, entry in self._read(self.path))

    def entries(self) -> Iterable[object]:
        """In the form that the engine reads fastest."""
        return read_arrow_table(self.path) if self._read is read_parquet else self

    def explain(self, error: InvalidRequest) -> LoadError:
        """The engine's complaint about these entries, in terms of the file."""
        if not isinstance(error, InvalidEntry):
            return LoadError(f"{self.path}: {error.message}")
        # Reading again is cheaper than keeping the places of millions of good entries.
        [(place, _)] = islice(self._read(self.path), error.index, error.index + 1)
        reason = error.reason.replace(". skip_unspellable ", ". --skip-unspellable ")
        return error_at(self.path, place, f"the entry {reason}")

"""Catalogs from files. Every error names its line, key or row."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from ...engine.errors import InvalidEntry, InvalidRequest, LoadError, quote
from ...engine.tables.files import TABLE_SUFFIXES, error_at, nonblank_lines
from .arrays import read_npy
from .json_files import read_json, read_jsonl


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


# Readers for the formats that are not tables. Each yields (place, entry); a place is like "line 3".
_READERS: dict[str, Callable[[Path], Iterator[tuple[str, object]]]] = {
    ".txt": _read_txt,
    ".json": read_json,
    ".jsonl": read_jsonl,
    ".npy": read_npy,
}


class CatalogFile:
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (*_READERS, *TABLE_SUFFIXES):
            *others, last = *_READERS, *TABLE_SUFFIXES
            raise LoadError(f"{path}: a catalog file ends in {', '.join(others)} or {last}.")
        if not path.is_file():
            raise LoadError(f"Cannot read {path}: there is no such file.")
        self.path = path
        self._read = _READERS.get(path.suffix.lower())

    def entries(self) -> Iterable[object]:
        """Returns an Arrow table, or an iterator that reads the entries lazily."""
        if self._read:
            return (entry for _, entry in self._read(self.path))
        from .tables import read_entries  # Commands start faster without pyarrow.

        return read_entries(self.path)

    def explain(self, error: InvalidRequest) -> LoadError:
        """Restates the engine's error about these entries with the file's name and place."""
        if not isinstance(error, InvalidEntry):
            return LoadError(f"{self.path}: {error.message}")
        reason = error.reason.replace(". skip_unspellable ", ". --skip-unspellable ")
        return error_at(self.path, self._place(error.index), f"the entry {reason}")

    def _place(self, index: int) -> str:
        """Finds an entry's place by rereading the file, which beats storing millions of places."""
        if self._read:
            return next(islice(self._read(self.path), index, None))[0]
        from .tables import open_table

        return open_table(self.path).place(index)

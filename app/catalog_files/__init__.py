"""Catalogs from files. Every error names its line, key or row."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

from ...engine.errors import InvalidEntry, InvalidRequest, LoadError, quote
from ...engine.tables.files import TABLE_SUFFIXES, error_at, read_rows
from .arrays import read_npy
from .json_files import read_json, read_jsonl


def _read_txt(path: Path) -> Iterator[tuple[str, object]]:
    for number, text in read_rows(path):
        if "\t" in text:
            cells = text.split("\t")
            problem = (
                f"tabs separate {len(cells)} columns, {quote(cells, 200)}. Name the file .tsv, "
                "with a header row that says which is text, token_ids or tokens, and which is id"
            )
            raise error_at(path, f"line {number}", problem)
        yield f"line {number}", text


# Of the files that are no tables. A reader yields each entry after its place, such as "line 3".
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
        """An Arrow table, or entries that are read as they are consumed."""
        if self._read:
            return (entry for _, entry in self._read(self.path))
        from .tables import read_entries  # Commands start faster without pyarrow.

        return read_entries(self.path)

    def explain(self, error: InvalidRequest) -> LoadError:
        """The engine's complaint about these entries, in terms of the file."""
        if not isinstance(error, InvalidEntry):
            return LoadError(f"{self.path}: {error.message}")
        reason = error.reason.replace(". skip_unspellable ", ". --skip-unspellable ")
        return error_at(self.path, self._place(error.index), f"the entry {reason}")

    def _place(self, index: int) -> str:
        """Reading again is cheaper than keeping the places of millions of good entries."""
        if self._read:
            return next(islice(self._read(self.path), index, None))[0]
        from .tables import open_table

        return open_table(self.path).place(index)

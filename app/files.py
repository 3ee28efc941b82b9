"""The one place where a user's file becomes text."""

from collections.abc import Iterator
from pathlib import Path

from ..engine.errors import LoadError


def read_lines(path: Path) -> Iterator[str]:
    """Lines of UTF-8, with or without a BOM. Any line ending becomes a newline."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise LoadError(f"{path}, line {number}: a NUL byte. Save it as UTF-8 text.")
                yield line
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def read_rows(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    for number, line in enumerate(read_lines(path), 1):
        if row := line.strip():
            yield number, row

"""The one place where a user's file becomes text."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import LoadError

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")  # of the files that `tables` reads


def read_lines(path: Path) -> Iterator[str]:
    """Yields the lines of a UTF-8 file, with any line ending turned into a newline.

    A BOM is stripped from every line, since joined files have more than one.
    """
    try:
        with path.open(encoding="utf-8") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise LoadError(f"{path}, line {number}: a NUL byte. Save it as UTF-8 text.")
                yield line.lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def nonblank_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields the number and stripped text of each line that is not blank."""
    for number, line in enumerate(read_lines(path), 1):
        if row := line.strip():
            yield number, row


def error_at(path: Path, place: str, problem: str) -> LoadError:
    end = "" if problem.endswith((".", "?")) else "."
    return LoadError(f"{path}, {place}: {problem}{end}")

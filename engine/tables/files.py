"""The one place where a user's file becomes text."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import LoadError, quote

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


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
        if len(found := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise error_at(path, f"key {quote(key)}", "it is given more than once")
        return found

    try:
        return json.loads("".join(read_lines(path)), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        advice = " For one value a line, name the file .jsonl." * ("Extra data" in str(error))
        raise LoadError(f"{path}: Not valid JSON: {error}.{advice}") from error


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Yields the number and value of each line that is not blank."""
    for number, row in nonblank_lines(path):
        try:
            yield number, json.loads(row)
        except (ValueError, RecursionError) as error:
            problem = f"Not valid JSON: {getattr(error, 'msg', error)}"
            advice = "Write one whole value on each line"
            raise error_at(path, f"line {number}", f"{problem}. {advice}") from error


def error_at(path: Path, place: str, problem: str) -> LoadError:
    end = "" if problem.endswith((".", "?")) else "."
    return LoadError(f"{path}, {place}: {problem}{end}")

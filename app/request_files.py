"""The requests in a file, for `batch` and `eval`."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Literal, NamedTuple
from weakref import finalize

from pydantic_core import PydanticSerializationError, to_json

from ..engine.errors import LoadError, quote
from ..engine.tables.files import TABLE_SUFFIXES, nonblank_lines, read_lines
from .defaults import FIELDS, Defaults
from .terminal import counted, note

if TYPE_CHECKING:
    from .interactions import Customer

_OPENS_WITH_A_LIST = re.compile(r'\{\s*"((?:[^"\\]|\\.)*)"\s*:\s*\[')


class Line(NamedTuple):
    number: int
    text: str


class RequestFile:
    """A file's requests as lines. A table's rows and customers become JSON.

    The file is read once, into a temporary one. So its lines can be gone through again, one pass
    at a time, without being in memory, and even if they came from a pipe.
    """

    def __init__(self, path: Path, defaults: Defaults, own: Literal["id", "expected"]) -> None:
        """`own` is the command's own field: "id" for batch, "expected" for eval."""
        self.path, self._own = path, own
        self.defaults = defaults  # those that still apply to the lines
        self.form: Literal["lines", "table", "interactions"] = "lines"
        try:
            self._spool = TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115
            finalize(self, self._spool.close)
            self._spool.writelines(f"{number} {text}\n" for number, text in self._read())
            self._spool.flush()
        except OSError as error:
            raise LoadError(f"Cannot copy {path} to TMPDIR: {error.strerror}.") from error
        except PydanticSerializationError as error:
            raise LoadError(f"{path} holds a value that no request can: {error}") from error
        if self.path.suffix.lower() in TABLE_SUFFIXES:
            import pyarrow as pa

            pa.default_memory_pool().release_unused()  # Otherwise Arrow keeps the table's memory.

    def __iter__(self) -> Iterator[Line]:
        self._spool.seek(0)
        for row in self._spool:
            number, _, text = row[:-1].partition(" ")
            yield Line(int(number), text)

    def place(self, number: int, id: object) -> str:
        """Names a request in a message, by the line's number or by the customer's id."""
        where = f"customer {quote(id)}" if self.form == "interactions" else f"line {number}"
        return f"{self.path}, {where}"

    def _read(self) -> Iterable[tuple[int, str]]:
        path, defaults, template = self.path, self.defaults, self.defaults.template
        if path.suffix.lower() not in TABLE_SUFFIXES:
            if _maps_customers_to_items(path):
                from .interactions import read_mapping  # Commands start faster without pyarrow.

                return self._requests_of(read_mapping(path))
            if template is not None and "{}" not in template:
                raise LoadError("--template needs {} where each line's text goes.")
            return enumerate(map(str.strip, read_lines(path)), 1)
        from .interactions import read_table
        from .request_tables import PLACEHOLDER, holds_requests, open_table, read_rows

        table = open_table(path, template, self._own)
        if not holds_requests(table, defaults):
            return self._requests_of(read_table(table))
        self.form = "table"
        self.defaults = replace(
            defaults, template=template and PLACEHOLDER.sub("{}", template), is_filled=True
        )
        return read_rows(table, defaults, self._own)

    def _requests_of(self, customers: Iterable["Customer"]) -> Iterator[tuple[int, str]]:
        """`eval` holds out each customer's last item."""
        if self.defaults.template is not None or self.defaults.as_chat:
            raise LoadError(
                f"{self.path} holds interactions, whose prompts the recommender folder builds. "
                "Leave out --template and --chat; `hornbeam pack` takes a --template."
            )
        self.form, left_out = "interactions", 0
        for number, id, items in customers:
            if self._own == "id":
                yield number, to_json({"id": id, "history": items}).decode()
            elif len(items) > 1:
                case = {"id": id, "history": items[:-1], "expected": items[-1]}
                yield number, to_json(case).decode()
            else:
                left_out += 1
        if left_out:
            note(
                f"{self.path}: left out {counted(left_out, 'customer')} with fewer than two items."
            )


def _maps_customers_to_items(path: Path) -> bool:
    """A .json file may also hold a request on each line, whose keys are fields."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    opening = _OPENS_WITH_A_LIST.match("".join(row for _, row in islice(nonblank_lines(path), 4)))
    return opening is not None and opening[1] not in {*FIELDS, "id", "expected"}

"""A table's further columns as attributes. Whatever they hold, the table still loads."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from ...engine import limits
from ...engine.catalog.schema import LARGEST_NUMBER, Kind
from ...engine.errors import InvalidRequest, quote
from .cells import quoted_strings

# With a leading zero or a plus sign, it is a code, such as a postal code or a phone number.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,15})(\.[0-9]+)?([eE][+-]?[0-9]{1,3})?")
_FORMATTED_NUMBER = re.compile(r"[-+$€£¥]*\d[\d.,'\s]*[%$€£¥]?")  # such as 9,50 or $9.50
_BOOLEANS = {"true": True, "false": False}
_PARSERS: Mapping[Kind, Callable[[str], object]] = {
    "string": str,
    "number": float,
    "boolean": lambda cell: _BOOLEANS[cell.lower()],
    "list": quoted_strings,
}


class AttributeColumns:
    """A column is of numbers, booleans or lists if all its cells are, and else of text."""

    def __init__(self, rows: Iterable[tuple[str, dict[str, str]]]) -> None:
        """`rows` has each row's place, and its cells that are not empty."""
        self.notes: dict[str, str] = {}  # for the user, each with a place
        self._kinds: dict[str, Kind] = {}
        self._unread: set[str] = set()
        for place, cells in rows:
            for name, cell in cells.items():
                self._survey(name, cell, place)
            if 4 * sum(map(len, cells.values())) > limits.ATTRIBUTE_BYTES:
                self._make_room(cells, place)

    def read(self, cells: dict[str, str]) -> dict[str, object]:
        kinds = self._kinds
        return {name: _PARSERS[kinds[name]](cell) for name, cell in cells.items() if name in kinds}

    def _survey(self, name: str, cell: str, place: str) -> None:
        earlier = self._kinds.get(name)
        if earlier == "string" or name in self._unread:
            return
        if not earlier and len(self._kinds) == limits.ATTRIBUTES:
            self._pass_over(name, f"a catalog may have {limits.ATTRIBUTES} attributes", place)
        elif (kind := _kind_of(cell)) == (earlier or kind):
            self._kinds[name] = kind
            if kind == "string" and _FORMATTED_NUMBER.fullmatch(cell):
                advice = f"for numbers, write {quote(cell)} in the form 1234.5"
                self.notes[f"the column {quote(name)} is read as text; {advice}"] = place
        else:
            self._kinds[name] = "string"
            note = f"the column {quote(name)} is read as text, since {quote(cell)} is no {earlier}"
            self.notes[note] = place

    def _make_room(self, cells: dict[str, str], place: str) -> None:
        sizes = {name: len(cell.encode()) for name, cell in cells.items() if name in self._kinds}
        while sum(sizes.values()) > (most := limits.ATTRIBUTE_BYTES):
            del sizes[widest := max(sizes, key=sizes.__getitem__)]
            self._pass_over(widest, f"an entry's attributes may take {most} bytes", place)

    def _pass_over(self, name: str, reason: str, place: str) -> None:
        self._kinds.pop(name, None)
        self._unread.add(name)
        self.notes[f"the column {quote(name)} is not read, since {reason}"] = place


def _kind_of(cell: str) -> Kind:
    if _NUMBER.fullmatch(cell) and abs(float(cell)) < LARGEST_NUMBER:
        return "number"
    if cell.lower() in _BOOLEANS:
        return "boolean"
    with suppress(ValueError, SyntaxError, InvalidRequest):
        if (items := quoted_strings(cell)) is not None:
            "".join(items).encode()  # An escape may stand for half a character.
            return "list"
    return "string"

"""Lists in one cell of a table, as people, JSON, Python and NumPy write them."""

import re
from ast import literal_eval

from ...engine.errors import quote
from ..wire.body import parse_json

_ID = r"[0-9]{1,18}"
# A bare 1,234 is refused: a spreadsheet writes one number so.
_BARE_IDS = re.compile(rf"{_ID}(?:(?:\s*,\s+|\s+){_ID})*")
_LISTED_IDS = re.compile(rf"\[\s*(?:{_ID}(?:(?:\s*,\s*|\s+){_ID})*\s*)?\]")

_STRING = r""" "(?:[^"\\\n]|\\.)*" | '(?:[^'\\\n]|\\.)*' """
_LISTED_NAMES = re.compile(rf"\[ \s* (?: (?:{_STRING}) [,\s]* )* \]", re.VERBOSE)
_MARKER = r"<[^<>\s]+>"
_MARKERS = re.compile(rf"(?:{_MARKER}[,\s]*)*{_MARKER}")


def token_ids(cell: str) -> list[int]:
    if not (_BARE_IDS.fullmatch(cell) or _LISTED_IDS.fullmatch(cell)):
        raise ValueError(f"write token_ids as 5 17 3 or [5, 17, 3], not {quote(cell)}")
    return [int(token) for token in re.findall(_ID, cell)]


def quoted_strings(cell: str) -> list[str] | None:
    """Of a cell such as ["a", "b"] or ['a' 'b']."""
    if not _LISTED_NAMES.fullmatch(cell):
        return None
    strings = re.findall(_STRING, cell, re.VERBOSE)
    return [parse_json(s) if s.startswith('"') else literal_eval(s) for s in strings]


def token_names(cell: str) -> list[str]:
    if (names := quoted_strings(cell)) is not None:
        return names
    if cell.startswith(("['", '["')):
        raise ValueError(f'write tokens as <a_1> <b_2> or ["<a_1>", "<b_2>"], not {quote(cell)}')
    return re.findall(_MARKER, cell) if _MARKERS.fullmatch(cell) else cell.split()

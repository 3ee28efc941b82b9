"""A request with the ids that it should find. A faulty case still counts, and says its problem."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..errors import HornbeamError, InvalidRequest, quote
from ..params import AnyPrompt, RankParams
from ..plain import plain, whole
from ..results import Entry

RankCall = tuple[AnyPrompt, RankParams]
Key = str | tuple[int | str, ...]


def key_of(entry: Entry) -> Key:
    """Returns a key to compare ids by. 7 and "7" are the same id, as they are in `include`."""
    return tuple(entry) if isinstance(entry, list) else str(entry)


@dataclass
class Case:
    line: int
    id: object = None
    request: RankCall | None = None  # None if the line is not a valid request
    expected: dict[Key, Entry] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_scored: bool = False  # True if it was ranked and its catalog has an expected id.


def read_case(
    line: int, read: Callable[[], dict[str, Any]], translate: Callable[[dict[str, Any]], RankCall]
) -> Case:
    """`read` gives the case's fields, and `translate` the request that they make."""
    case = Case(line)
    try:
        fields = read()
        case.id = fields.pop("id", None)
        try:
            case.expected = _read_expected(plain(fields.pop("expected", None)))
        except InvalidRequest as error:
            case.problems.append(error.message)
        case.request = translate(fields)
    except HornbeamError as error:
        case.problems.append(error.message)
    return case


def _read_expected(value: object) -> dict[Key, Entry]:
    if value is None or value == []:
        raise InvalidRequest("The case has no expected id.")
    entries = map(_read_id, value if isinstance(value, list) else [value])
    return {key_of(entry): entry for entry in entries}


def _read_id(value: object) -> Entry:
    """Validates an expected id. An entry without an id is named by its text or its token list."""
    if isinstance(value := whole(value), str | int) and not isinstance(value, bool):
        return value
    if isinstance(value, list) and set(map(type, value)) in ({int}, {str}):
        return value
    raise InvalidRequest(f"expected holds {quote(value)}; give an id or a list of ids.")

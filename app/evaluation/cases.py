"""Reads the file of cases. A faulty line still counts as a case, and records its problem."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ...engine.errors import HornbeamError, InvalidRequest, LoadError, Unavailable, quote
from ...engine.params import AnyPrompt, RankParams
from ...engine.plain import whole
from ...engine.results import Entry
from ...engine.tables.files import error_at
from ..calibration import Calibration
from ..defaults import Defaults, read_object
from ..request_files import RequestFile
from ..wire.rank import RankRequest

if TYPE_CHECKING:
    from ...engine.engine import Engine

Key = str | tuple[int | str, ...]


def key_of(entry: Entry) -> Key:
    """Returns a key to compare ids by. 7 and "7" are the same id, as they are in `include`."""
    return tuple(entry) if isinstance(entry, list) else str(entry)


@dataclass
class Case:
    line: int
    id: object = None
    request: tuple[AnyPrompt, RankParams] | None = None  # None if the line is not a valid request
    expected: dict[Key, Entry] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    is_scored: bool = False  # True if it was ranked and its catalog has an expected id.


def read_cases(file: RequestFile, model: str, k: int) -> list[Case]:
    cases = [_read_case(number, row, file.defaults, model, k) for number, row in file if row]
    if not cases:
        raise LoadError(f"{file.path} holds no case.")
    if not any(case.request and case.expected for case in cases):
        place = file.place(cases[0].line, cases[0].id)
        raise LoadError(f"{place}: {cases[0].problems[-1]} No line is a whole case.")
    return cases


def check_for_beams(path: Path, cases: list[Case]) -> None:
    for case in cases:
        for name in "boost", "max_per", "baseline":
            if case.request and getattr(case.request[1], name):
                problem = f"beam search takes no {name}. Leave out the {name}, or --widths"
                raise error_at(path, f"line {case.line}", problem)


def check_for_comparing(path: Path, cases: list[Case], softmax_over: str) -> None:
    for case in cases:
        if case.request and case.request[1].softmax_over != softmax_over:
            problem = "it has its own softmax_over. Leave that out, or give --softmax-over one rule"
            raise error_at(path, f"line {case.line}", problem)


async def calibrate_cases(engine: "Engine", cases: list[Case]) -> None:
    calibration = Calibration(engine, cases, lambda case: case.request)
    for case in cases:
        try:
            if case.request:
                case.request = case.request[0], await calibration.apply(*case.request)
        except Unavailable:
            raise
        except HornbeamError as error:
            case.request = None
            case.problems.append(error.message)


def _read_case(number: int, row: str, defaults: Defaults, model: str, k: int) -> Case:
    case = Case(number)
    try:
        fields = read_object(row)
        case.id = fields.pop("id", None)
        try:
            case.expected = _read_expected(fields.pop("expected", None))
        except InvalidRequest as error:
            case.problems.append(error.message)
        if not (defaults.recommends or defaults.kind_of(fields) is RankRequest):
            raise InvalidRequest(
                "The case needs a catalog or candidates, one --catalog, or --rank."
            )
        prompt, params = defaults.request(RankRequest, fields, model).translate()
        case.request = prompt, replace(params, n=min(k, params.n or k))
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

"""Reads the file of cases. A faulty line still counts as a case, and records its problem."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ...engine.errors import HornbeamError, InvalidRequest, LoadError, Unavailable
from ...engine.evaluation.cases import Case, RankCall, read_case
from ...engine.tables.files import error_at
from ..calibration import Calibration
from ..defaults import Defaults, read_object
from ..request_files import RequestFile
from ..wire.body import Json
from ..wire.rank import RankRequest

if TYPE_CHECKING:
    from ...engine.engine import Engine


def read_cases(file: RequestFile, model: str, k: int) -> list[Case]:
    translate = partial(_translate, file.defaults, model, k)
    cases = [read_case(number, partial(read_object, row), translate) for number, row in file if row]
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


def _translate(defaults: Defaults, model: str, k: int, fields: Json) -> RankCall:
    if not (defaults.recommends or defaults.kind_of(fields) is RankRequest):
        raise InvalidRequest("The case needs a catalog or candidates, one --catalog, or --rank.")
    prompt, params = defaults.request(RankRequest, fields, model).translate()
    return prompt, replace(params, n=min(k, params.n or k))

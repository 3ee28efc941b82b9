"""One run of `hornbeam eval`. All that can fail early does so before a model loads."""

import asyncio
import gc
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pydantic_core import to_json

from ...engine.errors import LoadError, quote
from ...engine.evaluation.cases import Case
from ...engine.evaluation.metrics import Run
from ...engine.evaluation.searches import Searcher
from ...engine.recommender import ITEMS, is_recommender_folder
from ...engine.tables.files import TABLE_SUFFIXES
from ..loading import check_model, load_in_terminal
from ..request_files import RequestFile
from ..settings import EngineSettings
from ..terminal import note, showing_progress
from .cases import calibrate_cases, check_for_beams, check_for_comparing, read_cases
from .metrics import Evaluation
from .rules import other_rules
from .runs import Runs, case_rows, summarize


@dataclass(frozen=True, kw_only=True)
class EvalRun:
    settings: EngineSettings
    ks: Sequence[int]
    widths: Sequence[int]
    softmax_rules: Sequence[str]
    against: str | None
    calibrate: bool
    concurrency: int
    out: Path | None

    def run(self, file: RequestFile) -> tuple[Evaluation, bool]:
        """Also returns whether any case could be scored."""
        cases = read_cases(file, self.settings.model, max(self.ks))
        if self.widths:
            check_for_beams(file.path, cases)
        if len(self.softmax_rules) > 1:
            check_for_comparing(file.path, cases, self.softmax_rules[0])
        if self.out:
            check_output(self.out, "--out", (".jsonl", *TABLE_SUFFIXES), file.path)
        if self.against is not None:
            check_model(self.against)
        runs = self._search(cases)
        if self.against is not None:  # The first model has gone, so only one needs to fit.
            runs = replace(runs, against=[self._search_other(self.against, cases)])
        for case in cases:
            for message in case.problems:
                note(f"{file.place(case.line, case.id)}: {message}")
        if any(run.lists.keys().isdisjoint(runs.exact.lists) for run in runs.against):
            raise LoadError(f"No case could be ranked by both MODEL and {self.against}.")
        if self.out:
            self._write(runs, cases, self.out)
        return summarize(runs, cases, self.ks), any(case.is_scored for case in cases)

    def _search(self, cases: list[Case]) -> Runs:
        with load_in_terminal(self.settings) as loaded:
            engine = loaded.engine
            if self.calibrate:
                asyncio.run(calibrate_cases(engine, cases))
            rules = other_rules(cases, self.softmax_rules).items()
            searcher = Searcher(engine, cases, self.concurrency, showing_progress)
            exact, beams = searcher.exact(), list(map(searcher.beams, self.widths))
            return Runs(exact, beams, [searcher.ranking(*rule) for rule in rules])

    def _search_other(self, model: str, cases: list[Case]) -> Run:
        own: dict[str, object] = {"model": model, "adapter": None}
        # The stored catalogs stay the first model's.
        own["catalog_dir_read_only"] = self.settings.catalog_dir is not None
        if is_recommender_folder(model):  # Any other ids for its items are the first model's.
            catalogs = [pair for pair in self.settings.catalog if not pair.startswith(f"{ITEMS}=")]
            own |= {"catalog": catalogs, "catalog_dir": None, "catalog_dir_read_only": False}
        gc.collect()
        with load_in_terminal(self.settings.model_copy(update=own)) as loaded:
            searcher = Searcher(loaded.engine, cases, self.concurrency, showing_progress)
            return searcher.ranking(model, {})

    def _write(self, runs: Runs, cases: list[Case], out: Path) -> None:
        from ..table_writer import write_table  # Commands start faster without pyarrow.

        rows = partial(case_rows, runs, cases, self.ks)
        try:
            if out.suffix.lower() in TABLE_SUFFIXES:
                write_table(rows, (), out)
            else:
                with out.open("wb") as lines:
                    lines.writelines(to_json(row) + b"\n" for row in rows())
        except OSError as error:
            raise LoadError(f"Cannot write {out}: {error.strerror}.") from error


def read_numbers(values: Sequence[str], flag: str, most: int, bound: str = "") -> list[int]:
    """Reads a flag that is repeated, or lists its numbers. `bound` says where `most` is from."""
    words = [word for value in values for word in value.strip("[]").replace(",", " ").split()]
    for word in words:
        if not (word.isdecimal() and len(word) < 20 and 1 <= int(word) <= most):
            rule = f"{flag} takes numbers from 1 to {bound}{most}, as in 10,20,50"
            raise LoadError(f"{rule}; {quote(word)} is none.")
    return sorted(set(map(int, words)))


def check_output(path: Path, flag: str, suffixes: Sequence[str], cases: Path) -> None:
    """Checks that a file can be written. Call it before the searches, which may take hours."""
    if path.suffix.lower() not in suffixes:
        raise LoadError(f"{flag} takes a file that ends in {' or '.join(suffixes)}, not {path}.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise LoadError(f"Cannot write {path}.")
    if path.exists() and path.samefile(cases):
        raise LoadError(f"{path} holds the cases. Give {flag} another file.")

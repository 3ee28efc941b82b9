"""The lists that each search found, and what they come to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from ...engine.results import End, Entry
from ..wire.body import Json
from .cases import Case, Key, key_of
from .metrics import (
    Against,
    Comparison,
    Difference,
    Evaluation,
    Problem,
    Quality,
    SearchMetrics,
    paired_difference,
    quality,
)

EXACT = "exact"


@dataclass(frozen=True)
class Found:
    """The ranked list that one search found for one case."""

    entries: list[Entry]  # none twice
    proven: int
    end: End

    @cached_property
    def keys(self) -> list[Key]:
        return list(map(key_of, self.entries))


_NOTHING = Found([], 0, "none")


@dataclass(frozen=True)
class Run:
    """One search over all the cases."""

    name: str
    lists: dict[int, Found]  # by line; a case that failed has none
    rows: int
    seconds: float
    width: int | None = None

    def found(self, case: Case) -> Found:
        return self.lists.get(case.line, _NOTHING)

    def quality(self, case: Case, k: int) -> Quality:
        return quality(self.found(case).keys[:k], case.expected, k)


@dataclass(frozen=True)
class Runs:
    exact: Run
    beams: list[Run]
    rules: list[Run]
    against: list[Run] = field(default_factory=list)  # of another model


def summarize(runs: Runs, cases: list[Case], ks: Sequence[int]) -> Evaluation:
    exact = runs.exact
    searches, comparisons, against = [], [], []
    for k in ks:
        searches += [_measure(run, exact, cases, k) for run in (exact, *runs.beams)]
        for run in runs.rules:
            gains = _gains(run, exact, cases, k)
            comparisons.append(Comparison(run.name, _measure(run, exact, cases, k), *gains))
        for run in runs.against:
            # A case that a model refuses, as for an item that it lacks, says nothing of its skill.
            both = [case for case in cases if case.line in run.lists and case.line in exact.lists]
            gains = _gains(exact, run, both, k)
            against.append(Against(run.name, _measure(run, exact, cases, k), len(both), *gains))
    problems = [Problem(case.line, message) for case in cases for message in case.problems]
    return Evaluation(searches, comparisons, against, max(ks), len(cases), problems)


def case_rows(runs: Runs, cases: list[Case], ks: Sequence[int]) -> Iterator[Json]:
    """Yields a row for each case and search."""
    for case in cases:
        for run in runs.exact, *runs.beams, *runs.rules, *runs.against:
            found = run.found(case)
            ranks = (rank for rank, key in enumerate(found.keys, 1) if key in case.expected)
            row = {"id": case.id, "line": case.line, "search": run.name}
            row |= {"expected": list(case.expected.values()), "found": found.entries}
            row["rank"] = next(ranks, None)
            for k in ks:
                row |= {f"{name}@{k}": v for name, v in run.quality(case, k)._asdict().items()}
            yield row | {"problem": " ".join(case.problems) or None}


def _qualities(run: Run, cases: list[Case], k: int) -> list[Sequence[float]]:
    """Returns every case's recall, then every one's NDCG, and then MRR."""
    return list(zip(*(run.quality(case, k) for case in cases), strict=True))


def _gains(run: Run, over: Run, cases: list[Case], k: int) -> Iterator[Difference]:
    return map(paired_difference, _qualities(run, cases, k), _qualities(over, cases, k))


def _measure(run: Run, exact: Run, cases: list[Case], k: int) -> SearchMetrics:
    """Averages quality over all cases, and the rest over the cases that have an exact list."""
    agreement = proven = 0.0
    for case in cases:
        if case.line in exact.lists:
            best, found = exact.found(case).keys[:k], run.found(case)
            agreement += len(set(found.keys[:k]).intersection(best)) / max(1, len(best))
            proven += min(1, found.proven / max(1, len(best)))
    (recall, ndcg, mrr), count = map(fmean, _qualities(run, cases, k)), max(1, len(exact.lists))
    shares = agreement / count, proven / count, run.rows / count
    return SearchMetrics(run.width, k, recall, ndcg, mrr, *shares, run.seconds)

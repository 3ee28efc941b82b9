"""All the searches of one `hornbeam eval`, and what they come to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ...engine.evaluation.cases import Case
from ...engine.evaluation.metrics import Run, measure, qualities
from ..wire.body import Json
from .metrics import Against, Comparison, Difference, Evaluation, Problem, paired_difference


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
        searches += [measure(run, exact, cases, k) for run in (exact, *runs.beams)]
        for run in runs.rules:
            gains = _gains(run, exact, cases, k)
            comparisons.append(Comparison(run.name, measure(run, exact, cases, k), *gains))
        for run in runs.against:
            # A case that a model refuses, as for an item that it lacks, says nothing of its skill.
            both = [case for case in cases if case.line in run.lists and case.line in exact.lists]
            gains = _gains(exact, run, both, k)
            against.append(Against(run.name, measure(run, exact, cases, k), len(both), *gains))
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


def _gains(run: Run, over: Run, cases: list[Case], k: int) -> Iterator[Difference]:
    return map(paired_difference, qualities(run, cases, k), qualities(over, cases, k))

"""What `hornbeam eval` reports, with the paired differences between two searches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev

from ...engine.evaluation.metrics import SearchMetrics

_Z = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Difference:
    mean: float
    interval: tuple[float, float] | None  # 95%; one case gives none


def paired_difference(values: Sequence[float], reference: Sequence[float]) -> Difference:
    """Both have a value for each case. The interval is the normal approximation."""
    differences = [value - other for value, other in zip(values, reference, strict=True)]
    mean, count = fmean(differences), len(differences)
    if count < 2:
        return Difference(mean, None)
    margin = _Z * stdev(differences) / math.sqrt(count)
    return Difference(mean, (mean - margin, mean + margin))


@dataclass(frozen=True)
class Comparison:
    """The exact search under another rule, and what that gains over the first."""

    rule: str
    search: SearchMetrics
    recall: Difference
    ndcg: Difference
    mrr: Difference


@dataclass(frozen=True)
class Against:
    """The exact search of another model, and what the first model gains over it."""

    model: str
    search: SearchMetrics
    cases: int  # that both models ranked, and that are paired
    recall: Difference
    ndcg: Difference
    mrr: Difference


@dataclass(frozen=True)
class Problem:
    line: int
    message: str


@dataclass(frozen=True)
class Evaluation:
    """What --json prints. Each list has its items for one k, and then for the next."""

    searches: list[SearchMetrics]
    comparisons: list[Comparison]
    against: list[Against]
    k: int  # the greatest
    cases: int
    problems: list[Problem]

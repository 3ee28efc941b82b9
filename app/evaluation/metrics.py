"""The measures of a ranked list, and their means over all cases."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Quality(NamedTuple):
    recall: float = 0.0
    ndcg: float = 0.0
    mrr: float = 0.0


def quality(found: Sequence[Hashable], expected: Collection[Hashable], k: int) -> Quality:
    """Returns recall, NDCG and MRR at `k`, with every expected id equally relevant.

    `found` has at most `k` ids, and none twice.
    """
    ranks = [rank for rank, key in enumerate(found, 1) if key in expected]
    if not ranks:
        return Quality()
    ideal = range(1, min(k, len(expected)) + 1)
    return Quality(len(ranks) / len(expected), _gain(ranks) / _gain(ideal), 1 / ranks[0])


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / math.log2(rank + 1) for rank in ranks)


@dataclass(frozen=True)
class SearchMetrics:
    """One search's metrics over all cases, as docs/evaluation.md defines them."""

    width: int | None  # None is the exact search
    k: int
    recall: float
    ndcg: float
    mrr: float
    agreement: float
    proven: float
    rows: float
    seconds: float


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

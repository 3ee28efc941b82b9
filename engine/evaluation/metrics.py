"""The lists that a search found, their measures, and the means of those over all cases."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from ..results import End, Entry
from .cases import Case, Key, key_of

EXACT = "exact"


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
class Found:
    """The ranked list that one search found for one case."""

    entries: list[Entry]  # none twice
    proven: int
    end: End
    is_cut_short: bool = False  # A ranking ran out of rows.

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


def qualities(run: Run, cases: list[Case], k: int) -> list[Sequence[float]]:
    """Returns every case's recall, then every one's NDCG, and then MRR."""
    return list(zip(*(run.quality(case, k) for case in cases), strict=True))


def measure(run: Run, exact: Run, cases: list[Case], k: int) -> SearchMetrics:
    """Averages quality over all cases, and the rest over the cases that have an exact list."""
    agreement = proven = 0.0
    for case in cases:
        if case.line in exact.lists:
            best, found = exact.found(case).keys[:k], run.found(case)
            agreement += len(set(found.keys[:k]).intersection(best)) / max(1, len(best))
            proven += min(1, found.proven / max(1, len(best)))
    (recall, ndcg, mrr), count = map(fmean, qualities(run, cases, k)), max(1, len(exact.lists))
    shares = agreement / count, proven / count, run.rows / count
    return SearchMetrics(run.width, k, recall, ndcg, mrr, *shares, run.seconds)

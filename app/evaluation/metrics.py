"""The measures of a ranked list, and their means over all cases."""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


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
    recall: float
    ndcg: float
    mrr: float
    agreement: float
    proven: float
    rows: float
    seconds: float


@dataclass(frozen=True)
class Problem:
    line: int
    message: str


@dataclass(frozen=True)
class Evaluation:
    """What --json prints."""

    searches: list[SearchMetrics]
    k: int
    cases: int
    problems: list[Problem]

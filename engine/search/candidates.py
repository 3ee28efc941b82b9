"""The values that a search trades in. Each holds one array per field, never an object per beam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ..arrays import Array, Bools, Floats, Ints

# Why a candidate ends an output. Plain integers, since NumPy is slow to compare with an enum.
GOES_ON, END_TOKEN, STOP_STRING, ENTRY, LENGTH, CUT_OFF = range(6)


class _Columns:
    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, index: Any) -> Self:
        return type(self)(*[column[index] for column in vars(self).values()])

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(
            *[c[0].join(c) if isinstance(c[0], _Columns) else np.concatenate(c) for c in columns]
        )


@dataclass(frozen=True)
class Candidates(_Columns):
    """Tokens that may follow live beams. Those that are kept are the next live beams."""

    pools: Ints  # whom it competes with: its group, or at width 1 its sample
    parents: Ints
    tokens: Ints
    sums: Floats
    logprobs: Floats  # the model's own, if the request reports or sums them

    def best_first(self) -> Self:
        """Pool by pool, with the kernel's order of ties."""
        return self[np.lexsort((self.tokens, self.parents, -self.sums, self.pools))]


ROOT = Candidates(*np.zeros((3, 1), np.int64), *np.zeros((2, 1), np.float32))


@dataclass(frozen=True)
class Hypotheses(_Columns):
    """Whole outputs, each known by its last token."""

    last: Candidates
    lengths: Ints
    scores: Floats
    endings: Ints
    texts: Array  # bytes, where a constraint needs them; else None

    @classmethod
    def of(cls, last: Candidates, length: int, penalty: float, endings: Ints, texts: Array) -> Self:
        scores = last.sums.astype(np.float64) / max(length, 1) ** float(penalty)
        return cls(last, np.full(len(last), length), scores, endings, texts)

    def best(self, count: int, merge_texts: bool = False) -> Self:
        """Best first. Those that were cut off inside a constraint rank after all others."""
        order = np.lexsort((-self.scores, self.endings == CUT_OFF))
        if merge_texts:
            order = order[first_of_each(self.texts[order].tolist())]
        return self[order[:count]]


NO_HYPOTHESES = Hypotheses.of(ROOT[:0], 0, 0, np.empty(0, np.int64), np.empty(0, object))


@dataclass(frozen=True)
class Demand:
    """What a search wants to know of a step: the best `count` candidates of each pool."""

    pools: Ints
    starts: Ints  # each pool is a run of the live beams
    stops: Ints
    count: int
    sums: Floats  # float32, for each live beam
    # Also these (beam, token) pairs and each beam's best, whatever their rank.
    probes: tuple[Ints, Ints] | None = None

    def within(self, beams: slice) -> "Demand":
        """The share of some of the beams, numbered from the first of them."""
        if beams.stop - beams.start == len(self.sums):
            return self
        starts, stops = np.clip([self.starts, self.stops], beams.start, beams.stop) - beams.start
        here, probes = starts < stops, self.probes
        if probes:
            inside = (beams.start <= probes[0]) & (probes[0] < beams.stop)
            probes = probes[0][inside] - beams.start, probes[1][inside]
        pools, sums = self.pools[here], self.sums[beams]
        return Demand(pools, starts[here], stops[here], self.count, sums, probes)


@dataclass(frozen=True)
class Top(_Columns):
    """Each row's likeliest tokens by the model's own values: [rows, n]."""

    tokens: Ints
    logprobs: Floats


@dataclass(frozen=True)
class Ranking:
    """The answer to a `Demand`. It holds legal candidates only."""

    candidates: Candidates  # pool by pool, best first
    probed: Candidates | None = None
    narrowed: float = -np.inf  # the best sum that top_k, top_p or min_p ruled out
    top: Top | None = None
    stuck: Bools | None = None  # for the trace: the beams that have no legal token

    @classmethod
    def join(cls, pieces: Sequence["Ranking"], count: int) -> "Ranking":
        """As if the beams had been ranked all at once."""
        if len(pieces) == 1:
            return pieces[0]
        candidates = Candidates.join([piece.candidates for piece in pieces]).best_first()
        ranks = np.arange(len(candidates)) - candidates.pools.searchsorted(candidates.pools)
        probed = [piece.probed for piece in pieces if piece.probed is not None]
        tops = [piece.top for piece in pieces if piece.top is not None]
        stuck = [piece.stuck for piece in pieces if piece.stuck is not None]
        return cls(
            candidates[ranks < count],
            Candidates.join(probed) if probed else None,
            max(piece.narrowed for piece in pieces),
            Top.join(tops) if tops else None,
            np.concatenate(stuck) if stuck else None,
        )


def first_of_each(keys: Sequence[Any]) -> Ints:
    """Where each distinct key first stands, in order."""
    places = dict(zip(reversed(keys), reversed(range(len(keys))), strict=True))
    return np.sort(np.fromiter(places.values(), np.int64))

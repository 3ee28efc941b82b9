"""A result for a reader that writes it out as it goes, and keeps none of it.

As objects, log-probabilities take four times the memory of their JSON, and twenty times that of
the arrays that the search left them in.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, overload

import numpy as np

from ..cache.nodes import Paths
from ..results import TokenLogprob
from ..search.selection import Top
from .generation import GenerationReport

T = TypeVar("T")


class Lazy(Sequence[T]):
    """`make(indices)` builds those items, each time that they are read."""

    def __init__(self, make: Callable[[range], Iterator[T]], indices: range) -> None:
        self._make, self._indices = make, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[T]:
        return self._make(self._indices)

    @overload
    def __getitem__(self, at: int) -> T: ...
    @overload
    def __getitem__(self, at: slice) -> "Lazy[T]": ...
    def __getitem__(self, at: int | slice) -> "T | Lazy[T]":
        if isinstance(at, slice):
            return Lazy(self._make, self._indices[at])
        index = self._indices[at]
        return next(self._make(range(index, index + 1)))


class LazyReport(GenerationReport):
    _LOGPROB_VALUES = 1 / 16  # They stay in their arrays.

    def prompt_logprobs(self) -> Any:
        if not (scores := self._request.prompt_scores):
            return None
        logprobs, top = scores.values()

        def make(rows: range) -> Iterator[TokenLogprob]:
            for row in rows:
                yield self._token(scores.tokens.item(row), logprobs.item(row), self._top(top, row))

        return Lazy(make, range(len(logprobs)))

    def logprobs(self, paths: Paths, row: int, length: int, start: int = 0) -> Any:
        return Lazy(partial(self._steps, paths, row, start), range(length))

    def _steps(self, paths: Paths, row: int, start: int, steps: range) -> Iterator[TokenLogprob]:
        return map(partial(self._chosen, paths, row, start), steps)

    def _top(self, top: Top, row: int, lead: bytes = b"") -> Any:
        # The likeliest come first, so the impossible ones are the last.
        count = int(np.count_nonzero(np.isfinite(top.logprobs[row])))
        return Lazy(partial(self._alternatives, top, row, lead), range(count))

    def _alternatives(
        self, top: Top, row: int, lead: bytes, ranks: range
    ) -> Iterator[TokenLogprob]:
        tokens, logprobs = top.tokens[row].tolist(), top.logprobs[row].tolist()
        return (self._token(tokens[rank], logprobs[rank], (), lead) for rank in ranks)

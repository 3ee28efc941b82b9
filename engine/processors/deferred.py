"""A constraint that each beam or sample enters only once it has written a marker."""

from dataclasses import replace

import numpy as np

from ..arrays import NONE, Array, Bools, Ints
from ..params import Params
from .base import Constraint, Goal, Naming, Plan
from .marker import PASSED, Marker
from .mask import Mask


def defer(constraint: Constraint, marker: Marker) -> Constraint:
    if isinstance(constraint, Goal):
        return DeferredGoal(constraint, marker)
    return Deferred(constraint, marker)


class Deferred(Constraint):
    # A state is a record: how much of the marker is `matched`, how many tokens are `left`, and the
    # `inner` constraint's own state, which stays at its start until the marker is passed.

    begins_late = True

    def __init__(self, inner: Constraint, marker: Marker) -> None:
        self._inner, self._marker = inner, marker
        self.name, self.warning, self.shows = inner.name, inner.warning, inner.shows
        self.closed, self.merges_texts = inner.closed, inner.merges_texts
        self.ends_without_token, self.is_narrowed = inner.ends_without_token, inner.is_narrowed
        self.closers, self.trie = inner.closers, inner.trie
        self.reserves, self.most_entries = inner.reserves, inner.most_entries
        self.entry_bytes = inner.entry_bytes

    def check(self, params: Params) -> None:
        self._inner.check(params)

    def initial(self, plan: Plan) -> Array:
        self._plan, inner = plan, self._inner.initial(plan)
        own = [("matched", np.int64), ("left", np.int64)]
        states = np.zeros(1, [*own, ("inner", inner.dtype, inner.shape[1:])])
        states["left"], states["inner"] = plan.tokens, inner
        return states

    def advance(self, states: Array, tokens: Ints) -> Array:
        inside, after = _inside(states), states.copy()
        after["matched"] = self._marker.advance(states["matched"], tokens)
        after["left"] -= 1
        if inside.any():
            after["inner"][inside] = self._inner.advance(states["inner"][inside], tokens[inside])
        if (entering := _inside(after) & ~inside).any():
            # A beam that comes too late to meet the constraint is cut off in it, like any other.
            left = max(int(after["left"][0]), self.reserves)
            after["inner"][entering] = self._inner.initial(replace(self._plan, tokens=left))
        return after

    def restrict(self, states: Array, mask: Mask) -> None:
        if (inside := _inside(states)).any():
            legal = Mask(int(inside.sum()), mask.vocab)
            self._inner.restrict(states["inner"][inside], legal)
            mask.words[inside] &= legal.words

    def ends(self, states: Array, tokens: Ints) -> tuple[Bools, Bools]:
        inside = _inside(states)
        ends, goes_on = np.zeros(len(states), np.bool_), np.ones(len(states), np.bool_)
        ends[inside], goes_on[inside] = self._inner.ends(states["inner"][inside], tokens[inside])
        return ends, goes_on

    def accepts(self, text: bytes) -> bool:
        _, marker, rest = text.partition(self._marker.text)
        return bool(marker) and self._inner.accepts(rest)

    def runs(self, states: Array, limit: int) -> Ints:
        if _inside(states).all():
            return self._inner.runs(states["inner"], limit)
        return super().runs(states, limit)

    def entries_of(self, outputs: list[list[int]]) -> Naming | None:
        return self._inner.entries_of(list(map(self._marker.rest, outputs)))

    def trie_nodes(self, states: Array) -> Ints:
        return np.where(_inside(states), self._inner.trie_nodes(states["inner"]), NONE)


class DeferredGoal(Deferred, Goal):
    _inner: Goal

    def needed(self, states: Array) -> Ints:
        """Counts the marker as one more step, so that the beams that wrote it keep their room."""
        return self._inner.needed(states["inner"]) + ~_inside(states)

    def offers(self, states: Array) -> tuple[Ints, Ints]:
        inside = np.flatnonzero(_inside(states))
        if not len(inside):
            return inside, inside
        rows, tokens = self._inner.offers(states["inner"][inside])
        return inside[rows], tokens


def _inside(states: Array) -> Bools:
    return states["matched"] == PASSED  # type: ignore[no-any-return]

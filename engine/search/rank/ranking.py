"""A ranking as Python sees it: how it begins, and what it has found."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from ...arrays import Array, Ints
from ...cache.nodes import History
from ...jit.decorators import compiled
from ...jit.pointers import view
from ...jit.records import Struct
from ...jit.sorting import sort_indices
from ...jit.vector import LENGTH, free
from ...processors.in_catalog import InCatalog
from ...state import ALL_LEGAL, BEAM, Forest, SamplingState
from ..base import Search
from .expand import begin_ranking, plan_ranking
from .frontier import best_possible
from .state import BRANCH, IN_FRONTIER, STANDING, RankState, log_add, log_of

_SMALL_TRIE = 128  # Tries of up to so many rows are scored whole: pruning costs more than it saves.
_LEAST_EXPANSIONS = 32  # branches in a pass

# A ranking reads the values of all legal tokens, so it has no use for the kernel's candidates.
_SAMPLING = Struct(
    SamplingState, treatment=ALL_LEGAL, group_count=1, contenders=np.zeros(1, np.int32)
)


@dataclass(frozen=True)
class RankLimits:
    results: int
    rows: int  # in all
    pass_rows: int


@dataclass(frozen=True)
class Outcome:
    leaders: Array  # the best standings, best first
    proven: int  # how many of the first are surely the best, with their whole probability
    log_mass: tuple[float, float]  # bounds on the log-probability of any legal entry
    rows: int
    is_cut_short: bool  # It ran out of rows or slots.


class _OwnedState(Struct):
    """A `RankState`, whose vectors are freed with it."""

    def __del__(self) -> None:
        if not sys.is_finalizing():
            free_vectors(self.array)


class RankPlan:
    """All of a ranking that does not depend on its prompt."""

    def __init__(
        self, catalog: InCatalog, output: Struct, boosts: Struct | None, limits: RankLimits
    ) -> None:
        """The structs hold `OutputRules` and `Boosts`."""
        self.catalog, self.output, self.limits = catalog, output, limits
        self.count, scores_all = plan_ranking(
            catalog.trie.state.array, limits.results, limits.rows, _SMALL_TRIE
        )
        self.aliases = catalog.scope.catalog.aliases(catalog.trie.trie)
        self.fields: dict[str, object] = {  # of `RankState`
            "count": self.count,
            "row_budget": limits.rows,
            "least_expansions": _LEAST_EXPANSIONS,
            "scores_all": scores_all,
            "pruned_bound": -math.inf,
        } | ({"boosts": boosts} if boosts else {})


class Ranking(Search):
    def __init__(self, plan: RankPlan, forced: list[int], lead: str, slots: int) -> None:
        """`forced` is the first token that the checkpoint demands, if any, and `lead` is as in
        `OutputStart`. The cache has so many `slots` beyond the prompt's.
        """
        self.catalog, self.count, self.limits = plan.catalog, plan.count, plan.limits
        self.forced, self.lead = forced, lead
        own = _OwnedState(RankState, slot_budget=slots, **plan.fields)
        if plan.aliases:
            _, ids = plan.aliases.record["bounds"]
            own.set(aliases=plan.aliases, has_standing=np.zeros(ids // 8 + 1, np.uint8))
        super().__init__(
            own,
            np.zeros(min(plan.limits.pass_rows, plan.limits.rows), BEAM),
            reserved_slots=1,
            catalog=plan.catalog.trie.state,
            output=plan.output,
            sampling=_SAMPLING,
        )

    @property
    def first_nodes(self) -> int:
        return len(self._beams)

    @property
    def records(self) -> int:
        """The number of branches and standings, all of which `outcome` reads."""
        return int(self._own.record["branches"][LENGTH] + self._own.record["standings"][LENGTH])

    def begin(self, forest: Forest, request_index: int, history: History) -> None:
        super().begin(forest, request_index, history)
        begin_ranking(forest, request_index)

    def outcome(self) -> Outcome:
        """Reads a ranking that is over. Ids with equal scores come in the catalog's order."""
        own, entries = self._own.record, self.catalog.scope.trie.order
        leaders, proven, least, most = conclude(self._own.array, entries)
        return Outcome(leaders, proven, (least, most), int(own["rows"]), bool(own["is_cut_short"]))


@compiled
def conclude(rankings: Array, entries: Ints) -> tuple[Array, int, float, float]:
    """Returns an `Outcome`'s leaders, proven and log_mass. `entries` is the trie's `order`."""
    ranking = rankings[0]
    best_unfinished, unscored = ranking.pruned_bound, log_of(ranking.pruned_mass)
    for number, branch in enumerate(view(ranking.branches, BRANCH)):
        if branch.status == IN_FRONTIER:
            best_unfinished = max(best_unfinished, best_possible(ranking, number))
            unscored = log_add(unscored, branch.sum) if branch.adds_mass else unscored

    standings = view(ranking.standings, STANDING)
    order, keys = np.empty((2, len(standings)), np.int64), np.empty((2, len(standings)), np.float64)
    for at, standing in enumerate(standings):
        order[0, at], keys[0, at], keys[1, at] = at, entries[standing.position], -standing.score
        if standing.lower_bound < standing.upper_bound:
            best_unfinished = max(best_unfinished, standing.upper_bound)
    for key in range(2):
        sort_indices(order[0], keys[key], order[1])

    leaders, proven = np.empty(min(ranking.count, len(standings)), STANDING), 0
    for at in range(len(leaders)):
        leader = leaders[at] = standings[order[0, at]]
        is_final = leader.lower_bound == leader.upper_bound
        proven += proven == at and is_final and leader.score >= best_unfinished
    least = log_of(ranking.scored_mass)
    return leaders, proven, min(least, 0.0), min(log_add(least, unscored), 0.0)


@compiled
def free_vectors(rankings: Array) -> None:
    ranking = rankings[0]
    frontier = ranking.best_first, ranking.worst_first, ranking.newest, ranking.dive_bounds
    for heap in (*frontier, ranking.leaders):
        free(heap.slots)
    free(ranking.branches)
    free(ranking.tips)
    free(ranking.standings)
    free(ranking.tracked)
    free(ranking.stale)

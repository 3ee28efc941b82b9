"""A ranking as Python sees it: how it begins, and what it has found."""

import math
import sys
from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ...cache.nodes import History
from ...catalog.query.caps import CapRules, add_to_list, start_list
from ...jit.decorators import compiled
from ...jit.pointers import view
from ...jit.records import Struct
from ...jit.sorting import sort_indices
from ...jit.vector import LENGTH, free
from ...limits import RANK_RESULTS
from ...processors.in_catalog import InCatalog
from ...state import ALL_LEGAL, BEAM, SPARSE_ALL_LEGAL, Forest, SamplingState
from ..base import Search
from .baseline import Baseline, apply_baseline
from .expand import begin_ranking, plan_ranking
from .frontier import best_possible
from .state import BRANCH, CAPPED, IN_FRONTIER, MASS, STANDING, RankState, add_mass, log_add, log_of

_SMALL_TRIE = 128  # Tries of up to so many rows are scored whole: pruning costs more than it saves.
# How much a pass expands, as in `RankState`. Under caps it takes less, since any pass may fill a
# cap and so spare many branches.
_PASS_SIZE = {"dive_width": RANK_RESULTS, "least_expansions": 32, "growth": 1 / 2}
_CAPPED_PASS_SIZE = {"dive_width": 8, "least_expansions": 12, "growth": 1 / 8}

# A ranking reads the values of all legal tokens, so it has no use for the kernel's candidates.
_DENSE, _SPARSE = (
    Struct(SamplingState, treatment=treatment, group_count=1, contenders=np.zeros(1, np.int32))
    for treatment in (ALL_LEGAL, SPARSE_ALL_LEGAL)
)


@dataclass(frozen=True)
class RankLimits:
    results: int
    rows: int  # in all
    pass_rows: int


@dataclass(frozen=True)
class RankRules:
    output: Struct  # `OutputRules`
    boosts: Struct | None = None  # `Boosts`
    caps: CapRules | None = None
    baseline_key: bytes | None = None  # is equal for rankings that can share their baseline
    keeps_aliases_apart: bool = False  # Each entry is a result, as a baseline needs it.


@dataclass(frozen=True)
class Outcome:
    leaders: Array  # the best standings, best first
    probabilities: list[float]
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

    def __init__(self, catalog: InCatalog, rules: RankRules, limits: RankLimits) -> None:
        self.catalog, self.rules, self.limits = catalog, rules, limits
        n = min(limits.results, rules.caps.longest_list) if rules.caps else limits.results
        # The search finds `sought` ids, of which `count` are returned. Under a baseline it finds
        # all: any may be lifted to the top, and `probability` is a softmax over all.
        self.sought, self.scores_all = plan_ranking(
            catalog.trie.state.array,
            RANK_RESULTS if rules.baseline_key else n,
            limits.rows,
            _SMALL_TRIE,
        )
        self.count, scope = min(self.sought, n), catalog.scope
        self.aliases = None if rules.keeps_aliases_apart else scope.catalog.aliases(scope.trie)
        pass_size = _CAPPED_PASS_SIZE if rules.caps else _PASS_SIZE
        self.fields: dict[str, object] = {  # of `RankState`
            "count": self.sought,
            "row_budget": limits.rows,
            **pass_size,
            "dive_width": min(self.sought, pass_size["dive_width"]),
            "scores_all": self.scores_all,
            "order": scope.trie.order,
            **dict.fromkeys(["threshold", "cutoff", "pruned_bound"], -math.inf),
        } | ({"boosts": rules.boosts} if rules.boosts else {})


class Ranking(Search):
    baseline: Baseline | None = None  # is set before the request runs, if its rules name one

    def __init__(self, plan: RankPlan, forced: list[int], lead: str, slots: int) -> None:
        """`forced` is the first token that the checkpoint demands, if any, and `lead` is as in
        `OutputStart`. The cache has so many `slots` beyond the prompt's.
        """
        self.catalog, self.count, self.limits = plan.catalog, plan.count, plan.limits
        self.rules, self.forced, self.lead = plan.rules, forced, lead
        own = _OwnedState(RankState, slot_budget=slots, **plan.fields)
        if plan.aliases:
            _, ids = plan.aliases.record["bounds"]
            own.set(aliases=plan.aliases, has_standing=np.zeros(ids // 8 + 1, np.uint8))
        if caps := plan.rules.caps:
            own.set(caps=caps.start(plan.sought))
        super().__init__(
            own,
            np.zeros(min(plan.limits.pass_rows, plan.limits.rows), BEAM),
            reserved_slots=1,
            catalog=plan.catalog.trie.state,
            output=plan.rules.output,
            sampling=_SPARSE if plan.catalog.trie.has_support else _DENSE,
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
        own, total = self._own.record, self._apply_baseline()
        leaders, proven, least, most = conclude(self._own.array, self.count)
        rows, is_cut_short = int(own["rows"]), bool(own["is_cut_short"])
        if total is None:
            total = most
        elif is_cut_short:  # The bounds know nothing of the baseline.
            proven = 0
        shares = (leaders["logprob"] - leaders["baseline"] - total).tolist()
        probabilities = [math.exp(share) if share < 0 else 1.0 for share in shares]
        return Outcome(leaders, probabilities, proven, (least, most), rows, is_cut_short)

    def _apply_baseline(self) -> float | None:
        if not (baseline := self.baseline):
            return None
        columns = self.catalog.scope.entry_numbers()
        return apply_baseline(self._own.array, columns, baseline.logprobs, baseline.means)


@compiled
def conclude(rankings: Array, count: int) -> tuple[Array, int, float, float]:
    """Returns an `Outcome`'s leaders, proven and log_mass."""
    ranking = rankings[0]
    best_unfinished, unscored = ranking.pruned_bound, np.zeros(1, MASS)[0]
    for number, branch in enumerate(view(ranking.branches, BRANCH)):
        if branch.status == IN_FRONTIER:
            best_unfinished = max(best_unfinished, best_possible(ranking, number))
        if branch.status in (IN_FRONTIER, CAPPED) and branch.adds_mass:
            add_mass(unscored, branch.sum)

    standings, entries = view(ranking.standings, STANDING), view(ranking.order, np.int32)
    order, keys = np.empty((2, len(standings)), np.int64), np.empty((2, len(standings)), np.float64)
    for at, standing in enumerate(standings):
        order[0, at], keys[0, at] = at, entries[standing.position]
        keys[1, at] = standing.baseline - standing.score
    for key in range(2):
        sort_indices(order[0], keys[key], order[1])

    leaders, found, proven = np.empty(min(count, len(standings)), STANDING), 0, 0
    start_list(ranking.caps)
    for number in order[0]:
        score = -keys[1, number]
        if found < count and add_to_list(ranking.caps, standings[number].position, score):
            leaders[found] = standings[number]
            leader = leaders[found]
            is_final = leader.lower_bound == leader.upper_bound
            proven += proven == found and is_final and leader.score >= best_unfinished
            leader.score, found = score, found + 1
    least = log_of(ranking.scored_mass)
    most = log_add(least, log_add(log_of(ranking.pruned_mass), log_of(unscored)))
    return leaders[:found], proven, min(least, 0.0), min(most, 0.0)


@compiled
def free_vectors(rankings: Array) -> None:
    ranking = rankings[0]
    frontier = ranking.best_first, ranking.worst_first, ranking.newest, ranking.dive_bounds
    for heap in (*frontier, ranking.leaders, ranking.finalists):
        free(heap.slots)
    free(ranking.branches)
    free(ranking.tips)
    free(ranking.standings)
    free(ranking.walked)
    free(ranking.tracked)
    free(ranking.stale)

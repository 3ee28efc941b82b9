"""A ranking as Python sees it: how it begins, and what it has found."""

import math
import weakref
from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ...cache.nodes import History
from ...jit.decorators import compiled
from ...jit.pointers import view
from ...jit.records import Struct
from ...jit.vector import LENGTH, free
from ...processors.in_catalog import InCatalog
from ...state import ALL_LEGAL, BEAM, Forest, SamplingState
from ..base import Search
from .expand import begin_ranking, plan_ranking
from .frontier import best_possible
from .state import BRANCH, IN_FRONTIER, STANDING, RankState, log_add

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
    slots: int  # beyond the prompt's


@dataclass(frozen=True)
class Outcome:
    leaders: Array  # the best standings, best first
    proven: int  # how many of the first are surely the best, with their whole probability
    log_mass: tuple[float, float]  # bounds on the log-probability of any legal entry
    rows: int
    is_cut_short: bool  # It ran out of rows or slots.


class Ranking(Search):
    def __init__(
        self,
        catalog: InCatalog,
        forced: list[int],
        lead: str,
        output: Struct,
        boosts: Struct | None,
        limits: RankLimits,
    ) -> None:
        """`forced` is the first token that the checkpoint demands, if any, and `lead` is as in
        `OutputStart`. The structs hold `OutputRules` and `Boosts`.
        """
        self.catalog, self.forced, self.lead, self.limits = catalog, forced, lead, limits
        entries = catalog.trie
        self.count, scores_all = plan_ranking(
            entries.state.array, limits.results, limits.rows, _SMALL_TRIE
        )
        own = Struct(
            RankState,
            count=self.count,
            row_budget=limits.rows,
            slot_budget=limits.slots,
            least_expansions=_LEAST_EXPANSIONS,
            scores_all=scores_all,
            pruned_bound=-math.inf,
            pruned_mass=-math.inf,
            scored_mass=-math.inf,
        )
        if aliases := catalog.scope.catalog.aliases(entries.trie):
            _, ids = aliases.record["bounds"]
            own.set(aliases=aliases, has_standing=np.zeros(ids // 8 + 1, np.uint8))
        if boosts:
            own.set(boosts=boosts)
        weakref.finalize(self, free_vectors, own.array).atexit = False
        beams = np.zeros(min(limits.pass_rows, limits.rows), BEAM)
        super().__init__(
            own, beams, reserved_slots=1, catalog=entries.state, output=output, sampling=_SAMPLING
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
        standings, best_unfinished, unscored_mass = conclude(self._own.array)
        order = np.lexsort(
            (self.catalog.scope.trie.order[standings["position"]], -standings["score"])
        )
        leaders, own = standings[order[: self.count]], self._own.record
        is_proven = (leaders["lower_bound"] == leaders["upper_bound"]) & (
            leaders["score"] >= best_unfinished
        )
        scored = float(own["scored_mass"])
        return Outcome(
            leaders,
            len(leaders) if is_proven.all() else int(is_proven.argmin()),
            (min(scored, 0.0), min(float(np.logaddexp(scored, unscored_mass)), 0.0)),
            int(own["rows"]),
            bool(own["is_cut_short"]),
        )


@compiled
def conclude(rankings: Array) -> tuple[Array, float, float]:
    """Returns the standings of `rankings[0]`, the best score that anything unfinished could reach,
    and the log of the probability of all that was not scored.
    """
    ranking = rankings[0]
    best_unfinished, mass = ranking.pruned_bound, ranking.pruned_mass
    for number, branch in enumerate(view(ranking.branches, BRANCH)):
        if branch.status == IN_FRONTIER:
            best_unfinished = max(best_unfinished, best_possible(ranking, number))
            mass = log_add(mass, branch.sum) if branch.adds_mass else mass
    standings = view(ranking.standings, STANDING)
    copied = np.empty(len(standings), STANDING)
    for at in range(len(standings)):
        copied[at] = standings[at]
        if standings[at].lower_bound < standings[at].upper_bound:
            best_unfinished = max(best_unfinished, standings[at].upper_bound)
    return copied, best_unfinished, mass


@compiled
def free_vectors(rankings: Array) -> None:
    ranking = rankings[0]
    for heap in ranking.best_first, ranking.worst_first, ranking.newest, ranking.leaders:
        free(heap.slots)
    free(ranking.branches)
    free(ranking.tips)
    free(ranking.standings)
    free(ranking.tracked)
    free(ranking.stale)

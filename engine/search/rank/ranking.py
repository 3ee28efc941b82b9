"""The true best entries of a catalog, by branch and bound.

A narrow dive finds `n` entries. From then on the n-th best score is a threshold: each pass
continues the most hopeful prefixes that are above it, at any depth, and the threshold rises until
none is left. What the search does depends on the request alone, never on the rest of the batch.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from ...arrays import NONE, Array, Bools, Ints
from ...cache.nodes import History
from ...cache.slots import Slots
from ...catalog.index.aliases import NO_ALIASES, Aliases
from ...catalog.index.bitmap import NO_BITMAP
from ...catalog.index.peaks import NO_BOOSTS
from ...catalog.index.trie import Trie
from ...catalog.query.boosts import Boosting
from ...catalog.query.walk import TrieView
from ...state import BEAM, NODE, REQUEST, Forest, State
from ..base import Search
from ..selection import Findings, Probes
from ..table import RowTable
from .frontier import CELL, IS_CONTINUED, IS_DROPPED, STAYS, measure, move_on, read_pass
from .standings import STANDING, appraise

_SMALL_TRIE = 128  # rows, which cost less than the further passes that would spare some of them
_LEAST_STRIDE = 32  # prefixes to continue in a pass


@dataclass(frozen=True)
class Budget:
    rows: int  # in all
    pass_rows: int
    slots: int  # beyond the prompt's


class Ranking(Search):
    def __init__(
        self, view: TrieView, aliases: Aliases, boosting: Boosting, count: int, budget: Budget
    ) -> None:
        """The caller writes the rules of scoring into `state`."""
        super().__init__()
        self._view, self._aliases, self._boosting, self.budget = view, aliases, boosting, budget
        self.rows = 0
        self.standings: Array = np.empty(0, STANDING)
        self.ran_out_of: str | None = None  # "rows" or "slots"
        self._cells: Array = np.empty(0, CELL)
        self._dropped_hope = -math.inf  # the best, of what was given up for lack of rows
        self._dropped_mass = np.full(2, -math.inf)  # of scored cells, and of prefixes

        view.attach(self.state)
        self.state.set(beam_count=1, group_count=1, max_rows=1, has_probes=True, follows_steps=True)
        self.entries, _ = measure(self.state.as_array(), 0)
        self.count = min(count, self.entries)
        # Where every entry has to be scored, or all cost little, no bound is worth a pass.
        limit = min(budget.rows, budget.rows if self.count == self.entries else _SMALL_TRIE)
        self._scores_all = measure(self.state.as_array(), limit)[1] <= limit
        self._beams = np.zeros(min(budget.pass_rows, budget.rows), BEAM)
        self.state.refer(beams=self._beams, widths=np.ones(1, np.int32))

    @property
    def most_new_nodes(self) -> int:
        return len(self._beams)

    def begin(self, forest: Forest, request_index: int, history: History) -> None:
        super().begin(forest, request_index, history)
        none = np.empty(0, np.int64)
        move_on(forest, request_index, self._cells, none, self._most_tips(live=0), self._scores_all)

    def probes(self, table: RowTable, at: int) -> Probes:
        """Every token that may follow every tip."""
        first, stop = table.row_bounds[at : at + 2]
        rows = table.rows[first:stop]
        owners = np.arange(first, stop).repeat(rows["list_stop"] - rows["list_start"])
        return Probes(owners, table.lists[rows[0]["list_start"] : rows[-1]["list_stop"]])

    def follow(self, forest: Forest, findings: Findings, at: int, candidates: Array) -> None:
        table, probed = findings.table, findings.probed
        request_index, (first, stop) = (
            int(table.request_indices[at]),
            table.row_bounds[at : at + 2].tolist(),
        )
        bounds = probed.rows.searchsorted(np.arange(first, stop + 1))
        self.rows += stop - first
        cells = read_pass(forest, request_index, self._cells, bounds, probed.tokens, probed.values)
        if self._aliases is not NO_ALIASES:
            cells = cells.take(cells["first_entry"].argsort(kind="stable"))
        self.standings = appraise(
            forest, request_index, cells, self._aliases, self._boosting.boosts
        )
        self._cells = self._move_on(forest, request_index, cells)

    def leaders(self) -> Array:
        """The best standings. Ids with equal scores come in the catalog's order."""
        standings = self.standings
        order = np.lexsort((self._view.trie.order[standings["position"]], -standings["score"]))
        return standings[order[: self.count]]

    def proven(self, leaders: Array) -> int:
        """How many of the first `leaders` are surely the best, with their whole probability."""
        cells, standings = self._cells, self.standings
        rivals = [
            cells["hope"][cells["parent"] != NONE],
            standings["most"][standings["least"] < standings["most"]],
        ]
        bound = np.concatenate(rivals).max(initial=self._dropped_hope)
        is_proven = (leaders["least"] == leaders["most"]) & (leaders["score"] >= bound)
        return int(np.append(is_proven, False).argmin())

    def log_mass(self) -> tuple[float, float]:
        """Bounds on the log-probability that the model gives any legal entry."""
        scored, unscored = np.logaddexp(self._dropped_mass, _log_mass(self._cells)).tolist()
        return min(scored, 0.0), min(float(np.logaddexp(scored, unscored)), 0.0)

    def _move_on(self, forest: Forest, request_index: int, cells: Array) -> Array:
        """Makes the next pass's tips, and returns the cells that remain."""
        threshold = self._threshold()
        # Another entry of an id may yet lift it, and its cells are then needed after all.
        slack = self._aliases.slack
        may_go: Bools | bool = slack[cells["trie_node"]] == 0 if len(slack) else True
        is_prefix, hopes = cells["parent"] != NONE, cells["hope"]
        drops = (hopes < threshold) & may_go
        order: Ints = np.flatnonzero(is_prefix & (hopes >= threshold))
        if self._scores_all:
            order = np.flatnonzero(is_prefix)
            order, drops = order[cells["first_entry"][order].argsort()], drops & ~is_prefix
        else:
            order = order[(-hopes[order]).argsort(kind="stable")]
            # The rows that are left could never reach these.
            hopeless = np.zeros(len(cells), np.bool_)
            hopeless[order[self.budget.rows - self.rows :]] = True
            if (hopeless := hopeless & may_go & (threshold > -math.inf)).any():
                self._dropped_hope = max(self._dropped_hope, float(hopes[hopeless].max()))
                self.ran_out_of, drops = "rows", drops | hopeless
                order = order[~hopeless[order]]
        if drops.any():
            cells["fate"][drops] = IS_DROPPED
            self._dropped_mass = np.logaddexp(self._dropped_mass, _log_mass(cells[drops]))
            move_on(forest, request_index, cells, order[:0], 0, False)
            cells["fate"][drops] = IS_CONTINUED  # so that they are not let go again

        most_tips = self._most_tips(int(self.state.record["live"]))
        if len(order) and not most_tips:
            self.ran_out_of = "rows" if self.rows == self.budget.rows else "slots"
        if not self._scores_all:
            order = self._stride(cells, order, threshold)
        move_on(forest, request_index, cells, order, most_tips, self._scores_all)
        return cells.compress(cells["fate"] == STAYS)

    def _threshold(self) -> float:
        """A score that `count` ids surely reach."""
        least = self.standings["least"]
        if len(least) < self.count:
            return -math.inf
        return float(np.partition(least, -self.count)[-self.count])

    def _stride(self, cells: Array, order: Ints, threshold: float) -> Ints:
        """Of the prefixes that matter, best first, those to continue in the next pass."""
        if threshold > -math.inf:
            # A longer stride saves passes. A shorter one saves rows, as the threshold rises.
            return order[: max(_LEAST_STRIDE, self.count, self.rows // 2)]
        deeper = order[cells["is_new"][order]]
        order = deeper if len(deeper) else order
        if not len(order):
            return order
        # The dive is no wider than what can be followed to its end.
        rest = self._view.trie.nodes["longest"][cells["trie_node"][order]] - cells["depth"][order]
        room = min(self.budget.rows - self.rows, self.budget.slots - self.state.record["live"])
        affordable = int((rest + self._view.scores_end).cumsum().searchsorted(room, "right"))
        return order[: max(1, min(self.count, affordable))]

    def _most_tips(self, live: int) -> int:
        budget = self.budget
        return min(budget.pass_rows, budget.rows - self.rows, budget.slots - live)


def _log_mass(cells: Array) -> Array:
    """Of the scored cells, and of the prefixes."""
    sums, is_prefix = np.where(cells["adds_mass"], cells["sum"], -math.inf), cells["parent"] != NONE
    return np.array(
        [np.logaddexp.reduce(sums[kind], initial=-math.inf) for kind in (~is_prefix, is_prefix)]
    )


@cache
def warm_up() -> None:
    """Compiles what a step of ranking runs, so that the engine's thread need not."""
    stack, none = Slots(1).stack, np.empty(0, np.int64)
    forest = Forest(np.zeros(1, REQUEST), np.zeros(1, NODE), stack, stack)
    cells = read_pass(forest, 0, np.empty(0, CELL), none, none, np.empty(0, np.float32))
    appraise(forest, 0, cells, NO_ALIASES, NO_BOOSTS)
    move_on(forest, 0, cells, none, 0, False)
    trie, state = Trie.of_one_token(), State()
    TrieView(trie, NO_BITMAP, stack[:0], False, False).attach(state)
    measure(state.as_array(), 0)
    trie.sequences(none)

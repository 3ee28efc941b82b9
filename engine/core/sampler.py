"""One step of every search that has its logits: launched on the device, then committed here.

Both halves are a fixed number of calls, whatever the batch. Only a request with Python hooks, as
for a plugin, a grammar or a stop string, is called by itself.
"""

import time

from torch import Tensor

from ..arrays import Array
from ..kernels.cpu.threads import thread_count, threads_for
from ..kernels.interface import Select
from ..model.logits import Logits
from ..processors.mask import Mask
from ..search.beam.judge import judge
from ..search.beam.step import advance_beams
from ..search.offers import Offers
from ..search.rank.step import RankRows, advance_rankings, read_rankings
from ..search.selection import Findings, Selection
from ..search.table import FIRST_MASK, REQUEST_INDEX, RowTable, build_table, find_ready
from .pack import Pass
from .request import Request
from .running import Running

_WORK_OF_A_BRANCH = 1000  # It takes about as long as this many multiply-adds.


class Sampler:
    def __init__(self, running: Running, select: Select, vocab: int) -> None:
        self._running, self._select = running, select
        self._vocab = vocab
        self._no_masks = Mask(0, self._vocab)

    def launch(self, packed: Pass, logits: Logits) -> Selection | None:
        """Starts selecting for the searches that have rows in this pass, if any still do."""
        if (table := self._table(packed)) is None:
            return None
        selection = Selection(self._running.forest(), table, self._offers(table), self._vocab)
        selection.launch(logits, self._select, self._run_plugins)
        return selection

    def commit(self, selection: Selection) -> bool:
        """Advances all searches. Returns whether some have logits for a further step."""
        findings = selection.collect()
        rankings = int(findings.table.row_bounds.searchsorted(len(findings.log_totals)))
        if rankings:  # They come first in the table.
            self._advance_rankings(findings, rankings)
        has_beams = rankings < len(findings.table.request_indices)
        return has_beams and self._advance_beams(findings, rankings)

    def _advance_rankings(self, findings: Findings, count: int) -> None:
        table, logits, totals = findings.table, findings.listed_logits, findings.log_totals
        threads = threads_for(_WORK_OF_A_BRANCH * len(logits), min(thread_count(), count))
        found = RankRows(table.row_bounds[: count + 1], table.rows, table.lists, logits, totals)
        read_rankings(threads, self._running.forest(), found)
        done = nodes = 0
        while done < count:  # The call is repeated if it needs more nodes.
            forest = self._running.forest(nodes)
            done, nodes = advance_rankings(forest, table.request_indices[:count], done)

    def _advance_beams(self, findings: Findings, first: int) -> bool:
        table, candidates = findings.table, findings.candidates
        group_bounds = table.group_bounds[first:]
        forest = self._running.forest(2 * len(candidates))
        judge(forest, table.rows, table.groups[group_bounds[0] :], candidates)
        followers = self._running.with_flag(table.request_indices, "follows_steps")
        for at, request in followers:
            with request.guard():
                request.search.review(_own(table, at, candidates))
        now = time.monotonic()
        has_rows = advance_beams(forest, group_bounds, table.groups, candidates, self._vocab, now)
        for at, request in followers:
            if not request.error:
                with request.guard():
                    request.search.follow(forest, findings, at, _own(table, at, candidates))
        return has_rows

    def _table(self, packed: Pass) -> RowTable | None:
        ready = find_ready(self._running.states, packed.request_indices, packed.beam_rows)
        if ready.shape[1] == 1:
            return None
        bounds = ready[FIRST_MASK]
        masks = Mask(bounds[-1], self._vocab) if bounds[-1] else self._no_masks
        for at, request in self._running.with_flag(ready[REQUEST_INDEX, :-1], "has_masks"):
            with request.guard():
                request.search.restrict(masks.rows(bounds[at], bounds[at + 1]))
            if request.error:
                return self._table(packed)
        return build_table(self._running.forest(), ready, masks.words)

    def _offers(self, table: RowTable) -> Offers | None:
        found = []
        for at, request in self._running.with_flag(table.request_indices, "has_offers"):
            with request.guard():
                found.append(request.search.offers(table, at))
        return Offers.join(found) if found else None

    def _run_plugins(self, request_index: int, scores: Tensor, beams: slice) -> Tensor:
        request: Request = self._running.requests[request_index]
        if not request.error:
            with request.guard():
                return request.search.apply(scores, beams)
        return scores


def _own(table: RowTable, at: int, candidates: Array) -> Array:
    """Returns a view of the candidates of the table's request number `at`."""
    first, last = table.groups[table.group_bounds[at]], table.groups[table.group_bounds[at + 1] - 1]
    return candidates[first["first_candidate"] : last["stop_candidate"]]

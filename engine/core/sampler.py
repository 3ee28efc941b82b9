"""One step of every search that has its logits: launched on the device, then committed here.

Both halves are a fixed number of calls, whatever the batch. Only a request that brings Python,
such as a plugin, a grammar or a stop string, is called by itself.
"""

import time

import numpy as np
from torch import Tensor

from ..arrays import Array, Ints
from ..kernels.interface import Select
from ..model.logits import Logits
from ..processors.mask import Mask
from ..search.beam.phrases import with_probed
from ..search.beam.step import advance
from ..search.candidates import judge
from ..search.selection import NO_PROBES, Probes, Selection
from ..search.table import FIRST_MASK, REQUEST_INDEX, RowTable, build_table, find_ready
from .pack import Pass
from .request import Request
from .running import Running


class Sampler:
    def __init__(self, running: Running, select: Select, vocab: int) -> None:
        self._running, self._select = running, select
        self._vocab = vocab
        self._no_masks = Mask(0, self._vocab)

    def launch(self, packed: Pass, logits: Logits) -> Selection | None:
        """Starts selecting for the searches that have rows in this pass, if any still do."""
        if (table := self._table(packed)) is None:
            return None
        probes, endings = self._probes(table), self._ending_tokens(table)
        selection = Selection(self._running.forest(), table, probes, self._vocab, endings)
        selection.launch(logits, self._select, self._run_plugins)
        return selection

    def commit(self, selection: Selection) -> bool:
        """Returns whether some search has logits for a further step."""
        findings = selection.collect()
        table, candidates = findings.table, findings.candidates
        if self._running.with_flag(table.request_indices, "has_phrases"):
            candidates = with_probed(findings, self._running.states["has_phrases"])
        forest = self._running.forest(2 * len(candidates))
        judge(forest, table.rows, table.groups, candidates)
        followers = self._running.with_flag(table.request_indices, "follows_steps")
        for at, request in followers:
            with request.guard():
                request.search.review(_own(table, at, candidates))
        now = time.monotonic()
        has_rows = advance(forest, table.group_bounds, table.groups, candidates, self._vocab, now)
        for at, request in followers:
            if not request.error:
                with request.guard():
                    forest = self._running.forest(request.search.most_new_nodes)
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

    def _probes(self, table: RowTable) -> Probes:
        found = [NO_PROBES]
        for at, request in self._running.with_flag(table.request_indices, "has_probes"):
            with request.guard():
                found.append(request.search.probes(table, at))
        if len(found) == 1:
            return NO_PROBES
        rows, tokens = [probes.rows for probes in found], [probes.tokens for probes in found]
        return Probes(np.concatenate(rows), np.concatenate(tokens))

    def _ending_tokens(self, table: RowTable) -> Ints | None:
        """The end tokens and closers of all the requests that sum their ends."""
        if not (requests := self._running.with_flag(table.request_indices, "sums_ends")):
            return None
        states = [request.state for _, request in requests]
        # Requests at like places share one array of closers.
        closers = (state.array("closers") for state in states if state.record["ends_at_boundary"])
        tokens = [*{id(each): each for each in closers}.values()]
        tokens += (state.array("end_tokens") for state in states)
        return np.unique(np.concatenate(tokens)).astype(np.int64)

    def _run_plugins(self, request_index: int, scores: Tensor, beams: slice) -> Tensor:
        request: Request = self._running.requests[request_index]
        if not request.error:
            with request.guard():
                return request.search.apply(scores, beams)
        return scores


def _own(table: RowTable, at: int, candidates: Array) -> Array:
    """A view of the candidates of the table's request number `at`."""
    first, last = table.groups[table.group_bounds[at]], table.groups[table.group_bounds[at + 1] - 1]
    return candidates[first["first_candidate"] : last["stop_candidate"]]

"""One step of every search that has its logits: launched on the device, then committed here.

Both halves are a fixed number of calls, whatever the batch. Only a request that brings Python,
such as a plugin, a grammar or a stop string, is called by itself.
"""

import time

import numpy as np
from torch import Tensor

from .arrays import Array, Ints, offsets
from .kernels.interface import Select
from .model.logits import Logits
from .pack import Pass
from .processors.mask import Mask
from .request import Request
from .running import Running
from .search.beam import advance
from .search.candidates import judge
from .search.phrases import probes_for, with_probed
from .search.rows import Table, build_table
from .search.selection import NO_PROBES, Findings, Probes, Selection


class Chooser:
    def __init__(self, running: Running, select: Select, vocab: int) -> None:
        self._running, self._select, self._vocab = running, select, vocab

    def launch(self, packed: Pass, logits: Logits) -> Selection | None:
        """Starts selecting for the searches that have rows in this pass, if any still do."""
        if (table := self._table(packed)) is None:
            return None
        selection = Selection(self._running.forest(), table, self._probes(table), self._vocab)
        selection.launch(logits, self._select, self._run_plugins)
        return selection

    def commit(self, selection: Selection) -> None:
        findings = selection.collect()
        table = findings.table
        candidates = with_probed(findings) if len(findings.probed.rows) else findings.candidates
        forest = self._running.forest(2 * len(candidates))
        judge(forest, table.rows, table.groups, candidates)
        followers = self._bringing(table.seats, "follows_steps")
        for at, request in followers:
            with request.guard():
                request.search.review(_own(table, at, candidates))
        advance(forest, table.group_bounds, table.groups, candidates, self._vocab, time.monotonic())
        for at, request in followers:
            if not request.error:
                with request.guard():
                    _follow(request, findings, at, _own(table, at, candidates))

    def _table(self, packed: Pass) -> Table | None:
        states = self._running.states.take(packed.seats)
        ready = np.flatnonzero(states["has_rows"] & (states["beam_count"] > 0))
        if not len(ready):
            return None
        ready = ready[states["treatment"][ready].argsort(kind="stable")]
        seats, states = packed.seats[ready], states.take(ready)

        # Under a catalog, the lists of legal tokens take care of `min_tokens`.
        bans_ends = (states["length"] < states["min_tokens"]) & (states["trie"][:, 1] == 0)
        mask_bounds = offsets(np.where(states["has_masks"], states["beam_count"], bans_ends))
        masks = Mask(int(mask_bounds[-1]), self._vocab)
        for at, request in self._bringing(seats, "has_masks"):
            with request.guard():
                request.search.chain.restrict(masks.rows(mask_bounds[at], mask_bounds[at + 1]))
            if request.error:
                return self._table(packed)
        forest = self._running.forest()
        return build_table(forest, seats, packed.beam_rows[ready], masks.words, mask_bounds)

    def _probes(self, table: Table) -> Probes:
        found = [NO_PROBES]
        for at, request in self._bringing(table.seats, "has_phrases"):
            if request.search.chain.forced is None:
                with request.guard():
                    found.append(probes_for(table, at, *request.search.chain.offers()))
        if len(found) == 1:
            return NO_PROBES
        rows, tokens = [probes.rows for probes in found], [probes.tokens for probes in found]
        return Probes(np.concatenate(rows), np.concatenate(tokens))

    def _run_plugins(self, seat: int, scores: Tensor, beams: slice) -> Tensor:
        request: Request = self._running.requests[seat]
        if not request.error:
            with request.guard():
                return request.search.chain.apply(scores, beams)
        return scores

    def _bringing(self, seats: Ints, flag: str) -> list[tuple[int, Request]]:
        """The requests whose record has this flag, each after its index in `seats`."""
        places = np.flatnonzero(self._running.states[flag][seats])
        return list(zip(places.tolist(), self._running.requests[seats[places]], strict=True))


def _own(table: Table, at: int, candidates: Array) -> Array:
    """A view of the candidates of the table's request number `at`."""
    first, last = table.groups[table.group_bounds[at]], table.groups[table.group_bounds[at + 1] - 1]
    return candidates[first["first_candidate"] : last["stop_candidate"]]


def _follow(request: Request, findings: Findings, at: int, candidates: Array) -> None:
    table, params = findings.table, request.search.params
    first, stop = table.row_bounds[at : at + 2].tolist()
    beams = slice(first, first + int(table.rows[stop - 1]["beam"]) + 1)  # one row for each
    top = None if params.logprobs is None else findings.top_of(beams, params.logprobs)
    request.search.follow(candidates, top, findings.stuck(beams) if params.trace else None)

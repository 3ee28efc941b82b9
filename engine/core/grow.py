"""Gives a schedule's tokens their slots, and adds drafts where the pass has room."""

import time
from dataclasses import dataclass

from ..arrays import Array, Ints
from ..cache.tree import give_slots, take_pending
from ..drafts.forced import draft_catalog_runs
from .running import Running
from .scheduler import Schedule


@dataclass(frozen=True)
class Growth:
    segments: Array  # context requests first, then generation requests
    nodes: Ints  # the segments' own, end to end
    has_drafts: bool


def grow(running: Running, schedule: Schedule) -> Growth:
    segments, room = schedule.segments, schedule.room
    if running.in_context:
        _grow_trunks(running, segments)
    forest = running.forest(room.forced * len(segments))
    if room.forced:
        draft_catalog_runs(forest, segments, room.forced)
        for _, request in running.with_flag(segments["request_index"], "proposes_drafts"):
            request.propose(forest, room)
    nodes, count, has_drafts = take_pending(forest, segments, time.monotonic())
    running.slots.make_free(len(nodes))
    give_slots(forest, nodes)
    return Growth(segments[:count], nodes, has_drafts)


def _grow_trunks(running: Running, segments: Array) -> None:
    for at, request_index in enumerate(segments["request_index"].tolist()):
        if request_index in running.in_context:
            request, segment = running.in_context[request_index], segments[at]
            request.reuse()  # The requests before it may just have added its prompt's beginning.
            budget = int(segment["budget"])
            source, chunk = request.trunk.grow(budget)
            segment["encodes"], segment["chunk"] = source > 0, chunk
            segment["budget"] = budget - source - chunk
            if not request.trunk.backlog:
                del running.in_context[request_index]

"""Gives a schedule's tokens their slots, and adds drafts where the pass has room."""

import time
from dataclasses import dataclass

import numpy as np

from .arrays import Array, Ints
from .cache.tree import SEGMENT, take_pending
from .drafts.forced import draft_catalog_runs
from .running import Running
from .scheduler import Schedule, prompt_backlog


@dataclass(frozen=True)
class Growth:
    segments: Array  # context requests first, then generation requests
    nodes: Ints  # the segments' own, end to end
    has_drafts: bool


def grow(running: Running, schedule: Schedule) -> Growth:
    order = (running.states["length"][schedule.seats] > 0).argsort(kind="stable")
    seats, room = schedule.seats[order], schedule.room
    states, segments = running.states.take(seats), np.zeros(len(seats), SEGMENT)
    segments["seat"], segments["budget"] = seats, schedule.tokens[order]
    for at in np.flatnonzero(prompt_backlog(states)):
        segment, request = segments[at], running.requests[seats[at]]
        request.reuse()  # The requests before it may just have added its prompt's beginning.
        source, chunk = request.trunk.grow(int(segment["budget"]))
        segment["encodes"], segment["chunk"] = source > 0, chunk
        segment["budget"] -= source + chunk

    forest = running.forest(room.forced * len(seats))
    if room.forced:
        draft_catalog_runs(forest, seats, room.forced)
        for request in running.requests[seats[states["proposes_drafts"]]]:
            request.propose(forest, room)
    nodes = take_pending(forest, segments, time.monotonic())
    forest.nodes["slot"][nodes] = running.slots.allocate(len(nodes))
    has_drafts = bool(running.states["draft_count"][seats].any())
    return Growth(segments[segments["chunk"] + segments["nodes"] > 0], nodes, has_drafts)

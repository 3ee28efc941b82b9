"""The scheduler's arithmetic: how much each running request needs, and how much it gets."""

import numpy as np

from ..arrays import Array, Ints
from ..jit.decorators import compiled, jit_helper
from ..jit.sorting import sort_indices
from ..state import RequestState
from .tree import SEGMENT


@jit_helper
def _backlog(request: RequestState) -> int:
    """Returns how many slots a request needs to compute all its pending tokens."""
    return request.unencoded + request.trunk_length - request.trunk_computed + request.pending


@compiled
def demand(requests: Array, request_indices: Ints, most_load: int) -> tuple[int, int, int]:
    """Returns these requests' total backlog, their load, and the slots promised to them.

    Beyond its backlog, each is promised one more step, or it would be preempted at once.
    """
    backlog = load = steps = 0
    for request_index in request_indices:
        backlog += _backlog(requests[request_index])
        load += min(_backlog(requests[request_index]), most_load)
        steps += requests[request_index].reserved_slots
    return backlog, load, backlog + steps


@compiled
def grant(requests: Array, request_indices: Ints, budget: int, number: int) -> tuple[Array, int]:
    """Returns the segments of pass `number`, context requests first, and the total backlog."""
    scratch, turns = (
        np.empty((4, len(request_indices)), np.int64),
        np.empty(len(request_indices), np.float64),
    )
    backlogs, tokens, order, total = scratch[0], scratch[1], scratch[2], 0
    for at in range(len(request_indices)):
        request = requests[request_indices[at]]
        backlogs[at] = tokens[at] = _backlog(request) if request.beam_count else 0
        order[at], turns[at] = at, request.counters.last_pass
        total += backlogs[at]
    if total > budget:
        sort_indices(order, turns, scratch[3])
        _ration(requests, request_indices, order, backlogs, tokens, budget)

    segments, count = np.empty(len(request_indices), SEGMENT), 0
    for wants_context in True, False:
        for at in range(len(request_indices)):
            request = requests[request_indices[at]]
            if tokens[at] and (request.length == 0) == wants_context:
                segment = segments[count]
                segment.request_index, segment.budget, request.counters.last_pass = (
                    request_indices[at],
                    tokens[at],
                    number,
                )
                segment.encodes, segment.chunk = False, 0
                count += 1
    return segments[:count], total


@jit_helper
def _ration(
    requests: Array, request_indices: Ints, order: Ints, backlogs: Ints, tokens: Ints, budget: int
) -> None:
    """Gives each request in `order` a step or a small chunk, and the rest to the oldest."""
    left = budget
    for at in order:
        request = requests[request_indices[at]]
        # An encoder's input is never split, and neither are the beams.
        only_beams = backlogs[at] == request.unencoded + request.beam_count
        least = backlogs[at] if only_beams else request.unencoded + 1
        share = max(least, min(backlogs[at], budget // 16))
        tokens[at] = share if share <= left or left == budget else 0  # Too large a one runs alone.
        left -= tokens[at]
    for at in range(len(request_indices)):
        more = max(0, min(left, backlogs[at] - tokens[at])) if tokens[at] else 0
        tokens[at] += more
        left -= more

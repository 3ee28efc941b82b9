"""A request's tokens as a tree, each of whose nodes holds one slot while it is needed.

       trunk                      branches    beams
    The capital of France is ─┬─ Paris ─┬─ .
                              │         └─ ,
                              └─ the ───── city

A fork adds nodes and copies no keys. There are no phases: some nodes are computed, and each pass
catches up on the rest, whether they are the newest beams or a whole tree that was preempted.
"""

import numpy as np

from ..arrays import NONE, Array, Ints
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..jit.records import I32, Flag, Record
from ..state import BEAM, Forest, RequestState
from .stack import pop, push


class Segment(Record):
    """What one request adds to one pass: a chunk of its trunk, and then nodes."""

    request_index: I32
    budget: I32  # tokens that the scheduler has granted, less those that are taken
    encodes: Flag  # whether its encoder runs in this pass
    chunk: I32  # the last so many computed tokens of the trunk
    nodes: I32
    rows: I32  # the last so many of the nodes need logits: the beams, then the drafts


SEGMENT = Segment.dtype


@jit_helper
def add_node(forest: Forest, request: RequestState, parent: int, token: int) -> int:
    """Adds a node without users, which is never computed: an output's last token."""
    number = pop(forest.free_nodes)
    node = forest.nodes[number]
    node.parent, node.token, node.depth = parent, token, forest.nodes[parent].depth + 1
    node.beam = node.slot = node.next = node.first_child = NONE
    node.users = 0
    forest.nodes[request.last_node].next = number
    request.last_node = number
    return number


@jit_helper
def add_tip(forest: Forest, request: RequestState, parent: int, token: int) -> int:
    """Adds a node that the next pass computes. The caller is its one user."""
    number = add_node(forest, request, parent, token)
    forest.nodes[number].users = 1
    forest.nodes[parent].users += 1
    request.live += 1
    request.pending += 1
    return number


@jit_helper
def add_early_tip(forest: Forest, request: RequestState, parent: int, token: int) -> int:
    """Adds a tip and links it to its parent, so that the two can be computed in one pass."""
    number = add_tip(forest, request, parent, token)
    forest.nodes[number].sibling = forest.nodes[parent].first_child
    forest.nodes[parent].first_child = number
    return number


@jit_helper
def add_draft(forest: Forest, request: RequestState, parent: int, token: int) -> int:
    number = add_early_tip(forest, request, parent, token)
    if not request.draft_count:
        request.first_draft = number
    request.draft_count += 1
    request.counters.drafted_tokens += 1
    return number


@jit_helper
def find_child(forest: Forest, parent: int, token: int) -> int:
    child = int(forest.nodes[parent].first_child)
    while child != NONE and forest.nodes[child].token != token:
        child = forest.nodes[child].sibling
    return child


@jit_helper
def let_go(forest: Forest, request: RequestState, number: int) -> None:
    """Takes one user from a node, and frees the branch that is left with none."""
    while number != NONE:
        node = forest.nodes[number]
        node.users -= 1
        if node.users or node.depth < request.settled:
            return
        request.live -= 1
        if node.slot == NONE:
            request.pending -= 1
        else:
            push(forest.free_slots, node.slot)
            node.slot = NONE
        number = node.parent


@jit_helper
def cut_drafts(forest: Forest, request: RequestState) -> None:
    """Lets go of the drafts. Those that were accepted stay, since beams use them."""
    number = request.first_draft
    for _ in range(request.draft_count):
        let_go(forest, request, number)
        number = forest.nodes[number].next
    request.draft_count = 0


@jit_helper
def settle(forest: Forest, request: RequestState) -> None:
    """Moves the nodes that all beams share to the trunk, which attention reads only once."""
    tip = view(request.beams, BEAM)[0].node
    while True:
        node = forest.nodes[tip]
        while node.depth > request.settled:
            node = forest.nodes[node.parent]
        if node.slot == NONE or (node.depth and forest.nodes[node.parent].users > 1):
            return
        view(request.trunk_tokens, np.int32)[request.trunk_length] = node.token
        view(request.trunk_slots, np.int32)[request.trunk_length] = node.slot
        node.slot = NONE
        request.trunk_length += 1
        request.trunk_computed += 1
        request.settled += 1
        request.live -= 1


@compiled
def take_pending(forest: Forest, segments: Array, now: float) -> tuple[Ints, int, bool]:
    """Takes the nodes that each segment's budget pays for, and moves empty segments out.

    Returns the nodes end to end, the number of segments left, and whether there are drafts.

    A request made its nodes parents first, so any beginning of them can be computed. Its beams
    are the newest, and are never split: the search needs all their logits at once.
    """
    total = 0
    for segment in segments:
        request = forest.requests[segment.request_index]
        inner = request.pending - request.beam_count - request.draft_count
        request.has_rows = segment.budget >= inner + request.beam_count
        request.counters.started = request.counters.started or now
        segment.nodes = request.pending if request.has_rows else min(segment.budget, inner)
        segment.rows = request.pending - inner if request.has_rows else 0
        total += segment.nodes

    taken, count, kept, has_drafts = np.empty(total, np.int32), 0, 0, False
    for segment in segments:
        request, stop = forest.requests[segment.request_index], count + segment.nodes
        number = request.cursor
        while count < stop:
            node = forest.nodes[number]
            if node.users and node.slot == NONE and node.depth >= request.settled:
                node.row = count - (stop - segment.rows)
                taken[count] = request.cursor = number
                count += 1
            number = node.next
        request.pending -= segment.nodes
        has_drafts |= request.draft_count > 0
        if segment.chunk + segment.nodes:
            request.counters.passes += 1
            segments[kept] = segment
            kept += 1
    return taken, kept, has_drafts


@compiled
def give_slots(forest: Forest, nodes: Ints) -> None:
    for number in nodes:
        forest.nodes[number].slot = pop(forest.free_slots)


@compiled
def release_branches(forest: Forest, request_index: int) -> None:
    """Frees the slots of a request's nodes. The tree keeps its shape, to be computed again."""
    request = forest.requests[request_index]
    number = request.cursor = request.first_node
    while number != NONE:
        node = forest.nodes[number]
        if node.slot != NONE:
            push(forest.free_slots, node.slot)
            node.slot = NONE
        number = node.next
    request.pending, request.has_rows = request.live, False

"""Drafts as nodes: the runs that a catalog forces, and whatever a request's Python proposes."""

import numpy as np

from ..arrays import NONE, Array, Ints
from ..cache.tree import add_draft
from ..catalog.index.trie import TRIE_NODE, has_children
from ..catalog.query.walk import has_catalog, is_entry, is_open
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..state import BEAM, Forest, RequestState

_CHOICE = -2  # in place of a node's only child


@compiled
def draft_catalog_runs(forest: Forest, segments: Array, room: int) -> None:
    """Drafts each beam's next tokens, for as long as no beam of its request has a choice.

    Each request gets at most `room` drafts, for which nodes must be free.
    """
    for segment in segments:
        request = forest.requests[segment.request_index]
        waits = request.length == 0 and request.output.forced_first != NONE
        if waits or not has_catalog(request.catalog):
            continue
        # The last token is chosen but never computed.
        depth = min(request.draft_depth, request.output.max_tokens - request.length - 1)
        depth, beams = min(depth, room // request.beam_count), view(request.beams, BEAM)
        for beam in beams[: request.beam_count]:
            node = int(forest.nodes[beam.node].trie_node)
            for steps in range(depth):
                node = _only_child(request, node)
                if node < 0:
                    depth = steps if node == _CHOICE else depth
                    break
        for beam in beams[: request.beam_count]:
            parent, node = int(beam.node), int(forest.nodes[beam.node].trie_node)
            for _ in range(depth):
                node = _only_child(request, node)
                if node == NONE:
                    break
                parent = add_draft(
                    forest, request, parent, view(request.catalog.trie, TRIE_NODE)[node].token
                )


@jit_helper
def _only_child(request: RequestState, node: int) -> int:
    """Returns a node's one open child, `_CHOICE`, or NONE if there is nothing left to compute."""
    trie, found = view(request.catalog.trie, TRIE_NODE), NONE
    for child in range(trie[node].first_child, trie[node + 1].first_child):
        if is_open(request.catalog, child):
            if found != NONE:
                return _CHOICE
            found = child
    if found == NONE:
        return NONE
    if request.catalog.scores_end:
        return _CHOICE if is_entry(request.catalog, node) else found
    return found if has_children(trie, found) else NONE


@compiled
def add_drafts(forest: Forest, request_index: int, parents: Ints, tokens: Ints) -> None:
    """Adds drafts, for each of which a node must be free. `parents` are rows, as in `Drafts`."""
    request = forest.requests[request_index]
    nodes = np.empty(request.beam_count + len(tokens), np.int64)
    for beam in range(request.beam_count):
        nodes[beam] = view(request.beams, BEAM)[beam].node
    for at in range(len(tokens)):
        nodes[request.beam_count + at] = add_draft(forest, request, nodes[parents[at]], tokens[at])

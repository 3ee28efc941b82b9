"""A row's *support*: the tokens that its softmax is over, where that is not the whole vocabulary.

It comes from the whole catalog, so a request's filter and exclusions change no score. The tokens
that end an entry belong to it where an entry may end: at this node, or at this depth.
"""

import numpy as np

from .. import limits
from ..arrays import NONE, Array, Ints
from ..catalog.index.levels import LEVEL
from ..catalog.index.trie import TRIE_NODE, own_stop
from ..catalog.query.walk import OVER_CATALOG, CatalogState
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..jit.sorting import contains, count_below
from ..kernels.interface import Support
from ..state import Forest, RequestState

_LEVELS = limits.ENTRY_TOKENS + 1


def find_support(forest: Forest, rows: Array) -> Support:
    """`rows` are some of a table's."""
    return Support(*_list_support(forest, rows))


@compiled
def _list_support(forest: Forest, rows: Array) -> tuple[Ints, Ints, Ints]:
    most = 0
    for row in rows:
        if row.has_support:
            request = forest.requests[row.request_index]
            run = _following(request.catalog, forest.nodes[row.node].trie_node)[0]
            most += run.stop - run.start + len(view(request.output.end_tokens, np.int32))
            most += len(view(request.output.closers, np.int32))
    runs, tokens, count = np.empty((2, len(rows)), np.int64), np.empty(most, np.int32), 0
    listed_by = np.empty(_LEVELS, np.int64)  # by level: the last row to list it
    for level in range(len(listed_by)):
        listed_by[level] = NONE
    for at, row in enumerate(rows):
        runs[0, at] = runs[1, at] = NONE
        if not row.has_support:
            continue
        request = forest.requests[row.request_index]
        catalog, start = request.catalog, count
        run, has_end, level = _following(catalog, forest.nodes[row.node].trie_node)
        if level == NONE:
            children = view(catalog.trie, TRIE_NODE)[run]["token"]
            count += _write(request, children, has_end, tokens[count:])
        else:
            other = listed_by[level]
            if other != NONE and _share_levels(
                forest, row.request_index, rows[other].request_index
            ):
                runs[0, at], runs[1, at] = runs[0, other], runs[1, other]
                continue
            codebook, listed_by[level] = view(catalog.level_tokens, np.int32)[run], at
            count += _write(request, codebook, has_end, tokens[count:])
        runs[0, at], runs[1, at] = start, count
    return runs[0], runs[1], tokens[:count]


@jit_helper
def _following(catalog: CatalogState, node: int) -> tuple[slice, bool, int]:
    """Returns what the rule lets follow a node, whether an end may, and the node's level.

    Under OVER_CATALOG those are a run of the trie's nodes and NONE. Otherwise, the run is one of
    `level_tokens`.
    """
    if catalog.softmax_over == OVER_CATALOG:
        trie = view(catalog.trie, TRIE_NODE)
        children = slice(trie[node].first_child, trie[node + 1].first_child)
        return children, trie[node].first_entry < own_stop(trie, node), NONE
    levels = view(catalog.levels, LEVEL)
    depth = count_below(levels["first_node"], node + 1) - 1
    return slice(levels[depth].first_token, levels[depth].stop_token), levels[depth].has_end, depth


@jit_helper
def _share_levels(forest: Forest, request_index: int, other_index: int) -> bool:
    """Two requests of one catalog do, unless they score ends: their end tokens may differ."""
    one, other = forest.requests[request_index].catalog, forest.requests[other_index].catalog
    is_alike = one.levels[0] == other.levels[0] and not (one.scores_end or other.scores_end)
    return request_index == other_index or is_alike


@jit_helper
def _write(request: RequestState, following: Ints, has_end: bool, tokens: Ints) -> int:
    """Writes `following`, and with `has_end` all that ends an entry, each once. Returns a count."""
    ends, closers = (
        view(request.output.end_tokens, np.int32),
        view(request.output.closers, np.int32),
    )
    if not (has_end and request.catalog.scores_end):
        ends, closers = ends[:0], closers[:0]
    count = 0
    for token in closers:
        if not contains(ends, token):
            tokens[count] = token
            count += 1
    for token in ends:
        tokens[count] = token
        count += 1
    for token in following:
        if not (contains(ends, token) or contains(closers, token)):
            tokens[count] = token
            count += 1
    return count

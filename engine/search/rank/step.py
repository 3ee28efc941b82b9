"""One step of branch and bound, for all rankings: read the rows, prune, and choose the next."""

from typing import NamedTuple

import numpy as np

from ...arrays import NONE, Array, Floats, Ints
from ...cache.tree import let_go
from ...catalog.index.trie import TRIE_NODE, own_stop
from ...catalog.query.caps import has_caps
from ...catalog.query.walk import certain_leaf, count_open, is_entry
from ...jit.decorators import compiled, compiled_without_gil, jit_helper
from ...jit.heap import clear
from ...jit.pointers import view
from ...jit.sorting import contains
from ...jit.vector import truncate
from ...kernels.cpu.threads import on_threads
from ...state import BEAM, Forest, RequestState
from ..table import Row
from .capping import reopen_capped, walk_standings
from .expand import expand, needs_row
from .frontier import add_branch, has_aliases, most_gain, offer_prefix, prune
from .standings import add_single, follow_aliases, update_stale
from .state import (
    BRANCH,
    EXPANDED,
    SCORED,
    TIP,
    add_mass,
    branch_at,
    log_add,
    rank_state,
)


class RankRows(NamedTuple):
    """The rankings' part of a table, with what the device has sent back for it."""

    bounds: Ints  # [rankings + 1] into `rows`
    rows: Array
    lists: Ints
    logits: Floats  # of the tokens in `lists`
    log_totals: Floats  # by row


@compiled_without_gil
def read_rankings(threads: int, forest: Forest, found: RankRows) -> None:
    on_threads(_read_share, threads, (threads, forest, found))


@jit_helper
def _read_share(thread: int, threads: int, forest: Forest, found: RankRows) -> None:
    """Changes only these requests' own records and nodes."""
    bounds, rows, lists, logits, log_totals = found
    for number in range(thread, len(bounds) - 1, threads):
        request = forest.requests[rows[bounds[number]].request_index]
        if not request.beam_count:  # It was cancelled during the pass.
            continue
        ranking = rank_state(request)
        ranking.rows += request.beam_count
        clear(ranking.newest)
        clear(ranking.dive_bounds)
        # Parents come first, and give their children branches.
        for at in range(bounds[number], bounds[number + 1]):
            listed = slice(rows[at].list_start, rows[at].list_stop)
            _read_row(forest, request, rows[at], lists[listed], logits[listed], log_totals[at])
        update_stale(request)
        if has_caps(ranking.caps) and not ranking.scores_all:
            walk_standings(ranking)


@compiled
def advance_rankings(forest: Forest, request_indices: Ints, start: int) -> tuple[int, int]:
    """Chooses the next tips of the rankings that have been read, from number `start` on.

    It stops before one that could run out of free nodes, and returns that one's number and the
    nodes that it needs.
    """
    for at in range(start, len(request_indices)):
        request = forest.requests[request_indices[at]]
        beams = view(request.beams, BEAM)
        if forest.free_nodes[0] < len(beams):
            return at, len(beams)
        if request.beam_count:
            for beam in beams[: request.beam_count]:
                let_go(forest, request, beam.node)
            truncate(rank_state(request).tips)
            request.beam_count, request.has_rows = 0, False
            request.length += 1
            prune(forest, request)
            expand(forest, request)
            if not request.beam_count and has_caps(rank_state(request).caps):
                reopen_capped(rank_state(request))
                prune(forest, request)
                expand(forest, request)
    return len(request_indices), 0


@jit_helper
def _read_row(
    forest: Forest, request: RequestState, row: Row, tokens: Ints, logits: Floats, log_total: float
) -> None:
    """Gives a tip's branch its children. `tokens` are the trie's, in order, then the end tokens."""
    ranking, catalog = rank_state(request), request.catalog
    number = view(ranking.tips, np.int32)[row.beam]
    if number == NONE:
        return
    trie, branch = view(catalog.trie, TRIE_NODE), branch_at(ranking, number)
    # These are copied, since adding branches may move this one.
    trie_node, depth = branch.trie_node, branch.depth
    before, adds_mass = branch.sum, branch.adds_mass
    branch.first_child = len(view(ranking.branches, BRANCH))
    child, descendant = trie[trie_node + 1].first_child - 1, int(forest.nodes[row.node].first_child)
    ending, best, end_token, gain = -np.inf, -np.inf, NONE, most_gain(request, number)
    # Children that are tips of this same pass are linked last first, so the loop goes backward.
    for at in range(len(tokens) - 1, -1, -1):
        token, logprob = tokens[at], logits[at] - log_total
        total = before + min(logprob, 0.0)
        if not (logprob > -np.inf and total > -np.inf):  # It is impossible, or NaN.
            continue
        if catalog.scores_end and contains(view(request.output.end_tokens, np.int32), token):
            ending = log_add(ending, total)
            best, end_token = (total, int(token)) if total >= best else (best, end_token)
            continue
        while trie[child].token != token:
            child -= 1
        while descendant != NONE and forest.nodes[descendant].token > token:
            descendant = forest.nodes[descendant].sibling
        # Without an end to score, the entries at the child are whole, and the longer ones go on.
        leaf = certain_leaf(catalog, child)
        may_end = not catalog.scores_end and trie[child].shortest == depth + 1
        is_whole = leaf != child or (may_end and is_entry(catalog, child))
        is_tip = descendant != NONE and forest.nodes[descendant].token == token
        if total + gain < ranking.threshold and not is_tip:  # Most children end here.
            if adds_mass:
                add_mass(ranking.scored_mass if is_whole else ranking.pruned_mass, total)
            continue
        start = trie[child].first_entry if catalog.scores_end else own_stop(trie, child)
        if is_tip:
            added = add_branch(ranking, child, start, trie[child].stop_entry, depth + 1, total)
            branch = branch_at(ranking, added)
            branch.status, branch.adds_mass = TIP, adds_mass and not is_whole
            view(ranking.tips, np.int32)[forest.nodes[descendant].row] = added
        elif not is_whole or needs_row(catalog, child):  # Only open children are listed.
            offer_prefix(forest, request, row.node, child, start, total, adds_mass and not is_whole)
        if is_whole:
            _score_entries(request, leaf, trie[leaf].shortest, total, NONE, adds_mass)
    if end_token != NONE:
        _score_entries(request, trie_node, depth, ending, end_token, True)
    branch = branch_at(ranking, number)
    branch.status, branch.stop_child = EXPANDED, len(view(ranking.branches, BRANCH))
    if has_aliases(ranking, trie_node):
        follow_aliases(request, number)


@jit_helper
def _score_entries(
    request: RequestState, trie_node: int, depth: int, total: float, end_token: int, adds_mass: bool
) -> None:
    """Records the final sum of the entries that end at a node."""
    ranking, trie = rank_state(request), view(request.catalog.trie, TRIE_NODE)
    start, stop = trie[trie_node].first_entry, own_stop(trie, trie_node)
    if adds_mass:
        add_mass(ranking.scored_mass, total)
    groups = view(ranking.aliases.groups, np.int32)
    for position in range(start, stop):
        is_single = not len(groups) or groups[position] == NONE
        if is_single and count_open(request.catalog, position, position + 1):
            add_single(request, position, depth, total, end_token)
    if has_aliases(ranking, trie_node):  # `follow_aliases` reads it from the branch.
        branch = branch_at(ranking, add_branch(ranking, trie_node, start, stop, depth, total))
        branch.status, branch.end_token = SCORED, end_token

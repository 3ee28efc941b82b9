"""One step of branch and bound, for all rankings: read the rows, prune, and choose the next."""

import numpy as np

from ...arrays import NONE, Array, Floats, Ints
from ...cache.tree import let_go
from ...catalog.index.trie import TRIE_NODE, own_stop
from ...catalog.query.walk import count_open, is_entry
from ...jit.decorators import compiled, jit_helper
from ...jit.heap import clear
from ...jit.pointers import view
from ...jit.sorting import contains
from ...jit.vector import truncate
from ...state import BEAM, Forest, RequestState
from ..table import Row
from .expand import expand, needs_row
from .frontier import add_branch, has_aliases, offer_prefix, prune
from .standings import add_single, follow_aliases, update_stale
from .state import BRANCH, EXPANDED, SCORED, TIP, branch_at, log_add, rank_state


@compiled
def advance_rankings(
    forest: Forest, rows: Array, lists: Ints, logits: Floats, log_totals: Floats, start: int
) -> tuple[int, int]:
    """Advances the rankings that have the table's rows from `start` to `len(log_totals)`.

    `logits` are those of the tokens in `lists`. It stops before a ranking that could run out of
    free nodes, and returns that one's first row and the nodes that it needs.
    """
    while start < len(log_totals):
        request = forest.requests[rows[start].request_index]
        ranking, beams = rank_state(request), view(request.beams, BEAM)
        if forest.free_nodes[0] < len(beams):
            return start, len(beams)
        stop = start + len(view(ranking.tips, np.int32))
        if request.beam_count:  # It may have been cancelled during the pass.
            ranking.rows += request.beam_count
            clear(ranking.newest)
            for at in range(start, stop):  # Parents come first, and give their children branches.
                listed = slice(rows[at].list_start, rows[at].list_stop)
                _read_row(forest, request, rows[at], lists[listed], logits[listed], log_totals[at])
            for beam in beams[: request.beam_count]:
                let_go(forest, request, beam.node)
            truncate(ranking.tips)
            request.beam_count, request.has_rows = 0, False
            request.length += 1
            update_stale(request)
            prune(forest, request)
            expand(forest, request)
        start = stop
    return start, 0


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
    ending, best, end_token = -np.inf, -np.inf, NONE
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
        is_whole = not catalog.scores_end and is_entry(catalog, child)
        start = trie[child].first_entry if catalog.scores_end else own_stop(trie, child)
        if descendant != NONE and forest.nodes[descendant].token == token:
            added = add_branch(ranking, child, start, trie[child].stop_entry, depth + 1, total)
            branch = branch_at(ranking, added)
            branch.status, branch.adds_mass = TIP, adds_mass and not is_whole
            view(ranking.tips, np.int32)[forest.nodes[descendant].row] = added
        elif needs_row(catalog, child):
            offer_prefix(forest, request, row.node, child, start, total, adds_mass and not is_whole)
        if is_whole:
            _score_entries(request, child, depth + 1, total, NONE, adds_mass)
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
        ranking.scored_mass = log_add(ranking.scored_mass, total)
    groups = view(ranking.aliases.groups, np.int32)
    for position in range(start, stop):
        is_single = not len(groups) or groups[position] == NONE
        if is_single and count_open(request.catalog, position, position + 1):
            add_single(request, position, depth, total, end_token)
    if has_aliases(ranking, trie_node):  # `follow_aliases` reads it from the branch.
        branch = branch_at(ranking, add_branch(ranking, trie_node, start, stop, depth, total))
        branch.status, branch.end_token = SCORED, end_token

"""Which branches of a ranking get a row of logits in the next pass.

A narrow dive finds the first ids. From then on each pass expands the best branches that are above
the cutoff, at any depth. The choice depends on the request alone, never on the rest of the batch.
"""

import math

import numpy as np

from ...arrays import NONE, Array
from ...cache.tree import add_early_tip, let_go
from ...catalog.index.trie import TRIE_NODE, own_stop
from ...catalog.query.walk import CatalogState, certain_leaf, count_open, is_open
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.vector import append
from ...state import BEAM, Forest, RequestState
from .capping import is_branch_capped
from .frontier import add_branch, best_of, priority, take
from .state import CAPPED, TIP, RankState, branch_at, is_diving, rank_state


@compiled
def begin_ranking(forest: Forest, request_index: int) -> None:
    """Makes the root the first branch, and adds the tips that are computed with the prompt."""
    request = forest.requests[request_index]
    ranking, most_tips = rank_state(request), _most_tips(request, 0)
    root = add_branch(ranking, 0, 0, view(request.catalog.trie, TRIE_NODE)[0].stop_entry, 0, 0.0)
    branch = branch_at(ranking, root)
    branch.status, branch.adds_mass = TIP, True
    _note_tip(ranking, root)
    _descend(forest, request, request.first_node, most_tips)


@jit_helper
def expand(forest: Forest, request: RequestState) -> None:
    """Turns the frontier's best branches into tips. The request is over if none is worth a row."""
    ranking, trie = rank_state(request), view(request.catalog.trie, TRIE_NODE)
    dives, most_tips = is_diving(ranking), _most_tips(request, request.live)
    heap = ranking.newest if dives and ranking.newest.size else ranking.best_first
    if dives or ranking.scores_all:
        left = ranking.dive_width if dives else most_tips
    else:  # Expanding more at once saves passes. Fewer saves rows, as the cutoff rises between.
        left = max(ranking.least_expansions, ranking.dive_width, int(ranking.rows * ranking.growth))
    room, unlikely = _room(ranking, request.live), -np.inf
    while heap.size:
        number = best_of(ranking, heap)
        best = priority(ranking, number)
        if best < ranking.cutoff:
            return
        if is_branch_capped(request, number, best):
            take(ranking, number, CAPPED)
            continue
        branch = branch_at(ranking, number)
        if not most_tips:  # The branch is worth a row, but no row or slot is left.
            ranking.is_cut_short = True
        if dives:  # The dive is no wider than what can be followed to its end.
            room -= trie[branch.trie_node].longest - branch.depth + request.catalog.scores_end
            # One of width 500 also stops at a branch 500 times less likely than its best.
            unlikely = max(unlikely, best - math.log(ranking.dive_width))
            if best < unlikely and ranking.dive_width - left >= ranking.least_expansions:
                return
        if not left or request.beam_count >= most_tips or (request.beam_count and room < 0):
            return
        take(ranking, number, TIP)
        tip = _add_tip(forest, request, branch.parent, branch.trie_node, number)
        let_go(forest, request, branch.parent)
        _descend(forest, request, tip, most_tips)
        left -= 1


@jit_helper
def needs_row(catalog: CatalogState, trie_node: int) -> bool:
    """Returns whether some open entry's score depends on the logits after this node."""
    if catalog.scores_end:
        return is_open(catalog, trie_node)
    if certain_leaf(catalog, trie_node) != trie_node:
        return False
    trie = view(catalog.trie, TRIE_NODE)
    return count_open(catalog, own_stop(trie, trie_node), trie[trie_node].stop_entry) > 0


@compiled
def plan_ranking(catalogs: Array, wanted: int, row_budget: int, few_rows: int) -> tuple[int, bool]:
    """Returns how many ids to find in `catalogs[0]`, and whether to score all its open entries.

    Where every entry is wanted, or all take at most `few_rows`, no bound is worth a pass.
    """
    catalog = catalogs[0]
    open_entries = _open_below(catalog, 0)
    most_rows = row_budget if wanted >= open_entries else min(row_budget, few_rows)
    trie, queue = view(catalog.trie, TRIE_NODE), np.empty(most_rows + 1, np.int32)
    queue[0], done, rows = 0, 0, 1
    while done < rows <= most_rows:
        for child in range(trie[queue[done]].first_child, trie[queue[done] + 1].first_child):
            if rows <= most_rows and needs_row(catalog, child):
                queue[rows] = child
                rows += 1
        done += 1
    return min(wanted, open_entries), rows <= most_rows


@jit_helper
def _most_tips(request: RequestState, live: int) -> int:
    return min(len(view(request.beams, BEAM)), _room(rank_state(request), live))


@jit_helper
def _room(ranking: RankState, live: int) -> int:
    """Returns how many more tips the budgets allow, while `live` nodes hold slots."""
    return min(ranking.row_budget - ranking.rows, ranking.slot_budget - live)


@jit_helper
def _descend(forest: Forest, request: RequestState, top: int, most_tips: int) -> None:
    """Adds the tips below `top` that will be needed whatever its logits say: all of them under
    `scores_all`, and otherwise those where the trie leaves no choice.

    It goes depth first, so that a small cache is never full of beginnings.
    """
    catalog, takes_all = request.catalog, rank_state(request).scores_all
    trie, number = view(catalog.trie, TRIE_NODE), top
    child = int(trie[forest.nodes[top].trie_node].first_child)
    while request.beam_count < most_tips:
        node = forest.nodes[number]
        if child == trie[node.trie_node + 1].first_child:
            if number == top or not takes_all:
                return
            number, child = node.parent, node.trie_node + 1
        elif not needs_row(catalog, child):
            child += 1
        elif takes_all or _open_below(catalog, child) == _open_below(catalog, node.trie_node):
            # It gets its branch when its parent's row is read, unless that row rules it out.
            number = _add_tip(forest, request, number, child, NONE)
            child = trie[child].first_child
        else:
            return


@jit_helper
def _open_below(catalog: CatalogState, trie_node: int) -> int:
    node = view(catalog.trie, TRIE_NODE)[trie_node]
    return count_open(catalog, node.first_entry, node.stop_entry)


@jit_helper
def _add_tip(
    forest: Forest, request: RequestState, parent: int, trie_node: int, branch: int
) -> int:
    token = view(request.catalog.trie, TRIE_NODE)[trie_node].token
    number = add_early_tip(forest, request, parent, token)
    forest.nodes[number].trie_node = trie_node
    forest.nodes[number].sum = 0  # A ranking keeps its sums in its branches.
    view(request.beams, BEAM)[request.beam_count].node = number
    request.beam_count += 1
    _note_tip(rank_state(request), branch)
    return number


@jit_helper
def _note_tip(ranking: RankState, branch: int) -> None:
    added = append(ranking.tips, np.int32)
    view(ranking.tips, np.int32)[added] = branch

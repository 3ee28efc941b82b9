"""The frontier of a ranking: the branches that are neither expanded nor ruled out.

It is kept in heaps, so a pass pays for the branches that it adds and takes, and not for the rest.
The dive's branches enter those heaps only when the dive is over, since most are then pruned.
"""

import numpy as np

from ...arrays import NONE
from ...cache.tree import let_go
from ...catalog.index.bitmap import WORD
from ...catalog.index.peaks import greatest_boost
from ...catalog.index.trie import TRIE_NODE
from ...catalog.query.caps import has_caps
from ...jit.decorators import jit_helper
from ...jit.heap import Heap, item_at, least_key, put, remove
from ...jit.pointers import view
from ...jit.vector import append
from ...state import Forest, RequestState
from .standings import score_range
from .state import (
    ALIAS,
    BRANCH,
    IN_FRONTIER,
    PRUNED,
    STANDING,
    RankState,
    add_mass,
    branch_at,
    is_diving,
    rank_state,
)


@jit_helper
def add_branch(
    ranking: RankState, trie_node: int, start: int, stop: int, depth: int, total: float
) -> int:
    """Returns the number of a new branch, whose status and `adds_mass` the caller sets."""
    number = append(ranking.branches, BRANCH)
    branch = branch_at(ranking, number)
    branch.trie_node, branch.first_entry, branch.stop_entry = trie_node, start, stop
    branch.depth, branch.sum = depth, total
    branch.end_token = branch.first_alias = NONE
    return number


@jit_helper
def alias_slack(ranking: RankState, trie_node: int) -> float:
    """An id with `a` entries is at most `a` times as likely as its best one. Returns the log of
    the greatest `a` below a node, which is 0 where every id has one entry.
    """
    slack = view(ranking.aliases.slack, np.float32)
    return float(slack[trie_node]) if len(slack) else 0.0


@jit_helper
def has_aliases(ranking: RankState, trie_node: int) -> bool:
    return alias_slack(ranking, trie_node) > 0


@jit_helper
def most_gain(request: RequestState, number: int) -> float:
    """Returns by how much the score of an entry below a branch can exceed its sum, at most."""
    ranking = rank_state(request)
    branch, passing = branch_at(ranking, number), view(request.catalog.passing, WORD)
    if request.output.length_penalty or not _may_prune(ranking, branch.trie_node):
        return np.inf
    return greatest_boost(ranking.boosts, passing, branch.first_entry, branch.stop_entry)


@jit_helper
def offer_prefix(
    forest: Forest,
    request: RequestState,
    parent: int,
    trie_node: int,
    start: int,
    total: float,
    adds_mass: bool,
) -> None:
    """Adds a child of the tip `parent` to the frontier, unless it could be pruned at once."""
    ranking, node = rank_state(request), view(request.catalog.trie, TRIE_NODE)[trie_node]
    slack, passing = alias_slack(ranking, trie_node), view(request.catalog.passing, WORD)
    bound = score_range(request, total + slack, node.shortest, node.longest)[1]
    bound += greatest_boost(ranking.boosts, passing, start, node.stop_entry)
    better = ranking.worst_first.size
    if _may_prune(ranking, trie_node) and _is_out_of_reach(ranking, bound, better):
        _note_pruned(ranking, bound, total, adds_mass)
        return
    depth = forest.nodes[parent].depth + 1
    number = add_branch(ranking, trie_node, start, node.stop_entry, depth, total)
    branch = branch_at(ranking, number)
    branch.status, branch.adds_mass, branch.upper_bound = IN_FRONTIER, adds_mass, bound
    branch.parent = parent
    forest.nodes[parent].users += 1
    # The priority of a branch with aliases may yet rise above its bound.
    if is_diving(ranking) and (_is_among_best(ranking, bound) or slack):
        put(ranking.newest, number, -bound, _tie(ranking, number))


@jit_helper
def _is_among_best(ranking: RankState, bound: float) -> bool:
    """Returns whether a new bound is one of this pass's best so far, and notes it if so."""
    best = ranking.dive_bounds
    if best.size == ranking.dive_width and bound < least_key(best):
        return False
    put(best, item_at(best, 0) if best.size == ranking.dive_width else best.size, bound, 0)
    return True


@jit_helper
def prune(forest: Forest, request: RequestState) -> None:
    """Sorts the new branches into the frontier, and gives up those out of reach. That frees
    the cache slots which only they needed.
    """
    ranking = rank_state(request)
    if is_diving(ranking) and ranking.newest.size:
        return
    worst, first = ranking.worst_first, ranking.first_unsorted
    ranking.first_unsorted = len(view(ranking.branches, BRANCH))
    for number in range(first, ranking.first_unsorted):
        branch = branch_at(ranking, number)
        if branch.status != IN_FRONTIER:
            continue
        if _may_prune(ranking, branch.trie_node):
            if _is_out_of_reach(ranking, branch.upper_bound, worst.size):
                _give_up(forest, request, number)
                continue
            if not has_caps(ranking.caps):  # Their threshold comes too late to repay the sorting.
                put(worst, number, branch.upper_bound, -_tie(ranking, number))
        put(ranking.best_first, number, -priority(ranking, number), _tie(ranking, number))
    while worst.size and _is_out_of_reach(ranking, least_key(worst), worst.size - 1):
        _give_up(forest, request, item_at(worst, 0))


@jit_helper
def take(ranking: RankState, number: int, status: int) -> None:
    """Takes a branch out of the frontier."""
    branch_at(ranking, number).status = status
    remove(ranking.best_first, number)
    remove(ranking.worst_first, number)
    remove(ranking.newest, number)


@jit_helper
def best_of(ranking: RankState, heap: Heap) -> int:
    """Returns the branch with the greatest priority in a heap that is not empty.

    A key is updated at once when its priority rises, but only here when that has fallen.
    """
    while -least_key(heap) > priority(ranking, item_at(heap, 0)):
        number = item_at(heap, 0)
        put(heap, number, -priority(ranking, number), _tie(ranking, number))
    return item_at(heap, 0)


@jit_helper
def priority(ranking: RankState, number: int) -> float:
    return np.inf if ranking.scores_all else best_possible(ranking, number)


@jit_helper
def best_possible(ranking: RankState, number: int) -> float:
    """Returns the best score of an id that a branch could still add to."""
    branch, aliases = branch_at(ranking, number), view(ranking.tracked, ALIAS)
    best, alias = branch.upper_bound, int(branch.first_alias)
    while alias != NONE:
        best = max(best, view(ranking.standings, STANDING)[aliases[alias].standing].upper_bound)
        alias = aliases[alias].next
    return best


@jit_helper
def _tie(ranking: RankState, number: int) -> int:
    """Of two equal branches, the older goes first. Where equal priorities are the rule, under
    `scores_all` and among an id's aliases, they go in the trie's order.
    """
    is_rule = ranking.scores_all or has_aliases(ranking, 0)
    return branch_at(ranking, number).first_entry if is_rule else number


@jit_helper
def _may_prune(ranking: RankState, trie_node: int) -> bool:
    """A branch above an alias is never pruned: an id that is found later may need it."""
    return not (ranking.scores_all or has_aliases(ranking, trie_node))


@jit_helper
def _is_out_of_reach(ranking: RankState, bound: float, better: int) -> bool:
    """Returns whether a branch is below the threshold, or the `better` ones would take all the rows
    that are left. The second may cost the proof. During the dive, everything is within reach.
    Under caps, the better ones may take no row.
    """
    least, worst = ranking.threshold, ranking.worst_first
    if least == -np.inf or bound < least or has_caps(ranking.caps):
        return bound < least
    is_last = not worst.size or bound <= least_key(worst)
    return is_last and better >= ranking.row_budget - ranking.rows


@jit_helper
def _give_up(forest: Forest, request: RequestState, number: int) -> None:
    ranking = rank_state(request)
    branch = branch_at(ranking, number)
    _note_pruned(ranking, branch.upper_bound, branch.sum, branch.adds_mass)
    take(ranking, number, PRUNED)
    let_go(forest, request, branch.parent)


@jit_helper
def _note_pruned(ranking: RankState, bound: float, total: float, adds_mass: bool) -> None:
    if bound >= ranking.threshold:
        ranking.is_cut_short, ranking.pruned_bound = True, max(ranking.pruned_bound, bound)
    if adds_mass:
        add_mass(ranking.pruned_mass, total)

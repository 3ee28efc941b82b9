"""What is known of each id's score. The `count`-th best of these is the search's threshold.

An id with one entry has its final standing as soon as that is scored. The probabilities of an id
with several add up, so its standing is a pair of bounds until all are scored. Each of those
entries is tracked as an `Alias`, which moves down the trie as the branch above it is expanded.
"""

import numpy as np

from ...arrays import NONE
from ...catalog.index.peaks import boost_of
from ...catalog.index.trie import TRIE_NODE
from ...catalog.query.caps import has_caps
from ...catalog.query.walk import count_open
from ...jit.decorators import jit_helper
from ...jit.heap import decrease_key, item_at, least_key, put, remove
from ...jit.pointers import view
from ...jit.sorting import count_below
from ...jit.vector import append, truncate
from ...state import RequestState
from ..score import score_of
from .state import (
    ALIAS,
    BRANCH,
    EXPANDED,
    SCORED,
    STANDING,
    RankState,
    Standing,
    branch_at,
    log_add,
    rank_state,
)


@jit_helper
def score_range(
    request: RequestState, total: float, shortest: int, longest: int
) -> tuple[float, float]:
    """Returns the least and the greatest score of a sum, for an entry of so many tokens."""
    short = score_of(request, total, shortest + request.output.tokens_around)
    long = short
    if longest != shortest:
        long = score_of(request, total, longest + request.output.tokens_around)
    return min(short, long), max(short, long)


@jit_helper
def add_single(
    request: RequestState, position: int, depth: int, total: float, end_token: int
) -> None:
    """Gives a standing to an id with one entry, unless its score is below the threshold."""
    ranking = rank_state(request)
    score = score_range(request, total, depth, depth)[0] + boost_of(ranking.boosts, position)
    if score >= ranking.threshold:
        number = _add_standing(ranking)
        standing = view(ranking.standings, STANDING)[number]
        standing.position, standing.end_token, standing.logprob = position, end_token, total
        standing.score = standing.lower_bound = standing.upper_bound = score
        line_up(ranking, number)


@jit_helper
def follow_aliases(request: RequestState, expanded: int) -> None:
    """Moves a branch's aliases to its children, and tracks the ids that they first score."""
    ranking = rank_state(request)
    branch, number = branch_at(ranking, expanded), int(branch_at(ranking, expanded).first_alias)
    while number != NONE:
        following = view(ranking.tracked, ALIAS)[number].next
        _place_alias(ranking, number, expanded)
        number = following
    groups, has_standing = (
        view(ranking.aliases.groups, np.int32),
        view(ranking.has_standing, np.uint8),
    )
    for number in range(branch.first_child, branch.stop_child):
        child = branch_at(ranking, number)
        for position in range(child.first_entry, child.stop_entry if child.status == SCORED else 0):
            group = groups[position]
            if group == NONE or has_standing[group >> 3] >> (group & 7) & 1:
                continue
            if count_open(request.catalog, position, position + 1):
                has_standing[group >> 3] |= 1 << (group & 7)
                _track(request, group)


@jit_helper
def update_stale(request: RequestState) -> None:
    """Works out the standings whose aliases this pass has moved."""
    ranking = rank_state(request)
    for number in view(ranking.stale, np.int32):
        standing = view(ranking.standings, STANDING)[number]
        _add_up(request, standing)
        line_up(ranking, number)
        # A branch matters as much as any id that has an alias in it. See `frontier.priority`.
        for alias in view(ranking.tracked, ALIAS)[standing.first_alias : standing.stop_alias]:
            if alias.branch != NONE:
                decrease_key(ranking.best_first, alias.branch, -standing.upper_bound)
                decrease_key(ranking.newest, alias.branch, -standing.upper_bound)
        standing.is_stale = False
    truncate(ranking.stale)


@jit_helper
def line_up(ranking: RankState, number: int) -> None:
    """Puts a standing in its place among the leaders, or under caps the finalists."""
    leaders, standing = ranking.leaders, view(ranking.standings, STANDING)[number]
    if has_caps(ranking.caps):
        if standing.lower_bound == standing.upper_bound:
            entry = view(ranking.order, np.int32)[standing.position]
            put(ranking.finalists, number, -standing.score, entry)
        return
    put(leaders, number, standing.lower_bound, 0)
    if leaders.size > ranking.count:
        remove(leaders, item_at(leaders, 0))
    if leaders.size == ranking.count:
        ranking.threshold = ranking.cutoff = least_key(leaders)


@jit_helper
def _add_standing(ranking: RankState) -> int:
    number = append(ranking.standings, STANDING)
    standing = view(ranking.standings, STANDING)[number]
    standing.first_alias = standing.stop_alias = len(view(ranking.tracked, ALIAS))
    standing.baseline, standing.is_stale = 0, False
    return number


@jit_helper
def _track(request: RequestState, group: int) -> None:
    """Gives an id with several entries a standing, and an alias for each open entry."""
    ranking = rank_state(request)
    number, bounds = _add_standing(ranking), view(ranking.aliases.bounds, np.int32)
    standing = view(ranking.standings, STANDING)[number]
    for position in view(ranking.aliases.members, np.int32)[bounds[group] : bounds[group + 1]]:
        if count_open(request.catalog, position, position + 1):
            added = append(ranking.tracked, ALIAS)
            alias = view(ranking.tracked, ALIAS)[added]
            alias.position, alias.standing = position, number
            _place_alias(ranking, added, 0)
    standing.stop_alias = len(view(ranking.tracked, ALIAS))


@jit_helper
def _place_alias(ranking: RankState, number: int, top: int) -> None:
    """Lists an alias in the deepest branch from `top` down that covers it."""
    alias = view(ranking.tracked, ALIAS)[number]
    alias.branch = top
    while alias.branch != NONE and branch_at(ranking, alias.branch).status == EXPANDED:
        alias.branch = _child_covering(ranking, alias.branch, alias.position)
    if alias.branch != NONE:
        branch = branch_at(ranking, alias.branch)
        alias.next, branch.first_alias = branch.first_alias, number
    standing = view(ranking.standings, STANDING)[alias.standing]
    if not standing.is_stale:
        standing.is_stale, added = True, append(ranking.stale, np.int32)
        view(ranking.stale, np.int32)[added] = alias.standing


@jit_helper
def _child_covering(ranking: RankState, parent: int, position: int) -> int:
    """Returns NONE if the model gives the entry at `position` no probability."""
    branch = branch_at(ranking, parent)
    first, stop = branch.first_child, branch.stop_child
    starts = view(ranking.branches, BRANCH)[first:stop]["first_entry"]  # in descending order
    child = int(stop) - count_below(starts[::-1], position + 1)
    return child if child < stop and position < branch_at(ranking, child).stop_entry else NONE


@jit_helper
def _add_up(request: RequestState, standing: Standing) -> None:
    """Sums an id's aliases. Its length and its boost are those of the likeliest one."""
    ranking = rank_state(request)
    aliases = view(ranking.tracked, ALIAS)[standing.first_alias : standing.stop_alias]
    scored, unscored, best, depth, last = -np.inf, -np.inf, -np.inf, 0, NONE
    for alias in aliases:
        if alias.branch == NONE:
            continue
        branch = branch_at(ranking, alias.branch)
        if branch.status != SCORED:
            unscored = log_add(unscored, branch.sum)
        elif alias.branch != last:  # An entry that is listed twice counts once.
            scored, last = log_add(scored, branch.sum), alias.branch
            if branch.sum > best:
                best, depth = branch.sum, branch.depth
                standing.position, standing.end_token = alias.position, branch.end_token

    # An entry that has not been scored may yet turn out to be the likeliest.
    shortest = longest = depth
    boost = least_boost = most_boost = boost_of(ranking.boosts, standing.position)
    for alias in aliases:
        if alias.branch == NONE:
            continue
        branch = branch_at(ranking, alias.branch)
        if branch.status != SCORED and branch.sum >= best:
            node = view(request.catalog.trie, TRIE_NODE)[branch.trie_node]
            shortest, longest = min(shortest, node.shortest), max(longest, node.longest)
            other = boost_of(ranking.boosts, alias.position)
            least_boost, most_boost = min(least_boost, other), max(most_boost, other)
    standing.logprob, most = scored, log_add(scored, unscored)
    standing.score = score_range(request, scored, depth, depth)[0] + boost
    standing.lower_bound = score_range(request, scored, shortest, longest)[0] + least_boost
    standing.upper_bound = score_range(request, most, shortest, longest)[1] + most_boost

"""What the cells say of each id's score, and how much each cell could still matter."""

import numpy as np

from ...arrays import NONE, Array, Bools
from ...catalog.index.aliases import Aliases
from ...catalog.index.bitmap import WORD
from ...catalog.index.peaks import Boosts, boost_of, greatest_boost
from ...catalog.index.trie import TRIE_NODE
from ...catalog.query.walk import count_open
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.records import F64, I32, Record
from ...state import Forest, RequestState
from ..beam.proof import score_of
from .frontier import STAYS, Cell, log_add


class Standing(Record):
    """An id of which some entry has been scored."""

    position: I32  # of its best entry so far
    end_token: I32  # of that entry
    logprob: F64  # of all its entries that have been scored
    score: F64
    # Its true score lies between these. They are equal once all its entries have been scored.
    least: F64
    most: F64


STANDING = Standing.dtype


@compiled
def appraise(
    forest: Forest, request_index: int, cells: Array, aliases: Aliases, boosts: Boosts
) -> Array:
    """The standings. Also gives each cell its `hope`.

    If there are aliases, the cells must be sorted by position.
    """
    request, size = forest.requests[request_index], 0
    passing = view(request.passing, WORD)
    for cell in cells:
        if cell.is_new:
            cell.boost = greatest_boost(boosts, passing, cell.first_entry, cell.stop_entry)
        cell.hope, cell.fate = _hope(request, cell, aliases) + cell.boost, STAYS
        size += cell.stop_entry - cell.first_entry if cell.parent == NONE else 0
    standings, count = np.empty(size, STANDING), 0
    is_done = np.zeros(len(aliases.bounds), np.bool_)
    for cell in cells:
        if cell.parent == NONE:
            count = _stand(request, cell, cells, aliases, boosts, is_done, standings, count)
    return standings[:count]


@jit_helper
def _hope(request: RequestState, cell: Cell, aliases: Aliases) -> float:
    """Without its boost. An id with `a` entries is at most `a` times as likely as its best one."""
    if cell.parent == NONE:
        return score_of(request, cell.sum, _length(request, cell.depth))
    node = view(request.trie, TRIE_NODE)[cell.trie_node]
    total = cell.sum + (aliases.slack[cell.trie_node] if len(aliases.slack) else 0.0)
    return _scores(request, total, node.shortest, node.longest)[1]


@jit_helper
def _stand(
    request: RequestState,
    cell: Cell,
    cells: Array,
    aliases: Aliases,
    boosts: Boosts,
    is_done: Bools,
    standings: Array,
    count: int,
) -> int:
    """Adds the ids of a scored cell to the `count` standings so far, and returns their number."""
    for position in range(cell.first_entry, cell.stop_entry):
        group = aliases.groups[position] if len(aliases.groups) else NONE
        if not count_open(request, position, position + 1) or (group != NONE and is_done[group]):
            continue
        standing = standings[count]
        count += 1
        if group == NONE:
            standing.position, standing.end_token = position, cell.end_token
            standing.logprob = cell.sum
            standing.score = score_of(request, cell.sum, _length(request, cell.depth))
            standing.score += boost_of(boosts, position)
            standing.least = standing.most = standing.score
        else:
            is_done[group] = True
            members = aliases.members[aliases.bounds[group] : aliases.bounds[group + 1]]
            _add_up(request, members, cells, boosts, standing)
    return count


@jit_helper
def _add_up(
    request: RequestState, members: Array, cells: Array, boosts: Boosts, standing: Standing
) -> None:
    """For an id with several entries. Its length and its boost are those of the likeliest."""
    scored, unscored, best, depth, last = -np.inf, -np.inf, -np.inf, 0, NONE
    for position in members:
        at = _cell_of(request, cells, position)
        if at != NONE and cells[at].parent != NONE:
            unscored = log_add(unscored, cells[at].sum)
        elif at != NONE and at != last:  # An entry that is listed twice counts once.
            scored, last = log_add(scored, cells[at].sum), at
            if cells[at].sum > best:
                best, depth = cells[at].sum, cells[at].depth
                standing.position, standing.end_token = position, cells[at].end_token

    # An entry that has not been scored may yet turn out to be the likeliest.
    shortest = longest = depth
    boost = least_boost = most_boost = boost_of(boosts, standing.position)
    for position in members:
        at = _cell_of(request, cells, position)
        if at != NONE and cells[at].parent != NONE and cells[at].sum >= best:
            node = view(request.trie, TRIE_NODE)[cells[at].trie_node]
            shortest, longest = min(shortest, node.shortest), max(longest, node.longest)
            other = boost_of(boosts, position)
            least_boost, most_boost = min(least_boost, other), max(most_boost, other)
    standing.logprob = scored
    standing.score = score_of(request, scored, _length(request, depth)) + boost
    standing.least = _scores(request, scored, shortest, longest)[0] + least_boost
    standing.most = _scores(request, log_add(scored, unscored), shortest, longest)[1] + most_boost

    for position in members:  # Every cell of this id matters for as long as the id does.
        at = _cell_of(request, cells, position)
        if at != NONE:
            cells[at].hope = max(cells[at].hope, standing.most)


@jit_helper
def _cell_of(request: RequestState, cells: Array, position: int) -> int:
    """NONE if the request rules the entry out, or the model does."""
    low, high = 0, len(cells)
    while low < high:
        middle = (low + high) >> 1
        if cells[middle].stop_entry <= position:
            low = middle + 1
        else:
            high = middle
    is_found = low < len(cells) and cells[low].first_entry <= position
    return low if is_found and count_open(request, position, position + 1) else NONE


@jit_helper
def _scores(
    request: RequestState, total: float, shortest: int, longest: int
) -> tuple[float, float]:
    """The least and the greatest score of this sum, for an entry of so many tokens."""
    short = score_of(request, total, _length(request, shortest))
    long = score_of(request, total, _length(request, longest))
    return min(short, long), max(short, long)


@jit_helper
def _length(request: RequestState, tokens: int) -> int:
    return tokens + request.tokens_around

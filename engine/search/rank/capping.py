"""A ranking under `max_per`.

After each pass, the ids found so far are walked best first into a list. A branch is *capped* if
better ids of that list rule out all its entries, and then gets no row. Once every branch above the
list's last id is capped, a walk down the whole ranking would give the same list.

That list can get worse: with two caps, one new id may push out two. So its last score, the
*cutoff*, only says what is worth a row. Pruning needs a threshold that cannot fall. If an entry has
at most `v` values, one id pushes out at most `v`; so where `count * v` ids fit the caps together,
the true list has `count` that are as good.
"""

import numpy as np

from ...arrays import NONE
from ...catalog.query.caps import add_to_list, has_caps, is_capped, skip_capped, start_list
from ...catalog.query.walk import next_open
from ...jit.decorators import jit_helper
from ...jit.heap import clear, item_at, remove
from ...jit.pointers import view
from ...jit.vector import append, truncate
from ...state import RequestState
from .standings import line_up
from .state import ALIAS, BRANCH, CAPPED, IN_FRONTIER, STANDING, RankState, branch_at, rank_state


@jit_helper
def walk_standings(ranking: RankState) -> None:
    """Makes the list anew, and reads the cutoff and the threshold from it."""
    start_list(ranking.caps)
    listed, ranking.cutoff = 0, -np.inf
    while ranking.finalists.size and listed < max(ranking.count, ranking.caps.sure_length):
        number, added = item_at(ranking.finalists, 0), append(ranking.walked, np.int32)
        view(ranking.walked, np.int32)[added] = number
        remove(ranking.finalists, number)
        standing = view(ranking.standings, STANDING)[number]
        if add_to_list(ranking.caps, standing.position, standing.score):
            listed += 1
            if listed == ranking.count:
                ranking.cutoff = standing.score
            if listed == ranking.caps.sure_length:
                ranking.threshold = max(ranking.threshold, standing.score)
    for number in view(ranking.walked, np.int32):
        line_up(ranking, number)
    truncate(ranking.walked)


@jit_helper
def is_branch_capped(request: RequestState, number: int, best: float) -> bool:
    """`best` is the best score of an id that the branch could add to."""
    ranking = rank_state(request)
    if not has_caps(ranking.caps) or ranking.scores_all:
        return False
    branch, aliases = branch_at(ranking, number), view(ranking.tracked, ALIAS)
    position, stop = int(branch.first_entry), int(branch.stop_entry)
    while position < stop:
        first = next_open(request.catalog, position, stop)
        position = skip_capped(ranking.caps, first, stop, best) if first < stop else stop
        if position == first < stop:
            return False
    # An id has the attributes of its likeliest entry, which may lie in another branch.
    own = int(branch.first_alias)
    while own != NONE:
        standing = view(ranking.standings, STANDING)[aliases[own].standing]
        for alias in aliases[standing.first_alias : standing.stop_alias]:
            if not is_capped(ranking.caps, alias.position, best):
                return False
        own = aliases[own].next
    return True


@jit_helper
def reopen_capped(ranking: RankState) -> None:
    """Returns the capped branches to the frontier, so that the present list judges them all."""
    clear(ranking.newest)
    ranking.is_cut_short = False  # Only `expand` sets it under caps, and that is to run again.
    for number, branch in enumerate(view(ranking.branches, BRANCH)):
        if branch.status == CAPPED:
            branch.status = IN_FRONTIER
            ranking.first_unsorted = min(ranking.first_unsorted, number)

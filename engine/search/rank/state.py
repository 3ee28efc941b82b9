"""The records of a ranking: the part of the trie that it has reached, and the ids it has found."""

import math

import numpy as np

from ...catalog.index.aliases import Aliases
from ...catalog.index.peaks import Boosts
from ...catalog.query.caps import Caps
from ...jit.decorators import jit_helper
from ...jit.heap import Heap
from ...jit.pointers import view
from ...jit.records import F64, I8, I32, Flag, Record, Ref
from ...jit.vector import Vector
from ...state import RequestState

# What has become of a branch.
(
    IN_FRONTIER,
    TIP,  # The next pass gives it a row of logits.
    EXPANDED,  # Its row has been read, and its children are known.
    SCORED,  # It stands for whole entries, whose sum is final.
    PRUNED,
    CAPPED,  # It is set aside, for as long as caps rule out its entries.
) = range(6)


class Branch(Record):
    """A prefix and the entries below it. Sums only fall, so its sum bounds all of theirs."""

    trie_node: I32
    first_entry: I32  # the positions of the entries that it stands for
    stop_entry: I32
    depth: I32
    sum: F64  # includes the end, once it is scored
    upper_bound: F64  # on the score of its entries, while it is in the frontier
    parent: I32  # the token tree's node that it would hang from, and keeps in the cache
    end_token: I32  # the likeliest, if it is scored and ends in one; otherwise NONE
    status: I8
    adds_mass: Flag  # False if its probability is part of a shorter entry's, which has no end.
    first_child: I32  # Once it is expanded, its children are a run of branches, last entry first.
    stop_child: I32
    first_alias: I32  # heads the list of the aliases that lie in it


class Standing(Record):
    """An id of which some entry has been scored."""

    position: I32  # of its best entry so far
    end_token: I32  # of that entry
    logprob: F64  # of all its entries that have been scored
    score: F64
    # Its true score lies between these. They are equal once all its entries have been scored.
    lower_bound: F64
    upper_bound: F64
    baseline: F64  # is subtracted from its score at the end
    first_alias: I32  # If the id has several entries, they are a run of aliases.
    stop_alias: I32
    is_stale: Flag  # This pass has changed what is known of an alias.


class Alias(Record):
    """One legal entry of an id that has several, from when the id has a standing."""

    position: I32
    standing: I32
    branch: I32  # the deepest that covers it, or NONE if the model rules it out
    next: I32  # in that branch's list


class Mass(Record):
    """A sum of probabilities, which is `multiple * exp(scale)`. Zeros are an empty sum."""

    scale: F64  # the log of the greatest term, so that no sum underflows
    multiple: F64


class RankState(Record):
    # These are set once.
    count: I32  # ids to find
    row_budget: I32  # logit rows to spend in all
    slot_budget: I32  # cache slots beyond the prompt's
    dive_width: I32  # branches in each pass of the dive, which ends with so many ids
    least_expansions: I32  # A pass expands at least so many branches, if there are that many.
    growth: F64  # It may also expand this share of the rows that have been spent.
    scores_all: Flag  # No branch is pruned, and they are expanded in the trie's order.
    aliases: Aliases
    boosts: Boosts
    caps: Caps
    order: Ref  # the trie's: of ids with equal scores, the catalog's first one leads

    branches: Vector
    tips: Vector  # int32: the branch of each of the request's beams, or NONE
    # The frontier, in three orders.
    best_first: Heap
    worst_first: Heap  # holds only those that may be pruned
    newest: Heap  # holds only those of the last pass that the dive may take
    dive_bounds: Heap  # the `dive_width` greatest upper bounds among those
    first_unsorted: I32  # Branches from this one on are not in the first two heaps yet.

    standings: Vector
    leaders: Heap  # without caps: the `count` standings with the greatest lower bounds
    finalists: Heap  # under caps: all the standings whose scores are final, best first
    walked: Vector  # int32: those that a walk has taken out of `finalists`
    threshold: F64  # a score that all the results surely reach, or -inf
    cutoff: F64  # Only a branch that may reach it gets a row. Without caps, it is the threshold.
    tracked: Vector  # of `Alias`
    stale: Vector  # int32: the standings that are stale
    has_standing: Ref  # uint8: a bit for each id that has several entries

    rows: I32  # spent so far
    is_cut_short: Flag  # It has given up a branch that mattered, for lack of rows or slots.
    pruned_bound: F64  # the greatest upper bound among branches given up for lack of room
    pruned_mass: Mass  # of all pruned branches
    scored_mass: Mass  # of the scored entries


BRANCH, STANDING, ALIAS, MASS = Branch.dtype, Standing.dtype, Alias.dtype, Mass.dtype
_RANK_STATE = RankState.dtype


@jit_helper
def rank_state(request: RequestState) -> RankState:
    ranking: RankState = view(request.search, _RANK_STATE)[0]
    return ranking


@jit_helper
def branch_at(ranking: RankState, number: int) -> Branch:
    """The result is valid only until the next branch is added."""
    branch: Branch = view(ranking.branches, BRANCH)[number]
    return branch


@jit_helper
def is_diving(ranking: RankState) -> bool:
    """The dive is the narrow search for the first ids, which gives a threshold."""
    found = ranking.leaders.size + ranking.finalists.size
    return found < ranking.dive_width and not ranking.scores_all


@jit_helper
def add_mass(mass: Mass, logprob: float) -> None:
    """Takes one `exp`, where `log_add` takes a `log` too. `logprob` must be finite."""
    if not mass.multiple:
        mass.scale, mass.multiple = logprob, 1
    elif logprob > mass.scale:
        mass.scale, mass.multiple = logprob, mass.multiple * math.exp(mass.scale - logprob) + 1
    else:
        mass.multiple += math.exp(logprob - mass.scale)


@jit_helper
def log_of(mass: Mass) -> float:
    return mass.scale + math.log(mass.multiple) if mass.multiple else -np.inf


@jit_helper
def log_add(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    return high if low == -np.inf else high + math.log1p(math.exp(low - high))

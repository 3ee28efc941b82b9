"""One step of beam search, for all requests. Its choices and scores are those of transformers.

Every generating search is this one. Diverse beam search (Vijayakumar et al., 2018) has several
groups, which choose in turn. Greedy search and sampling have a group of width 1 for each sample.
Stochastic beam search (Kool, van Hoof and Welling, 2019) ranks by perturbed values, not by scores.
"""

import numpy as np

from ...arrays import NONE, Array, Floats, Ints
from ...cache.tree import add_node, add_tip, cut_drafts, find_child, let_go, settle
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.sorting import sort_indices
from ...state import BEAM, Forest, RequestState
from ..candidates import Candidate
from ..score import score_of
from ..table import forced_token
from .proof import discard, discard_unseen, length_of
from .state import (
    CUT_OFF,
    GOES_ON,
    HYPOTHESIS,
    LENGTH,
    STOP_WHEN_FULL,
    STOP_WHEN_SURE,
    beam_state,
    step_width,
)


@compiled
def advance_beams(
    forest: Forest, group_bounds: Ints, groups: Array, candidates: Array, vocab: int, now: float
) -> bool:
    """Chooses each request's next beams and finished outputs. One node must be free for each
    candidate, and one more if it can both end and go on.

    Returns whether some request's beams have all landed on drafts, and so have logits again.
    """
    # Scratch: a group's candidates in the order of choice, and what sorting them needs.
    orders, keys = np.empty((3, len(candidates)), np.int64), np.empty(len(candidates), np.float64)
    times_chosen, children = np.empty(vocab, np.int32), np.empty(len(candidates), np.int64)
    has_rows = False
    for at in range(len(group_bounds) - 1):
        own_groups = groups[group_bounds[at] : group_bounds[at + 1]]
        request = forest.requests[own_groups[0].request_index]
        if not request.beam_count:  # A processor may have failed it.
            continue
        own = candidates[own_groups[0].first_candidate : own_groups[-1].stop_candidate]
        _prepare(request, own, times_chosen)
        count = 0
        for group in own_groups:
            rivals = candidates[group.first_candidate : group.stop_candidate]
            order = orders[0, : len(rivals)]
            _order(request, rivals, order, times_chosen, keys, orders[2])
            _choose(request, rivals, order, keys, orders)
            _count_tokens(request, rivals, order, times_chosen)
            for place in order:
                if rivals[place].is_finished:
                    _finish(forest, request, rivals[place])
            if not _is_done(request, group.number, rivals):
                for place in order:
                    if rivals[place].is_chosen:
                        rivals[place].beam_after = count
                        count += 1
        if request.sampling.group_count == 1 and not request.sampling.is_sampling:
            discard_unseen(forest, request, own_groups[0].unseen)
            discard(request, own)
        request.counters.first_token = request.counters.first_token or now
        request.counters.generated_tokens += count or request.beam_count
        _fork(forest, request, own, count, children)
        has_rows |= request.has_rows
    return has_rows


@compiled
def cut_short(forest: Forest, request_index: int, endings: Ints, texts: Ints) -> None:
    """Ends every live beam where it stands, with its own ending and hash of its text."""
    request = forest.requests[request_index]
    beams, best = view(request.beams, BEAM), -np.inf
    for at in range(request.beam_count if request.length else request.sampling.group_count):
        beam = at if request.length else 0
        node, group = beams[beam].node, beams[beam].group if request.length else at
        score = _rank(request, forest.nodes[node].sum, forest.nodes[node].perturbed, request.length)
        place = _make_place(request, group, score, endings[beam], texts[beam])
        if place != NONE:
            view(beam_state(request).finished, HYPOTHESIS)[place].node = node
        best = max(best, forest.nodes[node].sum)
    discard_unseen(forest, request, best)
    request.beam_count, request.has_rows = 0, False


@jit_helper
def _prepare(request: RequestState, candidates: Array, times_chosen: Ints) -> None:
    """Clears the decisions, and at `max_tokens` ends whatever would go on."""
    search = beam_state(request)
    for candidate in candidates:
        candidate.is_chosen = candidate.is_finished = False
        candidate.beam_after = NONE
        if search.diversity_penalty:
            times_chosen[candidate.token] = 0
        if request.length + 1 == request.output.max_tokens:
            if candidate.ending == LENGTH or (candidate.goes_on and candidate.ending == GOES_ON):
                is_cut_off = search.is_closed or candidate.is_incomplete
                candidate.ending = CUT_OFF if is_cut_off else LENGTH
            candidate.goes_on = False


@jit_helper
def _order(
    request: RequestState, rivals: Array, order: Ints, times_chosen: Ints, keys: Floats, spare: Ints
) -> None:
    """Writes the candidates' order, best first. In diverse search, a candidate pays for each
    earlier group that chose its token at this step. The price never enters a sum.
    """
    search = beam_state(request)
    for place in range(len(rivals)):
        order[place] = place
    if search.diversity_penalty:
        for place in range(len(rivals)):
            price = search.diversity_penalty * times_chosen[rivals[place].token]
            keys[place] = price - rivals[place].sum
        sort_indices(order, keys, spare)


@jit_helper
def _count_tokens(request: RequestState, rivals: Array, order: Ints, times_chosen: Ints) -> None:
    at_limit = 0
    for place in order[: len(order) if beam_state(request).diversity_penalty else 0]:
        candidate = rivals[place]
        if candidate.is_finished and candidate.ending >= LENGTH:
            at_limit += 1
            times_chosen[candidate.token] += at_limit <= step_width(request)
        times_chosen[candidate.token] += candidate.is_chosen


@jit_helper
def _choose(request: RequestState, rivals: Array, order: Ints, keys: Floats, orders: Ints) -> None:
    """Marks the candidates that go on, and those that finish."""
    width = step_width(request)
    if beam_state(request).reserves_beams and forced_token(request) == NONE:
        _allocate(rivals, order, width, keys, orders[1], orders[2])
        return
    usable = going = 0
    for place in order:
        candidate = rivals[place]
        ends = candidate.ending != GOES_ON
        if not (ends or candidate.goes_on):
            continue
        # Only the best `width` candidates may finish, as in transformers.
        candidate.is_finished = ends and usable < width
        candidate.is_chosen = candidate.goes_on and going < width
        usable += 1
        going += candidate.goes_on
        if request.sampling.is_sampling:  # A sample takes its first usable draw, and only that.
            candidate.is_chosen &= not ends
            return


@jit_helper
def _allocate(
    rivals: Array, order: Ints, width: int, keys: Floats, going: Ints, spare: Ints
) -> None:
    """Chooses by dynamic beam allocation (Post and Vilar, 2018), which keeps room for every stage
    of progress toward the required phrases: the stages pick in turns, the furthest first.
    """
    count = 0
    for place in order:
        rivals[place].is_finished = rivals[place].ending != GOES_ON
        if rivals[place].goes_on:
            going[count], keys[place] = place, rivals[place].distance
            count += 1
    going = going[:count]
    sort_indices(going, keys, spare)
    for at in range(count):
        is_first = at == 0 or rivals[going[at]].distance != rivals[going[at - 1]].distance
        keys[going[at]] = 0 if is_first else keys[going[at - 1]] + 1  # its turn
    sort_indices(going, keys, spare)
    for place in going[:width]:
        rivals[place].is_chosen = True


@jit_helper
def _finish(forest: Forest, request: RequestState, candidate: Candidate) -> None:
    score = _rank(request, candidate.sum, candidate.perturbed, length_of(request, candidate.ending))
    place = _make_place(request, candidate.group, score, candidate.ending, candidate.text)
    if place != NONE:
        number = add_node(forest, request, candidate.parent, candidate.token)
        _take_over(forest, number, candidate)
        view(beam_state(request).finished, HYPOTHESIS)[place].node = number


@jit_helper
def _make_place(request: RequestState, group: int, score: float, ending: int, text: int) -> int:
    """Enters an output among its group's best, all but its node; returns where, or NONE.

    Outputs that were cut off inside a constraint rank after all others.
    """
    search = beam_state(request)
    finished, counts = view(search.finished, HYPOTHESIS), view(search.finished_counts, np.int32)
    size = len(finished) // request.sampling.group_count
    first, stop = group * size, group * size + counts[group]
    place, is_cut_off = stop, ending == CUT_OFF
    while place > first:
        other = finished[place - 1]
        if (other.ending != CUT_OFF, other.score) >= (not is_cut_off, score):
            break
        place -= 1
    dropped = min(stop, first + size - 1)
    for at in range(first, stop if search.merges_texts else first):
        if finished[at].text == text:  # The better of the two stays.
            dropped = at
    if place > dropped:
        return NONE
    counts[group] += dropped == stop
    for at in range(dropped, place, -1):
        finished[at] = finished[at - 1]
    hypothesis = finished[place]
    hypothesis.group, hypothesis.score, hypothesis.ending, hypothesis.text = (
        group,
        score,
        ending,
        text,
    )
    return int(place)


@jit_helper
def _is_done(request: RequestState, group: int, rivals: Array) -> bool:
    """Returns whether the group has its outputs, and `early_stopping` lets it stop."""
    search = beam_state(request)
    finished = view(search.finished, HYPOTHESIS)
    size = len(finished) // request.sampling.group_count
    if view(search.finished_counts, np.int32)[group] < size:
        return False
    if search.early_stopping == STOP_WHEN_FULL:
        return True
    may_grow = search.early_stopping == STOP_WHEN_SURE and request.output.length_penalty > 0
    length = request.output.max_tokens if may_grow else request.length + 1
    best = perturbed = -np.inf
    for candidate in rivals:
        if candidate.is_chosen:
            best, perturbed = max(best, candidate.sum), max(perturbed, candidate.perturbed)
    return bool(_rank(request, best, perturbed, length) <= finished[(group + 1) * size - 1].score)


@jit_helper
def _rank(request: RequestState, total: float, perturbed: float, length: int) -> float:
    """Returns the value that finished outputs compete by."""
    return perturbed if request.sampling.is_stochastic else score_of(request, total, length)


@jit_helper
def _fork(
    forest: Forest, request: RequestState, candidates: Array, count: int, children: Ints
) -> None:
    """Replaces the beams by the `count` candidates that go on, and frees the branches left behind.

    If all of those are drafts, they are computed already, and the next step has its logits.
    """
    on_drafts = count > 0 and request.draft_count > 0
    for candidate in candidates[: len(candidates) if on_drafts else 0]:
        if candidate.beam_after != NONE:
            on_drafts &= find_child(forest, candidate.parent, candidate.token) != NONE
    beams = view(request.beams, BEAM)
    for candidate in candidates:
        if candidate.beam_after == NONE:
            continue
        if on_drafts:
            number = find_child(forest, candidate.parent, candidate.token)
            request.counters.accepted_tokens += forest.nodes[number].beam == NONE
            forest.nodes[number].users += 1
        else:
            number = add_tip(forest, request, candidate.parent, candidate.token)
        _take_over(forest, number, candidate)
        children[candidate.beam_after] = number
        beams[candidate.beam_after].group = candidate.group
    for beam in beams[: request.beam_count]:
        let_go(forest, request, beam.node)
    for beam in range(count):
        beams[beam].node = children[beam]
    request.length += 1
    request.beam_count, request.has_rows = count, on_drafts
    if count and not on_drafts:
        cut_drafts(forest, request)
        settle(forest, request)


@jit_helper
def _take_over(forest: Forest, number: int, candidate: Candidate) -> None:
    node = forest.nodes[number]
    node.beam, node.sum, node.logprob = candidate.beam, candidate.sum, candidate.logprob
    node.trie_node, node.perturbed, node.drawn = (
        candidate.trie_node,
        candidate.perturbed,
        candidate.drawn,
    )

"""Tokens that may follow live beams: read from the kernel's keys, and judged for their endings."""

import numpy as np

from ..arrays import NONE, Array, Floats, Ints
from ..catalog.index.trie import TRIE_NODE, child_for
from ..catalog.query.walk import has_catalog, has_children, is_entry
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..jit.records import F32, F64, I8, I32, I64, Flag, Record
from ..jit.sorting import contains
from ..state import END_TOKEN, ENTRY, GOES_ON, LENGTH, Forest, RequestState
from .table import Group, forced_token


class Candidate(Record):
    row: I32  # in the table
    token: I32
    sum: F64
    logprob: F32  # the model's own, if the request reports or sums those
    perturbed: F32  # these two as in `Node`; until `judge`, `drawn` is the last token's alone
    drawn: F32

    # What `judge` finds, and the request's Python may amend. A candidate may end, go on, do both
    # (an entry that begins a longer one) or neither.
    beam: I32
    parent: I32
    group: I32
    trie_node: I32
    ending: I8
    goes_on: Flag
    is_merged: Flag  # It could go on, but a better candidate spells the same text.
    is_incomplete: Flag  # A constraint would reject its text, were it to end here.
    text: I64  # as in `Hypothesis`
    distance: I32  # how many tokens it still needs for the required phrases

    # What the search decides.
    is_chosen: Flag  # among the best that go on, whether or not the search does
    beam_after: I32  # its place among the next step's beams, or NONE
    is_finished: Flag


CANDIDATE = Candidate.dtype


@compiled
def read_candidates(
    groups: Array, run_bounds: Ints, run_rows: Ints, keys: Ints, logprobs: Floats, vocab: int
) -> Array:
    """Each group's contenders, best first. Notes in the group where they are.

    A group whose logits came in pieces has a run of keys from each, which are merged here.
    `run_bounds` gives each group's runs, and `run_rows` each run's first row in the table.
    """
    heads, place, most = np.empty(len(run_rows), np.int64), 0, 0
    for at in range(len(groups)):
        most += groups[at].contenders
        for run in range(run_bounds[at], run_bounds[at + 1]):
            heads[run] = place
            place += groups[at].count
    candidates, count = np.empty(most, CANDIDATE), 0
    for at in range(len(groups)):
        group = groups[at]
        group.first_candidate = count
        for rank in range(group.count):
            best = run_bounds[at]
            for run in range(best + 1, run_bounds[at + 1]):
                best = run if keys[heads[run]] >> 32 > keys[heads[best]] >> 32 else best
            key = keys[heads[best]]
            value = np.int32(key >> 32 ^ (key >> 63 & 0x7FFFFFFF)).view(np.float32)
            if value == -np.inf or rank == group.contenders:
                group.unseen = max(group.unseen, value)
                break
            candidate = candidates[count]
            row, candidate.token = divmod(~key & 0xFFFFFFFF, vocab)
            candidate.row, candidate.sum = run_rows[best] + row, value
            own = logprobs[heads[best]] if len(logprobs) else np.nan
            candidate.logprob = value if np.isnan(own) else own
            heads[best] += 1
            count += 1
        group.stop_candidate = count
    return candidates[:count]


@compiled
def judge(forest: Forest, rows: Array, groups: Array, candidates: Array) -> None:
    """Finds which candidates end an output, by their tokens and by the catalog."""
    has_ended = np.empty(len(rows), np.bool_)
    for group in groups:
        for row in range(group.first_row, group.stop_row):
            has_ended[row] = False
        _judge(forest, forest.requests[group.request_index], group, rows, candidates, has_ended)


@jit_helper
def _judge(
    forest: Forest,
    request: RequestState,
    group: Group,
    rows: Array,
    candidates: Array,
    has_ended: Array,
) -> None:
    is_forced, trie = forced_token(request) != NONE, view(request.trie, TRIE_NODE)
    for candidate in candidates[group.first_candidate : group.stop_candidate]:
        row = rows[candidate.row]
        parent = forest.nodes[row.node]
        candidate.beam, candidate.parent, candidate.group = row.beam, row.node, group.number
        candidate.is_merged = candidate.is_incomplete = False
        candidate.text = candidate.distance = 0
        if request.is_sampling:  # The key only drew it. A sample adds up the model's own values.
            candidate.sum = parent.sum + candidate.logprob
        elif request.is_stochastic:  # The key is its perturbed value.
            candidate.perturbed, candidate.drawn = candidate.sum, parent.drawn + candidate.drawn
            own = parent.sum + (0 if is_forced else candidate.logprob)
            candidate.sum = candidate.drawn if request.renormalize else own

        is_end = contains(view(request.end_tokens, np.int32), candidate.token)
        candidate.goes_on = not is_end
        candidate.ending = (LENGTH if is_forced else END_TOKEN) if is_end else GOES_ON
        candidate.trie_node = parent.trie_node
        if is_forced:  # Constraints begin after a forced first token.
            continue
        if has_catalog(request) and not (is_end and request.scores_end):
            candidate.trie_node = child_for(trie, parent.trie_node, candidate.token)
        if request.ends_without_token:
            is_whole = request.length + 1 >= request.min_tokens
            if has_catalog(request):  # Else the request's Python knows which are entries.
                is_whole &= is_entry(request, candidate.trie_node)
                candidate.goes_on &= has_children(request, candidate.trie_node)
            candidate.ending = ENTRY if is_whole else GOES_ON
        elif is_end and request.is_closed:
            # A beam ends by its best end token alone, or its entry would be returned twice.
            candidate.ending = GOES_ON if has_ended[candidate.row] else candidate.ending
            has_ended[candidate.row] = True

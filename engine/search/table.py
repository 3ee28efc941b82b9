"""The table that goes to selection: a row for each tip of each request that has logits."""

from dataclasses import dataclass

import numpy as np

from ..arrays import NONE, Array, Ints
from ..catalog.index.trie import TRIE_NODE
from ..catalog.query.walk import OVER_VOCABULARY, has_catalog, is_entry, is_open
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..jit.records import F32, F64, I8, I32, Flag, Record
from ..jit.sorting import contains
from ..kernels.interface import Normalize
from ..state import BEAM, EDITS, LOGPROBS_AND_EDITS, SPARSE, Forest, RequestState

_NOTHING, _ALL, _LEGAL = int(Normalize.NOTHING), int(Normalize.ALL), int(Normalize.LEGAL)


class Row(Record):
    request_index: I32
    beam: I32
    node: I32
    group: I32  # in the table's groups
    logits: I32  # its row among the pass's logits
    sum: F32  # is added to its values
    normalize: I8
    is_forced: Flag  # The checkpoint demands this step's token, which costs a beam nothing.
    has_support: Flag  # Its softmax is over some tokens only; see `support.py`.
    mask: I32  # these three as in `SelectionTable`
    list_start: I32
    list_stop: I32


class Group(Record):
    """A run of rows whose candidates compete with each other."""

    request_index: I32
    number: I32  # within its request
    first_row: I32
    stop_row: I32
    count: I32  # how many of its best candidates to select
    contenders: I32  # how many of those the search may choose from
    unseen: F64  # the best sum among all its other candidates
    first_candidate: I32
    stop_candidate: I32


ROW, GROUP = Row.dtype, Group.dtype
REQUEST_INDEX, _BEAM_ROW, FIRST_MASK = range(3)  # the rows of what `find_ready` returns


@dataclass(frozen=True)
class RowTable:
    """Its requests are sorted by treatment."""

    request_indices: Ints
    row_bounds: Ints  # [requests + 1]
    group_bounds: Ints  # [requests + 1]
    treatment_rows: list[int]  # where the rows of each treatment begin
    rows: Array
    groups: Array
    masks: Array
    lists: Ints


def build_table(forest: Forest, ready: Ints, masks: Array) -> RowTable:
    """Builds the table of the requests that `find_ready` has found.

    `masks` hold what their Python processors allow, and here lose the end tokens that
    `min_tokens` rules out.
    """
    request_indices = ready[REQUEST_INDEX, :-1]
    bounds, rows, groups, lists, starts = _build(
        forest, request_indices, ready[_BEAM_ROW], masks, ready[FIRST_MASK]
    )
    return RowTable(
        request_indices, bounds[0], bounds[1], starts.tolist(), rows, groups, masks, lists
    )


@compiled
def find_ready(requests: Array, request_indices: Ints, beam_rows: Ints) -> Ints:
    """Finds the requests that have logits for their next step, and sorts them by treatment.

    Returns [3, ready + 1]: each one's index, its first row among the logits, and its first mask.
    It has no mask, one for all its beams, or one for each. The last column only ends the masks.
    """
    count = 0
    for request_index in request_indices:
        count += requests[request_index].has_rows and requests[request_index].beam_count > 0
    ready = np.empty((3, count + 1), np.int64)
    count = ready[FIRST_MASK, 0] = 0
    for treatment in range(SPARSE + 1):
        for at in range(len(request_indices)):
            request = requests[request_indices[at]]
            if request.sampling.treatment == treatment and request.has_rows and request.beam_count:
                # Under a catalog, the lists of legal tokens take care of `min_tokens`.
                bans_ends = request.length < request.output.min_tokens and not has_catalog(
                    request.catalog
                )
                masks = request.beam_count if request.hooks.has_masks else int(bans_ends)
                ready[REQUEST_INDEX, count], ready[_BEAM_ROW, count] = (
                    request_indices[at],
                    beam_rows[at],
                )
                ready[FIRST_MASK, count + 1] = ready[FIRST_MASK, count] + masks
                count += 1
    return ready


@compiled
def listed_indices(rows: Array, lists: Ints, places: Ints, vocab: int) -> Ints:
    """Returns where the tokens of these rows' lists, which stand end to end, are among the logits.

    `places` are the rows' own places there.
    """
    first = rows[0].list_start if len(rows) else 0
    indices = np.empty(rows[-1].list_stop - first if len(rows) else 0, np.int64)
    for at, row in enumerate(rows):
        own, start = indices[row.list_start - first :], places[at] * vocab
        for number, token in enumerate(lists[row.list_start : row.list_stop]):
            own[number] = start + token
    return indices


@jit_helper
def forced_token(request: RequestState) -> int:
    """Returns the token that the checkpoint demands at this step, or NONE."""
    if request.length == request.output.max_tokens - 1 and request.output.forced_last != NONE:
        return request.output.forced_last
    return request.output.forced_first if request.length == 0 else NONE


@jit_helper
def at_step(values: Ints, step: int) -> int:
    """Reads a setting that has a value for each step, of which the last repeats."""
    return int(values[min(step, len(values) - 1)])


@compiled
def _build(
    forest: Forest, request_indices: Ints, beam_rows: Ints, masks: Array, mask_bounds: Ints
) -> tuple[Ints, Array, Array, Ints, Ints]:
    row_count = group_count = token_count = 0
    treatment_rows = np.empty(SPARSE + 1, np.int64)
    for treatment in range(SPARSE + 1):
        treatment_rows[treatment] = 0
    for request_index in request_indices:
        request = forest.requests[request_index]
        size = request.beam_count * _repeats(request)
        row_count += size
        for later in range(request.sampling.treatment + 1, SPARSE + 1):
            treatment_rows[later] += size
        group_count += min(size, request.sampling.group_count)
        token_count += _most_listed(forest, request)
    rows, groups = np.empty(row_count, ROW), np.empty(group_count, GROUP)
    bounds, lists = (
        np.empty((2, len(request_indices) + 1), np.int64),
        np.empty(token_count, np.int32),
    )

    bounds[0, 0] = bounds[1, 0] = listed = 0
    for at in range(len(request_indices)):
        request, first = forest.requests[request_indices[at]], bounds[0, at]
        own = rows[first : first + request.beam_count * _repeats(request)]
        bounds[0, at + 1] = first + len(own)
        _fill_rows(forest, request_indices[at], beam_rows[at], own)
        bounds[1, at + 1] = _fill_groups(request, own, first, groups, bounds[1, at])
        own_masks = masks[mask_bounds[at] : mask_bounds[at + 1]]
        listed = _fill_legal(forest, request, own, own_masks, mask_bounds[at], lists, listed)
    return bounds, rows, groups[: bounds[1, -1]], lists[:listed], treatment_rows


@jit_helper
def _repeats(request: RequestState) -> int:
    """Returns how many rows each beam has. At the first step, each group continues the prompt."""
    return 1 if request.length else request.sampling.group_count


@jit_helper
def _most_listed(forest: Forest, request: RequestState) -> int:
    trie, count = view(request.catalog.trie, TRIE_NODE), int(request.beam_count)
    for beam in view(request.beams, BEAM)[: request.beam_count * has_catalog(request.catalog)]:
        node = forest.nodes[beam.node].trie_node
        count += trie[node + 1].first_child - trie[node].first_child
        count += len(view(request.output.end_tokens, np.int32))
    return count


@jit_helper
def _fill_rows(forest: Forest, request_index: int, first_logits: int, rows: Array) -> None:
    request = forest.requests[request_index]
    is_forced = forced_token(request) != NONE
    has_support = request.catalog.softmax_over != OVER_VOCABULARY and not is_forced
    if request.sampling.treatment == EDITS or request.sampling.treatment == LOGPROBS_AND_EDITS:
        normalize = _NOTHING
    else:
        normalize = (
            _LEGAL
            if (request.sampling.renormalize or is_forced) and not request.sampling.is_sampling
            else _ALL
        )
    for at in range(len(rows)):
        row = rows[at]
        row.beam, repeat = divmod(at, _repeats(request))
        beam = view(request.beams, BEAM)[row.beam]
        row.request_index, row.node, row.group = request_index, beam.node, beam.group + repeat
        row.logits = first_logits + forest.nodes[beam.node].row
        row.sum = 0 if request.sampling.is_sampling else forest.nodes[beam.node].sum
        if request.sampling.is_stochastic:
            row.sum = forest.nodes[beam.node].perturbed
        row.normalize, row.is_forced = normalize, is_forced
        row.has_support = has_support and forest.nodes[beam.node].trie_node != NONE


@jit_helper
def _fill_groups(request: RequestState, rows: Array, first: int, groups: Array, count: int) -> int:
    """Adds to the `count` groups so far, and returns their new number."""
    wanted = at_step(view(request.sampling.contenders, np.int32), request.length)
    # Plain beam search selects one more, whose sum bounds all the rest.
    extra = request.sampling.group_count == 1 and not request.sampling.is_sampling
    for at in range(len(rows)):
        if at == 0 or rows[at].group != groups[count - 1].number:
            group = groups[count]
            group.request_index, group.number, group.first_row = (
                rows[at].request_index,
                rows[at].group,
                first + at,
            )
            group.count, group.contenders, group.unseen = wanted + extra, wanted, -np.inf
            count += 1
        groups[count - 1].stop_row = first + at + 1
        rows[at].group = count - 1
    return count


@jit_helper
def _fill_legal(
    forest: Forest,
    request: RequestState,
    rows: Array,
    masks: Array,
    first_mask: int,
    lists: Ints,
    listed: int,
) -> int:
    """Gives each row its mask, or else writes its list. Returns where `lists` now ends."""
    for mask in range(len(masks) if request.length < request.output.min_tokens else 0):
        for token in view(request.output.end_tokens, np.int32):
            masks[mask, token >> 5] &= ~(1 << (token & 31))
    forced = forced_token(request)
    for at in range(len(rows)):
        row = rows[at]
        mask = row.beam if len(masks) > 1 else 0
        row.mask = row.list_start = row.list_stop = NONE
        if forced == NONE and not has_catalog(request.catalog):
            row.mask = first_mask + mask if len(masks) else NONE
        elif at and row.beam == rows[at - 1].beam:
            row.list_start, row.list_stop = rows[at - 1].list_start, listed
        else:
            row.list_start = listed
            if forced != NONE:
                lists[listed] = forced
                listed += 1
            else:
                listed += _list_legal(request, forest.nodes[row.node].trie_node, lists[listed:])
                if len(masks):
                    listed = _keep_allowed(masks[mask], lists, row.list_start, listed)
            row.list_stop = listed
    return listed


@jit_helper
def _list_legal(request: RequestState, node: int, tokens: Ints) -> int:
    """Writes the tokens that may follow a node of the catalog, and returns how many they are."""
    trie, end_tokens = (
        view(request.catalog.trie, TRIE_NODE),
        view(request.output.end_tokens, np.int32),
    )
    may_end, count = request.length >= request.output.min_tokens, 0
    ends_are_text = may_end and not request.catalog.scores_end
    for child in range(trie[node].first_child, trie[node + 1].first_child):
        token = trie[child].token
        if is_open(request.catalog, child) and (ends_are_text or not contains(end_tokens, token)):
            tokens[count] = token
            count += 1
    if may_end and request.catalog.scores_end and is_entry(request.catalog, node):
        for token in end_tokens:
            tokens[count] = token
            count += 1
    return count


@jit_helper
def _keep_allowed(mask: Array, lists: Ints, start: int, stop: int) -> int:
    for token in lists[start:stop]:
        if mask[token >> 5] >> (token & 31) & 1:
            lists[start] = token
            start += 1
    return start

"""Which candidates end an output, and which can go on."""

import numpy as np

from ...arrays import NONE, Array
from ...catalog.index.trie import TRIE_NODE, child_for, has_children
from ...catalog.query.walk import has_catalog, is_entry
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.sorting import contains
from ...state import Forest, RequestState
from ..table import Group, forced_token
from .state import END_TOKEN, ENTRY, GOES_ON, LENGTH, beam_state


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
    search = beam_state(request)
    is_forced, trie = forced_token(request) != NONE, view(request.catalog.trie, TRIE_NODE)
    for candidate in candidates[group.first_candidate : group.stop_candidate]:
        row = rows[candidate.row]
        parent = forest.nodes[row.node]
        candidate.beam, candidate.parent, candidate.group = row.beam, row.node, group.number
        candidate.is_merged = candidate.is_incomplete = False
        candidate.text = candidate.distance = 0
        if request.sampling.is_sampling:  # The key only drew it. Its sum is the model's own.
            candidate.sum = parent.sum + candidate.logprob
        elif request.sampling.is_stochastic:  # The key is its perturbed value.
            candidate.perturbed, candidate.drawn = candidate.sum, parent.drawn + candidate.drawn
            own = parent.sum + (0 if is_forced else candidate.logprob)
            candidate.sum = candidate.drawn if request.sampling.renormalize else own

        is_end = contains(view(request.output.end_tokens, np.int32), candidate.token)
        candidate.goes_on = not is_end
        candidate.ending = (LENGTH if is_forced else END_TOKEN) if is_end else GOES_ON
        candidate.trie_node = parent.trie_node
        if is_forced:  # Constraints begin after a forced first token.
            continue
        if has_catalog(request.catalog) and not (is_end and request.catalog.scores_end):
            candidate.trie_node = child_for(trie, parent.trie_node, candidate.token)
        if search.ends_without_token:
            is_whole = request.length + 1 >= request.output.min_tokens
            if has_catalog(request.catalog):  # Otherwise Python judges that.
                is_whole &= is_entry(request.catalog, candidate.trie_node)
                candidate.goes_on &= has_children(trie, candidate.trie_node)
            candidate.ending = ENTRY if is_whole else GOES_ON
        elif is_end and search.is_closed:
            # A beam ends by its best end token alone, or its entry would be returned twice.
            candidate.ending = GOES_ON if has_ended[candidate.row] else candidate.ending
            has_ended[candidate.row] = True

"""`proven`: the best score that anything the search threw away could have reached.

Sums only fall, so a prefix does best if it loses nothing more, at the best length still open to
it: the longest under a positive length penalty, else the shortest.
"""

from ...arrays import NONE, Array
from ...catalog.index.trie import TRIE_NODE
from ...catalog.query.walk import has_catalog
from ...jit.decorators import jit_helper
from ...jit.pointers import view
from ...state import BEAM, Forest, RequestState
from ..score import score_of
from .state import CUT_OFF, END_TOKEN, GOES_ON, beam_state


@jit_helper
def length_of(request: RequestState, ending: int) -> int:
    """Returns the length of an output that ends at this step. A boundary is no token."""
    return request.length + 1 - (request.output.ends_at_boundary and ending == END_TOKEN)


@jit_helper
def discard(request: RequestState, candidates: Array) -> None:
    """Takes note of one step's candidates that were neither continued nor kept."""
    search = beam_state(request)
    for candidate in candidates:
        if (candidate.goes_on or candidate.is_merged) and candidate.beam_after == NONE:
            _discard_prefix(request, candidate.sum, request.length + 2, candidate.trie_node)
        is_whole = candidate.ending != GOES_ON and candidate.ending != CUT_OFF
        if is_whole and not candidate.is_finished:
            score = score_of(request, candidate.sum, length_of(request, candidate.ending))
            search.bound = max(search.bound, score)


@jit_helper
def discard_unseen(forest: Forest, request: RequestState, total: float) -> None:
    """Takes note of candidates whose sums are at most `total`, and which may follow any beam."""
    for beam in view(request.beams, BEAM)[: request.beam_count]:
        _discard_prefix(request, total, request.length + 1, forest.nodes[beam.node].trie_node)


@jit_helper
def _discard_prefix(request: RequestState, total: float, least: int, trie_node: int) -> None:
    """`least` is the fewest steps that an output with this prefix can take."""
    search = beam_state(request)
    longest = int(search.longest)
    shortest = min(max(least, request.output.min_tokens + (not search.ends_without_token)), longest)
    shortest -= request.output.ends_at_boundary
    if has_catalog(request.catalog):
        node = view(request.catalog.trie, TRIE_NODE)[trie_node]
        around = request.output.tokens_around
        shortest, longest = (
            max(shortest, node.shortest + around),
            min(longest, node.longest + around),
        )
    length = longest if request.output.length_penalty > 0 else shortest
    search.bound = max(search.bound, score_of(request, total, length))

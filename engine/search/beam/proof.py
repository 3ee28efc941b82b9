"""`proven`: the best score that anything the search threw away could have reached.

Sums only fall, so a prefix does best if it loses nothing more, at the best length still open to
it: the longest under a positive length penalty, else the shortest.
"""

from ...arrays import NONE, Array
from ...catalog.index.trie import TRIE_NODE
from ...catalog.query.walk import has_catalog
from ...jit.decorators import jit_helper
from ...jit.pointers import view
from ...state import BEAM, CUT_OFF, END_TOKEN, GOES_ON, Forest, RequestState


@jit_helper
def score_of(request: RequestState, total: float, length: int) -> float:
    return float(total / float(max(length, 1)) ** request.length_penalty)


@jit_helper
def length_of(request: RequestState, ending: int) -> int:
    """Of an output that ends at this step. A boundary is no token."""
    return request.length + 1 - (request.ends_at_boundary and ending == END_TOKEN)


@jit_helper
def discard(request: RequestState, candidates: Array) -> None:
    """Takes note of one step's candidates that were neither continued nor kept."""
    for candidate in candidates:
        if (candidate.goes_on or candidate.is_merged) and candidate.beam_after == NONE:
            _discard_prefix(request, candidate.sum, request.length + 2, candidate.trie_node)
        is_whole = candidate.ending != GOES_ON and candidate.ending != CUT_OFF
        if is_whole and not candidate.is_finished:
            score = score_of(request, candidate.sum, length_of(request, candidate.ending))
            request.bound = max(request.bound, score)


@jit_helper
def discard_unseen(forest: Forest, request: RequestState, total: float) -> None:
    """Takes note of candidates whose sums are at most `total`, and which may follow any beam."""
    for beam in view(request.beams, BEAM)[: request.beam_count]:
        _discard_prefix(request, total, request.length + 1, forest.nodes[beam.node].trie_node)


@jit_helper
def _discard_prefix(request: RequestState, total: float, least: int, trie_node: int) -> None:
    """`least` is the fewest steps that an output with this prefix can take."""
    longest = int(request.longest)
    shortest = min(max(least, request.min_tokens + (not request.ends_without_token)), longest)
    shortest -= request.ends_at_boundary
    if has_catalog(request):
        node = view(request.trie, TRIE_NODE)[trie_node]
        around = request.tokens_around
        shortest, longest = (
            max(shortest, node.shortest + around),
            min(longest, node.longest + around),
        )
    length = longest if request.length_penalty > 0 else shortest
    request.bound = max(request.bound, score_of(request, total, length))

"""The one formula by which both searches score an output."""

from ..jit.decorators import jit_helper
from ..state import RequestState


@jit_helper
def score_of(request: RequestState, total: float, length: int) -> float:
    return float(total / float(max(length, 1)) ** request.output.length_penalty)

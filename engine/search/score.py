"""The one formula by which both searches score an output."""

from ..jit.decorators import jit_helper
from ..state import RequestState


@jit_helper
def score_of(request: RequestState, total: float, length: int) -> float:
    penalty = request.output.length_penalty
    return float(total / float(max(length, 1)) ** penalty) if penalty else total

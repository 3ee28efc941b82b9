"""The limits on what a search may come to hold, and on what its response may."""

from .. import limits
from ..errors import InvalidRequest
from ..params import Params
from ..processors.chain import Chain
from ..search.beam.trace import PRUNED

_VALUES_PER_TRACE_NODE = 6


def values_per_step(params: Params) -> int:
    return params.max_rows * (1 if params.logprobs is None else 2 + params.logprobs)


def most_steps(params: Params, prompts: int) -> int:
    """Returns the longest default for `max_tokens` that the limits below let pass."""
    values = values_per_step(params) + _VALUES_PER_TRACE_NODE * _trace_nodes(params, 1)
    steps = limits.RESPONSE_VALUES // (prompts * values)
    return min(steps, limits.TRACE_NODES // _trace_nodes(params, 1)) if params.trace else steps


def check_search_size(params: Params, steps: int, prompt_length: int) -> None:
    values = steps * values_per_step(params) + prompt_length * (params.prompt_logprobs or 0)
    if values > limits.RESPONSE_VALUES:
        raise InvalidRequest(
            f"The search could come to hold {values} tokens and log-probabilities; the limit "
            f"is {limits.RESPONSE_VALUES}. Lower max_tokens, logprobs, n or beam_width.",
            "max_tokens",
        )
    if (nodes := _trace_nodes(params, steps)) > limits.TRACE_NODES:
        raise InvalidRequest(
            f"The trace could have {nodes} nodes; the limit is {limits.TRACE_NODES}. "
            "Lower max_tokens or beam_width, or drop trace.",
            "trace",
        )


class ResponseSize:
    """Adds up a request's prompts as their searches become known."""

    def __init__(self, params: Params, prompts: int) -> None:
        self._params, self._is_shared = params, prompts > 1
        self._values = self._entries = 0

    def add(self, chain: Chain, prompt_length: int) -> None:
        params, steps, most = self._params, chain.bounds.max_tokens, limits.RESPONSE_VALUES
        if not self._is_shared:
            self._values = self._entries = 0
        self._values += steps * params.output_count * (1 + (params.logprobs or 0))
        self._values += prompt_length * (params.prompt_logprobs or 0)
        self._values += _VALUES_PER_TRACE_NODE * _trace_nodes(params, steps)
        if self._is_shared and self._values > most:
            raise InvalidRequest(
                f"The response could hold more than {most} values. "
                "Send fewer prompts, or lower n, max_tokens or logprobs.",
                "prompt",
            )
        # Beams differ from each other, but every sample may name the same entries again.
        shared = max((constraint.most_entries for constraint in chain.constraints), default=0)
        self._entries += shared * (1 if params.uses_beams else params.output_count)
        if self._entries > most:
            raise InvalidRequest(
                f"{shared} entries of the catalog share their tokens, so the response could name "
                f"more than {most}. Lower n, or send fewer prompts.",
                "n",
            )


def _trace_nodes(params: Params, steps: int) -> int:
    return (2 * params.max_rows + PRUNED) * steps if params.trace else 0

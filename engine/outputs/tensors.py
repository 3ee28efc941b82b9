"""Generated outputs as the padded tensors that a trainer works with."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..errors import InvalidRequest, quote
from ..results import Result


class Draws(NamedTuple):
    """Each is [prompts, n, tokens], on the CPU, and 0 after an output's end."""

    token_ids: Tensor  # int64
    logprobs: Tensor  # float32: the model's own, under the request's `softmax_over`
    mask: Tensor  # bool


def to_tensors(results: Result | Iterable[Result]) -> Draws:
    """Returns the outputs' tokens. A result with fewer outputs than others gets empty rows."""
    listed = list(results) if isinstance(results, Iterable) else [results]
    for result in listed:
        if not isinstance(result, Result):
            message = f"to_tensors takes the results of generating, not {quote(result)}."
            raise InvalidRequest(message, "results")
    count = max((len(result.outputs) for result in listed), default=0)
    lengths = np.zeros((len(listed), count), np.int64)
    for at, result in enumerate(listed):
        lengths[at, : len(result.outputs)] = [len(each.token_ids) for each in result.outputs]
    mask = np.arange(lengths.max(initial=0)) < lengths[:, :, None]
    token_ids, logprobs = np.zeros(mask.shape, np.int64), np.zeros(mask.shape, np.float32)
    token_ids[mask] = [t for result in listed for each in result.outputs for t in each.token_ids]
    for at, result in enumerate(listed):
        if (values := result._token_logprobs) is None:
            raise InvalidRequest(
                f"results[{at}] lacks the model's own log-probabilities, since its search scored "
                "by other values. Generate with logprobs=0.",
                "results",
            )
        values = values[:, : mask.shape[2]]
        logprobs[at, : len(values), : values.shape[1]] = values
    return Draws(*map(torch.from_numpy, (token_ids, np.where(mask, logprobs, 0), mask)))

"""top_k, then top_p, then min_p, with other settings on each row."""

import math

import numpy as np
import torch
from torch import Tensor

from ..arrays import Floats, Ints
from ..kernels.transfer import upload
from .blocks import blocks


def cutoffs(scores: Tensor, top_k: Ints, top_p: Floats, log_min_p: Floats) -> Tensor:
    """Returns the least value that each row lets through: [rows, 1]. A `top_k` of 0 is off."""
    vocab, device = scores.shape[1], scores.device
    least = scores.amax(1, keepdim=True) + upload([log_min_p], device)[0][:, None]
    # Rows with a top_k are ranked apart, since they need no full sort.
    kinds = map(np.flatnonzero, (top_k > 0, (top_k == 0) & (top_p < 1)))
    for rows in (kind[block] for kind in kinds for block in blocks(len(kind), scores)):
        counts = np.where(top_k[rows] > 0, top_k[rows], vocab).astype(np.int64)
        index, kept, masses = upload([rows, counts[:, None], top_p[rows, None]], device)
        ranked = _ranked(scores[index], int(counts.max()))
        if (top_p[rows] < 1).any():
            ranked.masked_fill_(torch.arange(ranked.shape[1], device=device) >= kept, -math.inf)
            needed = (ranked.softmax(1).cumsum(1) < masses).sum(1, keepdim=True) + 1
            kept = torch.where(masses < 1, torch.minimum(needed, kept), kept)
        least[index] = torch.maximum(least[index], ranked.gather(1, kept - 1))
    return least


def _ranked(scores: Tensor, count: int) -> Tensor:
    """Returns each row's best `count` values, best first."""
    if count < scores.shape[1]:
        return scores.topk(count).values
    if scores.is_cpu:  # NumPy's vectorised sort is twenty times as fast as torch's.
        return torch.from_numpy(np.sort(scores.numpy())).flip(1)
    return scores.sort(descending=True).values

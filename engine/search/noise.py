"""Gumbel noise: a row's best value under it is a draw from that row.

It is a hash of the seed, the sample, the position and the token, so no neighbour, preemption or
draft can change it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..arrays import Floats, Ints
from ..jit.decorators import jit_inline
from ..kernels.transfer import upload
from .blocks import blocks

_VALUES, _CPU_VALUES = 1 << 21, 1 << 19  # drawn at once, each from several int64s
_Bits = Any  # an int64 in compiled code, or an array or tensor of them


def signed(value: int) -> int:
    """Returns the int64 with the same low 64 bits."""
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


GOLDEN = signed(0x9E3779B97F4A7C15)
LEAST, MOST = 2.0**-63, 1 - 2.0**-24  # of a uniform draw
_ROUNDS = (30, signed(0xBF58476D1CE4E5B9)), (27, signed(0x94D049BB133111EB))


@jit_inline
def mix(bits: _Bits) -> _Bits:
    """Applies SplitMix64's finalizer, less its last shift, which touches only unused bits."""
    for shift, factor in _ROUNDS:
        mixed = bits >> shift
        mixed &= (1 << 64 - shift) - 1
        mixed ^= bits
        mixed *= factor
        bits = mixed
    return bits


@jit_inline
def row_key(seed: _Bits, position: _Bits, sample: _Bits) -> _Bits:
    """Without `GOLDEN`, seed 0 would hash to 0."""
    return mix(mix(mix(mix(seed + GOLDEN) + position) + GOLDEN) + sample)


def add_noise(scores: Tensor, rows: Ints, seeds: Ints, positions: Ints, samples: Ints) -> None:
    """Adds noise to `rows` of `scores`. The other arrays have a value for each of those rows."""
    keys, index = upload([row_key(seeds, positions, samples), rows], scores.device)
    vocab, most = scores.shape[1], _CPU_VALUES if scores.is_cpu else _VALUES
    tokens, stride = torch.arange(vocab, device=scores.device) * GOLDEN, max(1, most // vocab)
    for some_keys, some_rows in zip(keys.split(stride), index.split(stride), strict=True):
        # The winners come from near 0, where a float is finest.
        uniform = mix(some_keys[:, None] + tokens).float().abs_().mul_(LEAST).clamp_(LEAST, MOST)
        scores.index_add_(0, some_rows, uniform.neg_().log1p_().neg_().log_().neg_())


def condition_on_parents(scores: Tensor, rows: Ints, parent_noise: Floats) -> None:
    """Perturbs stochastic beams. `rows` of `scores` hold log-probabilities plus noise, and become
    how far each token's perturbed value lies below its beam's.

    A beam's perturbed value is the greatest of all the outputs below it, so its best token must
    inherit it. The others move as in Kool, van Hoof and Welling (2019).
    `parent_noise` is each beam's perturbed value less its log-probability.
    """
    for block in blocks(len(rows), scores):
        index, noise = upload([rows[block], parent_noise[block]], scores.device)
        noisy = scores[index]
        gaps = (noisy - noisy.amax(1, keepdim=True)).expm1_().neg_().log_()
        below = functional.softplus(gaps.sub_(noisy).add_(noise[:, None])).neg_()
        # NaN comes from rows that are all -inf.
        scores[index] = below.nan_to_num_(nan=-math.inf, neginf=-math.inf)

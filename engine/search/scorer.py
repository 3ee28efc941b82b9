"""From a request's logits to the values that its search adds up. docs/scores.md has the order."""

import math
import secrets

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Ints
from ..kernels.interface import Normalize
from ..kernels.transfer import upload
from ..params import Params
from ..processors.chain import Chain
from ..processors.require import Require


class Scorer:
    def __init__(self, params: Params, chain: Chain) -> None:
        self.params, self.chain = params, chain
        self._beams = params.uses_beams
        self._bias: list[Array] = [
            np.fromiter(params.logit_bias, np.int64),
            np.fromiter(params.logit_bias.values(), np.float32),
        ]
        self._seed = secrets.randbits(63) if params.seed is None else params.seed
        self.draws = not self._beams and params.temperature > 0
        narrows = (params.top_k or 0) > 0 or params.top_p < 1 or params.min_p > 0
        self.narrows = narrows and (self._beams or self.draws)
        probes = self._beams and any(isinstance(p, Require) for p in chain.processors)
        edits = bool(params.logit_bias) or not chain.only_restricts
        heats = self._beams and params.temperature not in (0, 1)
        # A plain request needs nothing but a mask, and so leaves all the work to the kernel.
        self.is_plain = not (edits or heats or probes or self.narrows or self.draws)
        self.needs_own_values = params.logprobs is not None or not (self._beams or self.is_plain)
        # A sparse one never reads the logits of illegal tokens.
        self.is_sparse = (
            self.is_plain and self._beams and params.renormalize and not self.needs_own_values
        ) and chain.closed

    @property
    def normalize(self) -> Normalize:
        """What is left for the kernel to do. A forced token costs a beam nothing."""
        if not self.is_plain:
            return Normalize.NOTHING
        over_legal = self.params.renormalize or self.chain.forced is not None
        return Normalize.LEGAL if self._beams and over_legal else Normalize.ALL

    def process(self, scores: Tensor, beams: slice) -> Tensor:
        """All but the narrowing, for a request that is not plain. Edits `scores` in place."""
        params = self.params
        if params.logit_bias:
            tokens, amounts = upload(self._bias, scores.device)
            scores[:, tokens] += amounts
        if not self._beams:
            scores = self.chain.apply(scores, beams)
            return _log_softmax(scores, params.temperature) if self.draws else scores
        if params.renormalize:
            if params.temperature:
                scores = scores.div_(params.temperature)
            return _log_softmax(self.chain.apply(scores, beams))
        return self.chain.apply(_log_softmax(scores, params.temperature), beams)

    def cutoff(self, scores: Tensor) -> Tensor:
        """[rows, 1]: the least value that top_k, then top_p, then min_p let through."""
        params = self.params
        cutoff = scores.amax(1, keepdim=True) + (
            math.log(params.min_p) if params.min_p else -math.inf
        )
        if 0 < (params.top_k or 0) < scores.shape[1]:
            ranked = scores.topk(params.top_k or 0).values
        elif params.top_p == 1:
            return cutoff
        elif scores.is_cpu:  # NumPy's vectorised sort is twenty times as fast as torch's.
            ranked = torch.from_numpy(np.sort(scores.numpy())).flip(1)
        else:
            ranked = scores.sort(descending=True).values
        if params.top_p < 1:
            last = (ranked.softmax(1).cumsum(1) < params.top_p).sum(1, keepdim=True)
            ranked = ranked.gather(1, last.clamp(max=ranked.shape[1] - 1))
        return torch.maximum(cutoff, ranked[:, -1:])

    def noise(self, samples: Ints, vocab: int, device: torch.device) -> Tensor:
        """Gumbel noise, [samples, vocab]: a row's best value under it is a draw from that row.

        It is a hash of the seed, the sample, the position and the token, so no neighbour,
        preemption or draft can change it.
        """
        keys = torch.tensor(_signed(self._seed))
        for part in torch.tensor(self.chain.length), torch.from_numpy(samples):
            keys = _mix(_mix(keys + _GOLDEN) + part)  # Unshifted, seed 0 would hash to 0.
        (keys,) = upload([keys.numpy()], device)
        bits = _mix(keys[:, None] + torch.arange(vocab, device=device) * _GOLDEN)
        # The winners come from near 0, where a float is finest.
        uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
        return uniform.neg_().log1p_().neg_().log_().neg_()


def _log_softmax(scores: Tensor, temperature: float = 0) -> Tensor:
    if temperature not in (0, 1):
        scores = scores.div_(temperature)
    return scores.log_softmax(1).nan_to_num_(nan=-math.inf, neginf=-math.inf)  # all -inf: NaN


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


_GOLDEN = _signed(0x9E3779B97F4A7C15)


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser, less the last shift, which only touches bits that are not used."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        high = (bits >> shift).bitwise_and_((1 << 64 - shift) - 1)
        bits = high.bitwise_xor_(bits).mul_(_signed(factor))
    return bits

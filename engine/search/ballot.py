"""One request's share of a call to the beam-search kernel."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Floats, Ints, expand, offsets
from ..kernels.interface import Contest, Normalize, Select, decode_keys
from ..kernels.transfer import upload
from .candidates import Candidates, Demand, Ranking, Top
from .scorer import Scorer

_NOISE_VALUES = 1 << 21  # drawn at once


class Ballot:
    """A run of a request's beams: all of them, unless their logits must come in pieces.

    Its findings stay on the device, in `tensors`, until the whole batch is read back.
    """

    def __init__(self, scorer: Scorer, demand: Demand, beams: slice) -> None:
        self.scorer, self.demand, self.beams = scorer, demand.within(beams), beams
        self.size = beams.stop - beams.start
        self.mask = scorer.chain.mask(beams) if scorer.is_plain else None
        self.tensors: dict[str, Tensor] = {}
        self._vocab = scorer.chain.bounds.vocab
        self._own: Tensor | None = None

    def read(self, logits: Tensor, select: Select) -> None:
        """Does all that needs whole rows. Unless the request is plain, that includes ranking."""
        scorer, tensors = self.scorer, self.tensors
        if scorer.needs_own_values:
            self._own = logits.log_softmax(1)
            if (count := scorer.params.logprobs) is not None:
                tensors["top_logprobs"], tensors["top"] = self._own.topk(min(count, self._vocab))
        if scorer.is_plain:
            return
        scores = scorer.process(logits, self.beams)
        if scorer.narrows:
            outside = scores < scorer.cutoff(scores)
            tensors["narrowed"] = scores.where(outside, -math.inf).amax(1)
            scores = scores.masked_fill_(outside, -math.inf)
        if scorer.params.trace:
            tensors["stuck"] = scores.amax(1) == -math.inf
        if self.demand.probes:
            self._probe(scores, *self.demand.probes)
        if scorer.draws:
            self.accept(self._draw(scores, select))
        else:
            self.accept(select(scores.contiguous(), contest([self], np.arange(self.size))))

    def accept(self, keys: Tensor) -> None:
        """Takes the kernel's answer."""
        self.tensors["keys"] = keys
        if self._own is not None:
            (firsts,) = upload([self._starts() * self._vocab], keys.device)
            places = ((~keys & 0xFFFFFFFF) + firsts).clamp(max=self._own.numel() - 1)
            self.tensors["logprobs"], self._own = self._own.take(places), None

    def ranking(self, arrays: Mapping[str, Array]) -> Ranking:
        """Given `tensors` as they arrived on the host."""
        demand = self.demand
        sums, places = decode_keys(arrays["keys"])
        if len(demand.starts) > 1 or demand.starts[0]:
            places = places + self._starts() * self._vocab
        pools = demand.pools.repeat(demand.count)
        candidates = self._candidates(pools, places, sums, arrays.get("logprobs", sums))
        if len(arrays) == 1 and not self.scorer.params.trace:
            return Ranking(candidates)

        probed, narrowed, top, stuck = None, -math.inf, None, arrays.get("stuck")
        if "probed" in arrays:
            places = arrays["probed"]
            sums = arrays["probed_scores"] + demand.sums[places // self._vocab]
            logprobs = arrays.get("probed_logprobs", sums)
            probed = self._candidates(np.zeros_like(places), places, sums, logprobs)
        if "narrowed" in arrays:
            narrowed = float((arrays["narrowed"] + demand.sums).max())
        if "top" in arrays:
            top = Top(arrays["top"], arrays["top_logprobs"])
        if self.scorer.params.trace and stuck is None:
            stuck = np.full(self.size, ~self.mask.words.any(axis=1) if self.mask else False)
        return Ranking(candidates, probed, narrowed, top, stuck)

    def _starts(self) -> Ints:
        """For each key, the first beam of its pool."""
        return self.demand.starts.repeat(self.demand.count)

    def _candidates(self, pools: Ints, places: Ints, sums: Floats, logprobs: Floats) -> Candidates:
        rows, tokens = np.divmod(places, self._vocab)
        candidates = Candidates(pools, rows + self.beams.start, tokens, sums, logprobs)
        legal = sums > -math.inf
        return candidates if legal.all() else candidates[legal]

    def _probe(self, scores: Tensor, beams: Ints, tokens: Ints) -> None:
        wanted = [beams * self._vocab + tokens, np.arange(self.size) * self._vocab]
        asked, rows = upload(wanted, scores.device)
        places = self.tensors["probed"] = torch.cat([asked, rows + scores.argmax(1)])
        self.tensors["probed_scores"] = scores.take(places)
        if self._own is not None:
            self.tensors["probed_logprobs"] = self._own.take(places)

    def _draw(self, scores: Tensor, select: Select) -> Tensor:
        """Each sample's best tokens under its own noise."""
        demand, keys = self.demand, []
        stride = max(1, _NOISE_VALUES // self._vocab)
        for first in range(0, len(demand.pools), stride):
            samples = demand.pools[first : first + stride]
            noisy = self.scorer.noise(samples, self._vocab, scores.device)
            noisy += scores if self.size == 1 else scores[first : first + stride]
            keys.append(select(noisy, _row_by_row(len(samples), demand.count, self._vocab)))
        return torch.cat(keys)


def contest(ballots: Sequence[Ballot], rows: Ints) -> Contest:
    """`rows` says where the ballots' beams are among the logits, end to end."""
    starts, stops, counts, mask_rows = [], [], [], []
    masks, first, mask_count = [_no_masks(ballots[0].scorer.chain.bounds.vocab)], 0, 0
    for ballot in ballots:
        starts.append(ballot.demand.starts + first)
        stops.append(ballot.demand.stops + first)
        counts += [ballot.demand.count] * len(ballot.demand.pools)
        first += ballot.size
        if ballot.mask is None:
            mask_rows.append(np.full(ballot.size, -1))
        else:  # A mask of one row stands for all.
            masks.append(ballot.mask.words)
            mask_rows.append(mask_count + np.arange(ballot.size) % len(masks[-1]))
            mask_count += len(masks[-1])
    pools, beams = expand(np.concatenate(starts), np.concatenate(stops))
    normalize = np.repeat([int(b.scorer.normalize) for b in ballots], [b.size for b in ballots])
    return Contest(
        rows=rows[beams],
        sums=np.concatenate([ballot.demand.sums for ballot in ballots])[beams],
        normalize=normalize[beams],
        mask_rows=np.concatenate(mask_rows)[beams],
        masks=masks[1] if len(masks) == 2 else np.concatenate(masks),
        pool_bounds=offsets(np.bincount(pools)),
        counts=np.array(counts),
    )


def _row_by_row(rows: int, count: int, vocab: int) -> Contest:
    return Contest(
        rows=np.arange(rows),
        sums=np.zeros(rows, np.float32),
        normalize=np.full(rows, int(Normalize.NOTHING)),
        mask_rows=np.full(rows, -1),
        masks=_no_masks(vocab),
        pool_bounds=np.arange(rows + 1),
        counts=np.full(rows, count),
    )


def _no_masks(vocab: int) -> Array:
    return np.empty((0, -(-vocab // 32)), np.uint32)

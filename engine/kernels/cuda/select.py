"""The beam-search kernel on a GPU. It reads the logits once, and ranks blocks before tokens.

A pool's best `count` candidates lie in the `count` blocks whose own best rank highest. Blocks are
runs of consecutive indices, so a block's key needs only its best sum and its first index.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...arrays import Ints, expand
from ..interface import NO_CANDIDATE, Contest, Normalize
from ..transfer import upload

_BLOCK = 128  # tokens
_SCANNED = 32  # blocks to a program
_OPENED = 8
_RANKED = 512
_NOTHING, _LEGAL = tl.constexpr(Normalize.NOTHING.value), tl.constexpr(Normalize.LEGAL.value)


@dataclass(frozen=True)
class _Heat:
    """Pools of a like size, padded to one rectangle of block keys so that they share a top-k."""

    pools: Ints
    count: int
    start: int  # in the keys of all heats
    width: int

    @property
    def stop(self) -> int:
        return self.start + len(self.pools) * self.width


def select(logits: Tensor, contest: Contest) -> Tensor:
    size, vocab = len(contest.rows), logits.shape[1]
    blocks, scans = triton.cdiv(vocab, _BLOCK), triton.cdiv(vocab, _BLOCK * _SCANNED)
    heats = _heats(contest, blocks)
    ranks, places, order = _layout(contest, heats, blocks)
    integers = [contest.rows, contest.normalize, contest.mask_rows, ranks, places, order]
    integers += [contest.pool_bounds[heat.pools] for heat in heats]
    sums, masks, rows, normalize, mask_rows, row_ranks, row_places, wanted, *firsts = upload(
        [contest.sums, contest.masks.view(np.int32), *(a.astype(np.int64) for a in integers)],
        logits.device,
    )

    source = (logits, logits.stride(0), vocab, rows, masks, mask_rows)
    tops, parts = logits.new_empty(size, blocks), logits.new_empty(size, scans)
    _scan[(size, scans)](*source, normalize, tops, parts, _BLOCK, _SCANNED)
    totals = logits.new_empty(size)
    keys = torch.full((heats[-1].stop,), NO_CANDIDATE, device=logits.device)
    _rank_blocks[(size, triton.cdiv(blocks, _RANKED))](
        tops, parts, scans, vocab, normalize, sums, row_ranks, row_places, totals, keys,
        _BLOCK, _RANKED, max(128, triton.next_power_of_2(scans)),
    )  # fmt: skip

    winners = []
    for heat, first in zip(heats, firsts, strict=True):
        best = keys[heat.start : heat.stop].view(-1, heat.width).topk(heat.count, sorted=False)
        candidates = keys.new_empty(len(first), heat.count * _BLOCK)
        _open_blocks[(triton.cdiv(len(first) * heat.count, _OPENED),)](
            *source, totals, sums, first, best.values, len(first), heat.count, candidates,
            _BLOCK, _OPENED,
        )  # fmt: skip
        winners.append(candidates.topk(heat.count).values.flatten())
    return torch.cat(winners).index_select(0, wanted)


def _heats(contest: Contest, blocks: int) -> list[_Heat]:
    heights = np.diff(contest.pool_bounds)
    alike = defaultdict(list)  # to within a factor of four
    for pool, sizes in enumerate(zip(heights.tolist(), contest.counts.tolist(), strict=True)):
        alike[tuple(size.bit_length() // 2 for size in sizes)].append(pool)
    heats: list[_Heat] = []
    for pools in map(np.array, alike.values()):
        count = int(contest.counts[pools].max())
        width = max(int(heights[pools].max()) * blocks, count)
        heats.append(_Heat(pools, count, heats[-1].stop if heats else 0, width))
    return heats


def _layout(contest: Contest, heats: list[_Heat], blocks: int) -> tuple[Ints, Ints, Ints]:
    """Each row's rank in its pool, where its block keys go, and where each result comes from."""
    starts, results = np.empty((2, len(contest.counts)), np.int64)
    done = 0
    for heat in heats:
        starts[heat.pools] = heat.start + np.arange(len(heat.pools)) * heat.width
        results[heat.pools] = done + np.arange(len(heat.pools)) * heat.count
        done += len(heat.pools) * heat.count
    pools, ranks = expand(np.zeros_like(starts), np.diff(contest.pool_bounds))
    return ranks, starts[pools] + ranks * blocks, expand(results, results + contest.counts)[1]


@triton.jit
def _scan(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows: tl.tensor, masks: tl.tensor,
    mask_rows: tl.tensor, normalize: tl.tensor, tops: tl.tensor, parts: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Each block's best legal logit, and these blocks' part of the row's log-sum-exp."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(logits + tl.load(rows + row) * stride + token, token < vocab, float("-inf"))
    masked, mask_row = x, tl.load(mask_rows + row)
    if mask_row >= 0:
        masked = _mask(x, masks, mask_row, token, token < vocab, vocab)
    top = tl.max(tl.where(masked == masked, masked, float("-inf")), 1)
    tl.store(tops + row * tl.cdiv(vocab, BLOCK) + block, top, block * BLOCK < vocab)
    part = _log_sum_exp(tl.where(tl.load(normalize + row) == _LEGAL, masked, x))
    tl.store(parts + row * tl.num_programs(1) + tl.program_id(1), part)


@triton.jit(do_not_specialize=["scans", "vocab"])
def _rank_blocks(
    tops: tl.tensor, parts: tl.tensor, scans: tl.tensor, vocab: tl.tensor, normalize: tl.tensor,
    sums: tl.tensor, ranks: tl.tensor, places: tl.tensor, totals: tl.tensor, keys: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, SCANS: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's log-sum-exp, and each block's key."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)
    scan = tl.arange(0, SCANS)
    total = _log_sum_exp(tl.load(parts + row * scans + scan, scan < scans, float("-inf")))
    total = tl.where(tl.load(normalize + row) == _NOTHING, 0.0, total)
    tl.store(totals + row, total, tl.program_id(1) == 0)
    inside = block * BLOCK < vocab
    top = tl.load(tops + row * tl.cdiv(vocab, BLOCK) + block, inside, 0.0)
    key = _key(top - total + tl.load(sums + row), tl.load(ranks + row) * vocab + block * BLOCK)
    tl.store(keys + tl.load(places + row) + block, key, inside)


@triton.jit(do_not_specialize=["pools", "count"])
def _open_blocks(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows: tl.tensor, masks: tl.tensor,
    mask_rows: tl.tensor, totals: tl.tensor, sums: tl.tensor, firsts: tl.tensor, keys: tl.tensor,
    pools: tl.tensor, count: tl.tensor, candidates: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """The key of every token in the blocks whose `keys` [pools, count] are given."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    live, within = block < pools * count, tl.arange(0, BLOCK)[None, :]
    first = ~tl.load(keys + block, live, 0) & 0xFFFFFFFF
    real = first != 0xFFFFFFFF  # not padding
    row = tl.load(firsts + block // count, real, 0) + first // vocab
    token = first % vocab + within
    inside = real & (token < vocab)
    x = tl.load(logits + tl.load(rows + row, real, 0) * stride + token, inside, float("-inf"))
    mask_row = tl.load(mask_rows + row, real, -1)
    x = _mask(x, masks, mask_row, token, inside & (mask_row >= 0), vocab)
    scores = x - tl.load(totals + row, real, 0.0) + tl.load(sums + row, real, 0.0)
    key = _key(scores, tl.where(inside, first + within, 0xFFFFFFFF))
    tl.store(candidates + block * BLOCK + within, key, live)


@triton.jit
def _mask(
    x: tl.tensor, masks: tl.tensor, mask_row: tl.tensor, token: tl.tensor, inside: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:  # fmt: skip
    word = tl.load(masks + mask_row * tl.cdiv(vocab, 32) + (token >> 5), inside, -1)
    return tl.where((word >> (token & 31)) & 1 != 0, x, float("-inf"))


@triton.jit
def _log_sum_exp(x: tl.tensor) -> tl.tensor:
    top = tl.max(x)
    top = tl.where(top == float("-inf"), 0.0, top)
    return top + tl.log(tl.sum(tl.exp(x - top)))


@triton.jit
def _key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    score = tl.where(score == score, tl.minimum(score, 3.4028234663852886e38), float("-inf"))
    bits = score.to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | (~index & 0xFFFFFFFF)

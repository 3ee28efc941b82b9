"""The beam-search kernel on a GPU. It reads the logits once, and ranks blocks before tokens.

A group's best `count` candidates lie in the `count` blocks whose own best rank highest. Blocks are
runs of consecutive indices, so a block's key needs only its best sum and its first index.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ...arrays import Ints, expand
from ..interface import NO_CANDIDATE, Normalize, Selected, SelectionTable
from ..transfer import upload

_BLOCK = 128  # tokens
_SCANNED = 32  # blocks to a program
_OPENED = 8
_RANKED = 512
_NOTHING, _LEGAL = tl.constexpr(Normalize.NOTHING.value), tl.constexpr(Normalize.LEGAL.value)


@dataclass(frozen=True)
class _Bucket:
    """Groups of a like size, padded to one rectangle of block keys so that they share a top-k."""

    groups: Ints
    count: int
    start: int  # in the keys of all buckets
    width: int

    @property
    def stop(self) -> int:
        return self.start + len(self.groups) * self.width


def select(logits: Tensor, table: SelectionTable) -> Selected:
    size, vocab = len(table.rows), logits.shape[1]
    blocks, scans = triton.cdiv(vocab, _BLOCK), triton.cdiv(vocab, _BLOCK * _SCANNED)
    buckets = _buckets(table, blocks)
    ranks, places, order = _layout(table, buckets, blocks)
    # Lists are uploaded as they are, and become further masks on the device.
    is_listed, (owners, tokens) = table.list_starts >= 0, table.listed()
    owned = np.where(is_listed, len(table.masks) + is_listed.cumsum() - 1, table.mask_rows)
    words = owned[owners] * table.masks.shape[1] + (tokens >> 5)
    integers = [table.rows, table.normalize, owned, words, ranks, places, order]
    integers += [table.group_bounds[bucket.groups] for bucket in buckets]
    arrays = [table.sums, table.masks.view(np.int32), np.int32(1) << (tokens & 31)]
    sums, masks, bits, rows, normalize, mask_rows, bit_words, *rest = upload(
        [*arrays, *(array.astype(np.int64) for array in integers)], logits.device
    )
    row_ranks, row_places, wanted, *firsts = rest
    if listed := int(is_listed.sum()):
        masks = functional.pad(masks, (0, 0, 0, listed))
        masks.view(-1).index_add_(0, bit_words, bits)  # A row's tokens differ, so adding sets bits.

    source = (logits, logits.stride(0), vocab, rows, masks, mask_rows)
    tops, parts = logits.new_empty(size, blocks), logits.new_empty(size, scans)
    _scan[(size, scans)](*source, normalize, tops, parts, _BLOCK, _SCANNED)
    totals = logits.new_empty(size)
    keys = torch.full((buckets[-1].stop,), NO_CANDIDATE, device=logits.device)
    _rank_blocks[(size, triton.cdiv(blocks, _RANKED))](
        tops, parts, scans, vocab, normalize, sums, row_ranks, row_places, totals, keys,
        _BLOCK, _RANKED, max(128, triton.next_power_of_2(scans)),
    )  # fmt: skip

    winners = []
    for bucket, first in zip(buckets, firsts, strict=True):
        best = (
            keys[bucket.start : bucket.stop].view(-1, bucket.width).topk(bucket.count, sorted=False)
        )
        candidates = keys.new_empty(len(first), bucket.count * _BLOCK)
        _open_blocks[(triton.cdiv(len(first) * bucket.count, _OPENED),)](
            *source, totals, sums, first, best.values, len(first), bucket.count, candidates,
            _BLOCK, _OPENED,
        )  # fmt: skip
        winners.append(candidates.topk(bucket.count).values.flatten())
    return Selected(torch.cat(winners).index_select(0, wanted), totals)


def _buckets(table: SelectionTable, blocks: int) -> list[_Bucket]:
    heights = np.diff(table.group_bounds)
    alike = defaultdict(list)  # to within a factor of four
    for group, sizes in enumerate(zip(heights.tolist(), table.counts.tolist(), strict=True)):
        alike[tuple(size.bit_length() // 2 for size in sizes)].append(group)
    buckets: list[_Bucket] = []
    for groups in map(np.array, alike.values()):
        count = int(table.counts[groups].max())
        width = max(int(heights[groups].max()) * blocks, count)
        buckets.append(_Bucket(groups, count, buckets[-1].stop if buckets else 0, width))
    return buckets


def _layout(table: SelectionTable, buckets: list[_Bucket], blocks: int) -> tuple[Ints, Ints, Ints]:
    """Each row's rank in its group, where its block keys go, and where each result comes from."""
    starts, results = np.empty((2, len(table.counts)), np.int64)
    done = 0
    for bucket in buckets:
        starts[bucket.groups] = bucket.start + np.arange(len(bucket.groups)) * bucket.width
        results[bucket.groups] = done + np.arange(len(bucket.groups)) * bucket.count
        done += len(bucket.groups) * bucket.count
    groups, ranks = expand(np.zeros_like(starts), np.diff(table.group_bounds))
    return ranks, starts[groups] + ranks * blocks, expand(results, results + table.counts)[1]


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


@triton.jit(do_not_specialize=["groups", "count"])
def _open_blocks(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows: tl.tensor, masks: tl.tensor,
    mask_rows: tl.tensor, totals: tl.tensor, sums: tl.tensor, firsts: tl.tensor, keys: tl.tensor,
    groups: tl.tensor, count: tl.tensor, candidates: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """The key of every token in the blocks whose `keys` [groups, count] are given."""
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    live, within = block < groups * count, tl.arange(0, BLOCK)[None, :]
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

"""The beam-search kernel. Each row is read three times from the core's own cache: for its
maximum, for its log-sum-exp, and for the few candidates that beat the worst one kept so far.
"""

import math

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ...arrays import Array, offsets
from ..interface import NO_CANDIDATE, Contest, Normalize
from .jit import LANES, kernel, part
from .simd import at_least, exp, full, greatest, lane, load, maximum, total, where
from .threads import thread_count

_NOTHING, _LEGAL = int(Normalize.NOTHING), int(Normalize.LEGAL)
_LEAST = float(np.finfo(np.float32).min)
_ALL_LANES = (1 << LANES) - 1


def select(logits: Tensor, contest: Contest) -> Tensor:
    rows = np.array([contest.rows, contest.normalize, contest.mask_rows], np.int64)
    masks = np.ascontiguousarray(contest.masks).view(np.uint16)
    bounds, sums = contest.pool_bounds.astype(np.int64), contest.sums.astype(np.float32)
    places, threads = offsets(contest.counts), min(thread_count(), len(sums))
    heaps = np.full((threads, places[-1]), NO_CANDIDATE)
    _select(logits.contiguous().numpy(), rows, sums, masks, bounds, places, heaps)
    return torch.from_numpy(heaps[0])


@kernel
def _select(
    logits: Array,
    rows: Array,
    sums: Array,
    masks: Array,
    bounds: Array,
    places: Array,
    heaps: Array,
) -> None:
    """Each thread keeps a heap for each pool. The first thread's end up holding the answer."""
    threads, vocab = len(heaps), logits.shape[1]
    for thread in prange(threads):
        pool, number = 0, np.int64(thread)
        for entry in range(number, len(sums), threads):
            while entry >= bounds[pool + 1]:
                pool += 1
            row, normalize, mask_row = logits[rows[0, entry]], rows[1, entry], rows[2, entry]
            mask = masks[mask_row, : 0 if mask_row < 0 else masks.shape[1]]
            peak, shift = _measure(row, mask[: len(mask) if normalize == _LEGAL else 0], normalize)
            heap = heaps[number, places[pool] : places[pool + 1]]
            if (peak - shift) + sums[entry] >= _threshold(heap):
                _scan(row, mask, shift, sums[entry], (entry - bounds[pool]) * vocab, heap)
    for pool in range(len(places) - 1):
        best = heaps[0, places[pool] : places[pool + 1]]
        for other in range(1, threads):
            for key in heaps[other, places[pool] : places[pool + 1]]:
                if key > best[0]:
                    _replace_least(best, key)
        for size in range(len(best) - 1, 0, -1):  # heapsort
            key, best[size] = best[size], best[0]
            _replace_least(best[:size], key)


@part
def _legal(mask: Array, vocab: int, at: int) -> int:
    """Of the lanes from token `at` on. An empty mask allows all."""
    lanes = _ALL_LANES if at + LANES <= vocab else (1 << vocab - at) - 1
    return lanes & mask[at >> 4] if len(mask) else lanes


@part
def _measure(row: Array, mask: Array, normalize: int) -> tuple[np.float32, np.float32]:
    """The greatest of the legal values, and what normalising takes off each."""
    vocab, peaks = len(row), full(-np.inf)
    for at in range(0, vocab, LANES):
        lanes = _legal(mask, vocab, at)
        if lanes:
            peaks = maximum(where(lanes, load(row, at, vocab - at), -np.inf), peaks)
    peak = greatest(peaks)
    if normalize == _NOTHING:
        return peak, np.float32(0)
    mass = 0.0
    for start in range(0, vocab, 64 * LANES):  # In short runs, so that rounding does not add up.
        masses = full(0)
        for at in range(start, min(start + 64 * LANES, vocab), LANES):
            lanes = _legal(mask, vocab, at)
            if lanes:
                masses += where(lanes, exp(load(row, at, vocab - at) - peak), 0)
        mass += total(masses)
    return peak, np.float32(peak + math.log(mass))


@part
def _scan(row: Array, mask: Array, shift: float, before: float, first: int, heap: Array) -> None:
    vocab, threshold = len(row), _threshold(heap)
    for at in range(0, vocab, LANES):
        lanes = _legal(mask, vocab, at)
        if lanes:
            sums = (load(row, at, vocab - at) - shift) + before
            lanes &= at_least(sums, threshold)
            if lanes:
                for number in range(LANES):
                    if lanes >> number & 1:
                        high = _flip(np.int64(np.float32(lane(sums, number)).view(np.int32)))
                        key = high << 32 | (~(first + at + number) & 0xFFFFFFFF)
                        if key > heap[0]:
                            _replace_least(heap, key)
                threshold = _threshold(heap)


@part
def _flip(bits: np.int64) -> np.int64:
    """Between a float's bits and an integer that sorts as the float does."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@part
def _threshold(heap: Array) -> np.float32:
    """What a sum must reach to matter. It is finite, so that -inf never does."""
    return max(np.int32(_flip(heap[0] >> 32)).view(np.float32), np.float32(_LEAST))


@part
def _replace_least(heap: Array, key: int) -> None:
    at = 0
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and heap[child + 1] < heap[child]:
            child += 1
        if key <= heap[child]:
            break
        heap[at], at = heap[child], child
    heap[at] = key

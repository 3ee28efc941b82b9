"""The beam-search kernel. Each row is read three times from the core's own cache: for its
maximum, for its log-sum-exp, and for the few candidates that beat the worst one kept so far.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, offsets
from ...jit.decorators import compiled_without_gil, jit_helper, jit_inline
from ...jit.pointers import array_at
from ..interface import NO_CANDIDATE, Normalize, Selected, SelectionTable
from .primitives import LANES
from .simd import at_least, exp, full, greatest, lane, load, maximum, total, where
from .threads import on_threads, thread_count, threads_for

_NOTHING, _ALL, _LEGAL = int(Normalize.NOTHING), int(Normalize.ALL), int(Normalize.LEGAL)
_LEAST = float(np.finfo(np.float32).min)
_WORK = 24  # A logit takes about as long as this many multiply-adds.
_ALL_LANES = (1 << LANES) - 1


def select(logits: Tensor, table: SelectionTable) -> Selected:
    vocab, support = logits.shape[1], table.support
    columns = [table.rows, table.normalize, table.mask_rows, table.list_starts, table.list_stops]
    rows, width = np.full((7, len(table.rows)), -1), vocab
    rows[:5] = columns
    if support:
        rows[5:] = support.starts, support.stops
        width = int(np.where(support.starts < 0, vocab, support.stops - support.starts).mean())
    masks = np.ascontiguousarray(table.masks).view(np.uint16)
    legal = masks, table.lists, support.tokens if support else table.lists[:0]
    sums, totals = table.sums.astype(np.float32), np.empty(len(table.sums), np.float32)
    groups = table.group_bounds.astype(np.int64), offsets(table.counts)
    threads = threads_for(_WORK * len(sums) * width, min(thread_count(), len(sums)))
    heaps = np.full((threads, groups[1][-1]), NO_CANDIDATE)
    values = logits.contiguous().numpy(), np.empty((threads, vocab), np.float32)
    _select(heaps, groups[1], (*values, rows, sums, *legal, groups[0], totals))
    return Selected(torch.from_numpy(heaps[0]), torch.from_numpy(totals))


@compiled_without_gil
def _select(heaps: Array, places: Array, table: tuple[Array, ...]) -> None:
    """Finds each group's best keys with a heap per thread, and sorts them into `heaps[0]`."""
    threads = len(heaps)
    on_threads(_scan_rows, threads, (heaps, places, *table))
    for group in range(len(places) - 1):
        best = heaps[0, places[group] : places[group + 1]]
        for other in range(1, threads):
            for key in heaps[other, places[group] : places[group + 1]]:
                if key > best[0]:
                    _replace_least(best, key)
        sort_best_first(best)


@jit_helper
def sort_best_first(heap: Array) -> None:
    for size in range(len(heap) - 1, 0, -1):
        key, heap[size] = heap[size], heap[0]
        _replace_least(heap[:size], key)


@jit_helper
def _scan_rows(
    thread: int,
    heaps: Array,
    places: Array,  # [groups + 1] the bounds of each group's keys
    logits: Array,
    scratch: Array,  # [threads, vocab]: where a list's logits are gathered
    rows: Array,  # the table's integer columns, and then its support's
    sums: Array,
    masks: Array,
    lists: Array,
    support: Array,
    bounds: Array,  # [groups + 1] the bounds of each group's rows
    totals: Array,
) -> None:
    threads, vocab, group = len(heaps), logits.shape[1], 0
    no_mask = array_at(np.int64(0), (0,), np.uint16)
    for entry in range(thread, len(sums), threads):
        while entry >= bounds[group + 1]:
            group += 1
        row, normalize, mask_row = logits[rows[0, entry]], rows[1, entry], rows[2, entry]
        mask = masks[mask_row] if mask_row >= 0 else no_mask
        is_listed, tokens = rows[3, entry] >= 0, lists[rows[3, entry] : rows[4, entry]]
        is_gathered, gathered = is_listed, tokens  # the only logits to measure, if not all
        if normalize == _ALL:
            is_gathered, gathered = rows[5, entry] >= 0, support[rows[5, entry] : rows[6, entry]]
        measured, among = row, mask[: len(mask) if normalize == _LEGAL else 0]
        if is_gathered:
            measured = scratch[thread, : len(gathered)]
            for at, token in enumerate(gathered):
                measured[at] = row[token]
        peak, shift = _measure(measured, among, normalize)
        totals[entry] = shift
        heap = heaps[thread, places[group] : places[group + 1]]
        first = (entry - bounds[group]) * vocab
        if not (peak - shift) + sums[entry] >= least_kept(heap):
            continue
        if is_listed:
            _scan_list(row, tokens, shift, sums[entry], first, heap)
        else:
            _scan(row, mask, shift, sums[entry], first, heap)


@jit_inline
def _scan_list(
    row: Array, tokens: Array, shift: float, before: float, first: int, heap: Array
) -> None:
    threshold = least_kept(heap)
    for token in tokens:
        value = (row[token] - shift) + before
        if value >= threshold:
            offer(heap, value, first + token)
            threshold = least_kept(heap)


@jit_inline
def offer(heap: Array, value: float, index: int) -> None:
    """Keeps a candidate's key, if it is among the best. A heap begins full of `NO_CANDIDATE`."""
    key = _flip(np.int64(np.float32(value).view(np.int32))) << 32 | (~index & 0xFFFFFFFF)
    if key > heap[0]:
        _replace_least(heap, key)


@jit_inline
def _legal(mask: Array, vocab: int, at: int) -> int:
    """Returns a bit for each legal token in the vector at `at`. An empty mask allows all."""
    lanes = _ALL_LANES if at + LANES <= vocab else (1 << vocab - at) - 1
    return lanes & mask[at >> 4] if len(mask) else lanes


@jit_inline
def _measure(row: Array, mask: Array, normalize: int) -> tuple[np.float32, np.float32]:
    """Returns the greatest legal logit, and the log-sum-exp to subtract (0 if not normalizing)."""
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


@jit_inline
def _scan(row: Array, mask: Array, shift: float, before: float, first: int, heap: Array) -> None:
    vocab, threshold = len(row), least_kept(heap)
    for at in range(0, vocab, LANES):
        lanes = _legal(mask, vocab, at)
        if lanes:
            sums = (load(row, at, vocab - at) - shift) + before
            lanes &= at_least(sums, threshold)
            if lanes:
                for number in range(LANES):
                    if lanes >> number & 1:
                        offer(heap, lane(sums, number), first + at + number)
                threshold = least_kept(heap)


@jit_inline
def _flip(bits: np.int64) -> np.int64:
    """Converts a float's bits to an integer that sorts as the float does, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@jit_inline
def least_kept(heap: Array) -> np.float32:
    """Returns the least sum that can enter the heap. It is finite, so -inf never enters."""
    return max(np.int32(_flip(heap[0] >> 32)).view(np.float32), np.float32(_LEAST))


@jit_inline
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

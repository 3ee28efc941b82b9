"""Tree attention, reading the cache in place.

First the shared part: up to 48 queries (beams x grouped heads) stand in the lanes of three
vectors, and each key is read once for all of them. Then each query alone takes up those sums and
goes on through its private slots. A segment with too few queries for the lanes skips the first
stage, and walks its shared slots in the second.
"""

import numpy as np
from numba import prange

from ...arrays import Array
from .jit import LANES, kernel, part
from .simd import (
    Vector,
    at_least,
    copy_word,
    exp,
    full,
    greatest,
    load,
    maximum,
    prefetch,
    store,
    store_two_rows,
    total,
    where,
)
from .tile import tiler

QUERIES = 3 * LANES
POSITION, VISIBLE, DEPTH, PRIVATE_START, SHARED_START, IS_TILED = range(6)  # columns of `sight`
_KEYS = 64  # in a block
_ROWS = 8
_FLOOR = -1e30  # A running maximum starts here, since -inf - -inf is NaN.
_tile = tiler([(_ROWS, used) for used in (1, 2, 3)], vectors=3, prefetches=False)

Scoring = tuple[float, int, float, Array]  # as `interface.Scoring`; an absent bias is empty


@kernel
def attend(
    query: Array,  # [tokens, heads, dim]
    cache: Array,
    sight: Array,  # [tokens, 6]
    shared: Array,
    private: Array,
    tiles: Array,  # [n, 2]: runs of one segment's queries, numbered token * group + head in group
    scale: float,
    window: int,
    softcap: float,
    bias: Array,
    partial: Array,  # scratch [tokens, heads, splits, dim + 2]: sums, their maximum and their mass
    out: Array,  # [tokens, heads * dim]
    threads: int,
) -> None:
    tokens, heads, dim = query.shape
    kv_heads, splits, padded = cache.shape[1], partial.shape[2], -(-dim // LANES) * LANES
    if len(tiles):
        for thread in prange(threads):
            operands = (
                np.empty((padded, QUERIES), cache.dtype),
                np.empty((_KEYS, padded), cache.dtype),
                np.empty((_KEYS, padded), cache.dtype),
                np.empty((_KEYS, QUERIES), cache.dtype),
            )
            sums = (
                np.empty((max(_KEYS, padded), QUERIES), np.float32),
                np.empty((padded, QUERIES), np.float32),
                np.empty((5, QUERIES), np.float32),
            )
            for task in range(np.int64(thread), len(tiles) * kv_heads * splits, threads):
                rest, split = divmod(task, splits)
                tile, head = divmod(rest, kv_heads)
                scoring = scale, window, softcap, bias
                _attend_shared(
                    query,
                    cache,
                    sight,
                    shared,
                    tiles[tile],
                    head,
                    split,
                    scoring,
                    operands,
                    sums,
                    partial,
                )
    for thread in prange(threads):
        scores, slots = np.empty(LANES, np.float32), np.empty(LANES, np.int64)
        count, number = tokens * heads, np.int64(thread)
        for item in range(count * number // threads, count * (number + 1) // threads):
            token, head = divmod(item, heads)
            mixed = out[token, head * dim : (head + 1) * dim]
            _attend_alone(
                query[token, head],
                cache,
                sight[token],
                shared,
                private,
                head,
                head // (heads // kv_heads),
                (scale, window, softcap, bias),
                partial[token, head],
                scores,
                slots,
                mixed,
            )


@part
def _attend_shared(
    query: Array,
    cache: Array,
    sight: Array,
    shared: Array,
    tile: Array,
    kv_head: int,
    split: int,
    scoring: Scoring,
    operands: tuple[Array, Array, Array, Array],
    sums: tuple[Array, Array, Array],
    partial: Array,
) -> None:
    (queries, keys, values, weights), (products, mixed, lanes) = operands, sums
    lows, highs, peaks, masses, fades = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4]
    scale, window, softcap, bias = scoring
    dim, padded, per_word = query.shape[2], len(mixed), 4 // cache.itemsize
    group, count, words = query.shape[1] // cache.shape[1], tile[1] - tile[0], padded // per_word
    width = -(-count // LANES) * LANES

    # Each query goes down a lane, and sees the keys from its low to its high.
    begin, end, latest_low, earliest_high = 1 << 30, 0, 0, 1 << 30
    for column in range(width):
        token, head = divmod(tile[0] + min(column, count - 1), group)
        low = max(0, sight[token, POSITION] - window + 1) if window else 0
        high = sight[token, VISIBLE]
        lows[column], highs[column], peaks[column], masses[column] = low, high, _FLOOR, 0
        begin, latest_low = min(begin, low), max(latest_low, low)
        end, earliest_high = max(end, high), min(earliest_high, high)
        for at in range(0, padded, LANES):
            store(keys, (0, at), load(query, (token, kv_head * group + head, at), dim - at))
        for row in range(0, padded, per_word):
            copy_word(keys, (0, row), queries, (row, column * per_word))
    for row in range(padded):
        for at in range(0, width, LANES):
            store(mixed, (row, at), 0)

    slots, splits = shared[sight[tile[0] // group, SHARED_START] :], partial.shape[2]
    share = max(0, -(-(end - begin) // splits))
    stop = min(end, begin + share * (split + 1))
    for start in range(begin + share * split, stop, _KEYS):
        size = min(_KEYS, stop - start)
        rows = -(-size // _ROWS) * _ROWS
        _gather(cache, kv_head, slots[start:stop], rows, keys, values)
        for row in range(0, rows, _ROWS):
            _tile(
                width // LANES - 1,
                products,
                (row, 0),
                keys,
                (row, 0),
                words,
                1,
                queries,
                (0, 0),
                words,
            )
        is_ragged = start < latest_low or start + size > earliest_high
        for at in range(0, width, LANES):
            peak = before = load(peaks, at)
            for row in range(size):
                scores = _capped(load(products, (row, at)) * scale, softcap)
                if len(bias):
                    for column in range(LANES):
                        token, head = divmod(tile[0] + min(at + column, count - 1), group)
                        distance = start + row - sight[token, POSITION]
                        fades[column + at] = _bias(bias, kv_head * group + head, distance)
                    scores += load(fades, at)
                if is_ragged:
                    seen = at_least(start + row, load(lows, at))
                    scores = where(
                        seen & at_least(load(highs, at), start + row + 1), scores, -np.inf
                    )
                store(products, (row, at), scores)
                peak = maximum(scores, peak)
            if size % 2:
                store(products, (size, at), -np.inf)
            fade, mass = exp(before - peak), full(0)
            for row in range(0, size, 2):
                first = exp(load(products, (row, at)) - peak)
                second = exp(load(products, (row + 1, at)) - peak)
                store_two_rows(weights, (row, at), first, second)
                mass += first + second
            store(masses, at, load(masses, at) * fade + mass)
            store(peaks, at, peak)
            store(fades, at, fade)
        depth = -(-size // per_word)
        for row in range(0, padded, _ROWS):
            _tile(
                width // LANES - 1,
                products,
                (row, 0),
                values,
                (0, row * per_word),
                1,
                padded,
                weights,
                (0, 0),
                depth,
            )
        for at in range(0, width, LANES):
            fade = load(fades, at)
            for row in range(padded):
                store(mixed, (row, at), load(mixed, (row, at)) * fade + load(products, (row, at)))

    for column in range(count):
        token, head = divmod(tile[0] + column, group)
        result = partial[token, kv_head * group + head, split]
        for row in range(dim):
            result[row] = mixed[row, column]
        result[dim], result[dim + 1] = peaks[column], masses[column]


@part
def _gather(cache: Array, head: int, slots: Array, rows: int, keys: Array, values: Array) -> None:
    """Copies a block, and asks for the next. Rows past the last slot repeat it."""
    dim, last = cache.shape[3], len(slots) - 1
    for row in range(0, rows, 2):
        first, second = slots[min(row, last)], slots[min(row + 1, last)]
        for at in range(0, dim, LANES):
            store(keys, (row, at), load(cache, (0, head, first, at), dim - at))
            store(keys, (row + 1, at), load(cache, (0, head, second, at), dim - at))
            pair = (
                load(cache, (1, head, first, at), dim - at),
                load(cache, (1, head, second, at), dim - at),
            )
            store_two_rows(values, (row, at), pair[0], pair[1])
    for row in range(_KEYS, min(2 * _KEYS, len(slots))):
        _prefetch_slot(cache, head, slots[row])


@part
def _prefetch_slot(cache: Array, head: int, slot: int) -> None:
    for at in range(0, cache.shape[3], 64 // cache.itemsize):
        prefetch(cache, (0, head, slot, at))
        prefetch(cache, (1, head, slot, at))


@part
def _attend_alone(
    query: Array,
    cache: Array,
    sight: Array,
    shared: Array,
    private: Array,
    head: int,
    kv_head: int,
    scoring: Scoring,
    partial: Array,
    scores: Array,
    slots: Array,
    out: Array,
) -> None:
    scale, window, softcap, bias = scoring
    dim, position, visible = len(query), sight[POSITION], sight[VISIBLE]
    splits = len(partial) if sight[IS_TILED] else 0
    peak, mass = np.float32(_FLOOR), np.float32(0)
    for split in range(splits):
        peak = max(peak, partial[split, dim])
    for at in range(0, dim, LANES):
        store(out, at, 0, dim - at)
    for split in range(splits):
        fade = exp(full(partial[split, dim] - peak))
        mass += greatest(fade) * partial[split, dim + 1]
        for at in range(0, dim, LANES):
            store(
                out,
                at,
                load(out, at, dim - at) + load(partial, (split, at), dim - at) * fade,
                dim - at,
            )

    begin = max(visible if splits else 0, position - window + 1 if window else 0)
    end = visible + sight[DEPTH]
    for start in range(begin, end, LANES):
        size = min(LANES, end - start)
        for key in range(size):
            if start + key < visible:
                slots[key] = shared[sight[SHARED_START] + start + key]
            else:
                slots[key] = private[sight[PRIVATE_START] + start + key - visible]
            _prefetch_slot(cache, kv_head, slots[key])
        for key in range(size):
            products = full(0)
            for at in range(0, dim, LANES):
                products += load(query, at, dim - at) * load(
                    cache, (0, kv_head, slots[key], at), dim - at
                )
            scores[key] = total(products)
        weights = _capped(load(scores, 0) * scale, softcap)
        if len(bias):
            for key in range(size):
                scores[key] = _bias(bias, head, start + key - position)
            weights += load(scores, 0)
        weights = where((1 << size) - 1, weights, -np.inf)
        before, peak = peak, max(peak, greatest(weights))
        fade, weights = exp(full(before - peak)), exp(weights - peak)
        mass = mass * greatest(fade) + total(weights)
        store(scores, 0, weights)
        for at in range(0, dim, LANES):
            mixed = load(out, at, dim - at) * fade
            for key in range(size):
                mixed += load(cache, (1, kv_head, slots[key], at), dim - at) * scores[key]
            store(out, at, mixed, dim - at)
    for at in range(0, dim, LANES):
        store(out, at, load(out, at, dim - at) * (1 / mass), dim - at)


@part
def _capped(scores: Vector, softcap: float) -> Vector:
    """softcap * tanh(scores / softcap), if there is a cap."""
    if not softcap:
        return scores
    return 2 * softcap / (1 + exp(0 - maximum(-80, scores * (2 / softcap)))) - softcap


@part
def _bias(bias: Array, head: int, distance: int) -> float:
    reach = bias.shape[1] // 2
    return bias[head, reach + min(max(distance, -reach), reach)]  # type: ignore[no-any-return]

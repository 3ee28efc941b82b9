"""Tree attention, reading the cache in place.

First the shared part: up to 48 queries (beams x grouped heads) stand in the lanes of three
vectors, and each key is read once for all of them. Then each token takes up those sums and goes on
through its private slots. A segment with too few queries for the lanes skips the first stage, and
walks its shared slots in the second.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from ...arrays import Array
from .jit import LANES, kernel, part, scratch
from .simd import (
    Vector,
    at_least,
    copy_word,
    exp,
    full,
    greatest,
    lane,
    load,
    maximum,
    prefetch,
    store,
    store_two_rows,
    total,
    where,
)
from .tile import HAS_AVX512, tiler

QUERIES = 3 * LANES
POSITION, VISIBLE, DEPTH, PRIVATE_START, SHARED_START, IS_TILED = range(6)  # columns of `sight`
_KEYS = 64  # in a block
_MIXED = 6 if HAS_AVX512 else 4  # queries in a tile of `_mix`; it divides QUERIES
_FLOOR = -1e30  # A running maximum starts here, since -inf - -inf is NaN.
_score = tiler([(8, n) for n in (1, 2, 3)])  # keys x queries
_mix = tiler([(_MIXED, n) for n in (1, 2, 3, 4)], transposed=True)  # queries x dimensions


class _Pass(NamedTuple):
    query: Array  # [tokens, heads, dim]
    cache: Array
    sight: Array  # [tokens, 6]
    shared: Array
    private: Array
    scale: np.float32
    window: int
    softcap: np.float32
    bias: Array  # or empty
    # The running softmax of each split of the shared keys.
    mixed: Array  # [tokens, heads, splits, dim rounded up to LANES]
    moments: Array  # [tokens, heads, splits, 2]: the greatest score, and the mass under it


# `sight`, `shared`, `private`, `mixed` and `moments`, and then the tiles, [n, 2]: runs of one
# segment's queries, which are numbered token * group + head in group.
Plan = tuple[Array, Array, Array, Array, Array, Array]
Scores = tuple[float, int, float, Array]  # as in `Scoring`


@kernel
def attend(
    query: Array, cache: Array, plan: Plan, scoring: Scores, out: Array, threads: int
) -> None:
    sight, shared, private, mixed, moments, tiles = plan
    scale, softcap = np.float32(scoring[0]), np.float32(scoring[2])
    window, bias = scoring[1], scoring[3]
    kv_heads, splits, padded = cache.shape[1], mixed.shape[2], mixed.shape[3]
    per_word, group = 4 // cache.itemsize, query.shape[1] // kv_heads
    if len(tiles):
        for thread in prange(threads):
            this = _Pass(
                query, cache, sight, shared, private, scale, window, softcap, bias, mixed, moments
            )
            queries = scratch(padded // per_word, QUERIES * per_word, cache.dtype)
            keys = scratch(_KEYS, padded, cache.dtype)
            values = scratch(_KEYS // per_word, padded * per_word, cache.dtype)
            weights = scratch(_KEYS // per_word, QUERIES * per_word, cache.dtype)
            scores, lanes = scratch(_KEYS, QUERIES, np.float32), scratch(5, QUERIES, np.float32)
            sums, owners = scratch(_MIXED, 64, np.float32), scratch(2, QUERIES, np.int64)
            for task in range(np.int64(thread), len(tiles) * kv_heads * splits, threads):
                tile, head = divmod(task // splits, kv_heads)
                next_tile, next_head = divmod((task + threads) // splits, kv_heads)
                if next_tile < len(tiles) and splits == 1:
                    token = sight[tiles[next_tile, 0] // group]
                    next_slots = shared[token[SHARED_START] :][: min(token[VISIBLE], _KEYS)]
                    _fetch(cache, next_head, next_slots)
                first, count = tiles[tile, 0], tiles[tile, 1] - tiles[tile, 0]
                operands = queries, keys, values, weights, scores, sums, lanes, owners
                _attend_shared(this, first, count, head, task % splits, operands)
    for thread in prange(threads):
        this = _Pass(
            query, cache, sight, shared, private, scale, window, softcap, bias, mixed, moments
        )
        own, slots = scratch(2 * group, LANES, np.float32), np.empty(LANES, np.int32)
        items, number = len(query) * kv_heads, np.int64(thread)
        for item in range(items * number // threads, items * (number + 1) // threads):
            at, head = divmod(item, kv_heads)
            if at + 1 < len(query):
                start, depth = sight[at + 1, PRIVATE_START], sight[at + 1, DEPTH]
                _fetch(cache, head, private[start : start + min(depth, _KEYS)])
            _attend_private(this, at, head, own, slots, out)


@part
def _attend_shared(
    this: _Pass, first: int, count: int, kv_head: int, split: int, operands: tuple[Array, ...]
) -> None:
    queries, keys, values, weights, scores, sums, lanes, owners = operands
    lows, highs, peaks, masses, fades = lanes[0], lanes[1], lanes[2], lanes[3], lanes[4]
    query, cache, sight, mixed = this.query, this.cache, this.sight, this.mixed
    dim, padded, per_word = query.shape[2], keys.shape[1], 4 // cache.itemsize
    group, words, vectors = query.shape[1] // cache.shape[1], len(queries), -(-count // LANES)

    # Each query goes down a lane, and sees the keys from its low to its high.
    tokens, heads = owners[0], owners[1]
    begin, end, latest_low, earliest_high = 1 << 30, 0, 0, 1 << 30
    for column in range(vectors * LANES):
        token, head = divmod(first + min(column, count - 1), group)
        head += kv_head * group
        low = max(0, sight[token, POSITION] - this.window + 1) if this.window else 0
        high = sight[token, VISIBLE]
        lows[column], highs[column], peaks[column], masses[column] = low, high, _FLOOR, 0
        tokens[column], heads[column] = token, head
        begin, latest_low = min(begin, low), max(latest_low, low)
        end, earliest_high = max(end, high), min(earliest_high, high)
        for at in range(0, padded, LANES):
            store(keys, (column, at), load(query, (token, head, at), dim - at) * this.scale)
            store(mixed, (token, head, split, at), 0)
    for word in range(words):
        for column in range(vectors * LANES):
            copy_word(keys, (column, word * per_word), queries, (word, column * per_word))

    slots = this.shared[sight[first // group, SHARED_START] :]
    share = max(0, -(-(end - begin) // mixed.shape[2]))
    stop = min(end, begin + share * (split + 1))
    for start in range(begin + share * split, stop, _KEYS):
        size = min(_KEYS, stop - start)
        _gather(cache, kv_head, slots[start : start + size], keys, values)
        _fetch(cache, kv_head, slots[start + size : min(start + 2 * _KEYS, stop)])
        for row in range(0, size, 8):
            _score(vectors - 1, scores[row:], keys[row:], queries)
        if this.softcap or len(this.bias):
            _adjust(this, scores[:size], start, tokens[:count], heads)
        is_ragged = start < latest_low or start + size > earliest_high
        for at in range(0, vectors * LANES, LANES):
            for row in range(size if is_ragged else 0):
                key = start + row
                seen = at_least(key, load(lows, at)) & ~at_least(key, load(highs, at))
                store(scores, (row, at), where(seen, load(scores, (row, at)), -np.inf))
            _weigh(scores, size, at, weights, peaks, masses, fades)
        depth = -(-size // per_word)
        for row in range(0, count, _MIXED):
            for at in range(0, padded, 64):
                width = min(64, padded - at)
                columns = values[:depth, at * per_word :]
                _mix(width // LANES - 1, sums, weights[:, row * per_word :], columns)
                for column in range(row, min(row + _MIXED, count)):
                    token, head, fade = tokens[column], heads[column], fades[column]
                    for step in range(0, width, LANES):
                        place = token, head, split, at + step
                        new = load(sums, (column - row, step))
                        store(mixed, place, load(mixed, place) * fade + new)
    for column in range(count):
        moments = this.moments[tokens[column], heads[column], split]
        moments[0], moments[1] = peaks[column], masses[column]


@part
def _gather(cache: Array, head: int, slots: Array, keys: Array, values: Array) -> None:
    """Copies a block of the cache, whose last slot may be repeated, into the layout of `tile`."""
    dim = cache.shape[3]
    for row in range(0, len(slots), 2):
        first, second = slots[row], slots[min(row + 1, len(slots) - 1)]
        for at in range(0, dim, LANES):
            store(keys, (row, at), load(cache, (0, head, first, at), dim - at))
            store(keys, (row + 1, at), load(cache, (0, head, second, at), dim - at))
            upper = load(cache, (1, head, first, at), dim - at)
            store_two_rows(values, (row, at), upper, load(cache, (1, head, second, at), dim - at))


@part
def _fetch(cache: Array, head: int, slots: Array) -> None:
    for slot in slots:
        for at in range(0, cache.shape[3], 64 // cache.itemsize):
            prefetch(cache, (0, head, slot, at))
            prefetch(cache, (1, head, slot, at))


@part
def _adjust(this: _Pass, scores: Array, start: int, tokens: Array, heads: Array) -> None:
    for row in range(len(scores)):
        for at in range(0, len(tokens), LANES):
            store(scores, (row, at), _capped(load(scores, (row, at)), this.softcap))
        for column in range(len(tokens) if len(this.bias) else 0):
            distance = start + row - this.sight[tokens[column], POSITION]
            scores[row, column] += _bias(this.bias, heads[column], distance)


@part
def _weigh(
    scores: Array, size: int, at: int, weights: Array, peaks: Array, masses: Array, fades: Array
) -> None:
    """One block of the running softmax, for the queries in the lanes from `at` on."""
    if size % 2:
        store(scores, (size, at), -np.inf)
    peak = other = before = load(peaks, at)
    for row in range(0, size, 2):
        peak = maximum(load(scores, (row, at)), peak)
        other = maximum(load(scores, (row + 1, at)), other)
    peak, mass = maximum(peak, other), full(0)
    for row in range(0, size, 2):
        upper, lower = exp(load(scores, (row, at)) - peak), exp(load(scores, (row + 1, at)) - peak)
        store_two_rows(weights, (row, at), upper, lower)
        mass += upper + lower
    store(fades, at, exp(before - peak))
    store(masses, at, load(masses, at) * load(fades, at) + mass)
    store(peaks, at, peak)


@part
def _attend_private(
    this: _Pass, token: int, kv_head: int, own: Array, slots: Array, out: Array
) -> None:
    """Each stage goes through all the heads of the group, so that their latencies overlap."""
    query, cache, mixed, moments = this.query, this.cache, this.mixed, this.moments
    sight = this.sight[token]
    dim, group, position, visible = query.shape[2], len(own) // 2, sight[POSITION], sight[VISIBLE]
    heads = range(kv_head * group, (kv_head + 1) * group)
    for head in heads:
        _merge_splits(mixed[token, head], moments[token, head], sight[IS_TILED])

    begin = max(visible if sight[IS_TILED] else 0, position - this.window + 1 if this.window else 0)
    for start in range(begin, visible + sight[DEPTH], LANES):
        size = min(LANES, visible + sight[DEPTH] - start)
        for key in range(size):
            if start + key < visible:
                slots[key] = this.shared[sight[SHARED_START] + start + key]
            else:
                slots[key] = this.private[sight[PRIVATE_START] + start + key - visible]
        if start + LANES < visible:
            _fetch(cache, kv_head, this.shared[sight[SHARED_START] + start + LANES :][:LANES])
        for row, head in enumerate(heads):
            for key in range(size):
                products, slot = full(0), slots[key]
                for at in range(0, dim, LANES):
                    stored = load(cache, (0, kv_head, slot, at), dim - at)
                    products += load(query, (token, head, at), dim - at) * stored
                own[row, key] = total(products)
            for key in range(size if len(this.bias) else 0):
                own[group + row, key] = _bias(this.bias, head, start + key - position)
        for row, head in enumerate(heads):
            scores = _capped(load(own, (row, 0)) * this.scale, this.softcap)
            if len(this.bias):
                scores += load(own, (group + row, 0))
            scores, moment = where((1 << size) - 1, scores, -np.inf), moments[token, head, 0]
            peak = max(moment[0], greatest(scores))
            fade, weights = lane(exp(moment[0] - peak), 0), exp(scores - peak)
            moment[0], moment[1] = peak, moment[1] * fade + total(weights)
            own[group + row, 0] = fade
            store(own, (row, 0), weights)
        for row, head in enumerate(heads):
            for at in range(0, dim, LANES):
                sums = load(mixed, (token, head, 0, at)) * own[group + row, 0]
                for key in range(size):
                    sums += load(cache, (1, kv_head, slots[key], at), dim - at) * own[row, key]
                store(mixed, (token, head, 0, at), sums)
    for head in heads:
        share = np.float32(1) / moments[token, head, 0, 1]
        for at in range(0, dim, LANES):
            result = load(mixed, (token, head, 0, at)) * share
            store(out, (token, head * dim + at), result, dim - at)


@part
def _merge_splits(mixed: Array, moments: Array, is_tiled: int) -> None:
    """Into the first split, by log-sum-exp."""
    if not is_tiled:
        moments[0, 0], moments[0, 1] = _FLOOR, 0
        for at in range(0, mixed.shape[1], LANES):
            store(mixed, (0, at), 0)
    for split in range(1, len(mixed) if is_tiled else 1):
        peak = max(moments[0, 0], moments[split, 0])
        old, new = exp(moments[0, 0] - peak), exp(moments[split, 0] - peak)
        moments[0, 0], moments[0, 1] = peak, lane(old * moments[0, 1] + new * moments[split, 1], 0)
        for at in range(0, mixed.shape[1], LANES):
            store(mixed, (0, at), load(mixed, (0, at)) * old + load(mixed, (split, at)) * new)


@part
def _capped(scores: Vector, softcap: float) -> Vector:
    """softcap * tanh(scores / softcap), if there is a cap."""
    if not softcap:
        return scores
    return 2 * softcap / (1 + exp(0 - maximum(-80, scores * (2 / softcap)))) - softcap


@part
def _bias(bias: Array, head: int, distance: int) -> np.float32:
    reach = bias.shape[1] // 2
    return np.float32(bias[head, reach + min(max(distance, -reach), reach)])

"""Tree attention, by a running softmax over blocks of keys.

The unit of work is one key-value head of a tile, which is a run of one segment's tokens. Its rows
are those tokens' queries: tokens x the heads in a group. They all read the segment's shared keys,
so that part is two dense multiplies. Then each token walks through its private slots, in place. A
tile with too few rows or keys to pay for a multiply walks through its shared slots as well.
"""

import math
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...jit.decorators import jit_inline
from ...jit.pointers import array_at
from .primitives import ANY, LANES, int32s
from .records import Record
from .simd import (
    Vector,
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
    transpose,
    where,
)
from .tile import ROWS, tiler

TILE_ROWS = 128  # the most query rows in a tile, unless one token alone has more
_KEYS = 4 * LANES  # keys in a block
_LEAST_ROWS, _LEAST_KEYS = 4, 8  # Smaller tiles do not use the dense multiply.
_FLOOR = -1e30  # A running maximum starts here, since -inf - -inf is NaN.
_TOKEN, _HEAD, _POSITION, _LOW, _HIGH = range(5)  # A row sees the shared keys from low to high.
_SLABS = 12  # equal parts of the scratch memory, one for each array of `_Tile`
_multiply = tiler([(ROWS, vectors) for vectors in (1, 2, 3, 4)])


class _Tile(NamedTuple):
    """A thread's scratch memory. `dim` is rounded up to whole vectors."""

    rows: Array  # [rows, 5]
    # The running softmax.
    sums: Array  # [rows, dim] the weighted sum of values
    masses: Array  # [rows, LANES] the lanes add up to the sum of the softmax weights
    peaks: Array  # [rows] the greatest score, whose weight is 1
    # The multiplies' operands, in the cache's type and the layout of `tile`.
    queries: Array  # [rows, dim]
    gathered: Array  # [_KEYS, dim] keys, before they are transposed
    keys: Array  # [dim, _KEYS]
    values: Array  # [_KEYS, dim]
    weights: Array  # [ROWS, _KEYS]
    products: Array  # float32 [ROWS, _KEYS]
    fades: Array  # [ROWS]
    slots: Array  # [_KEYS] the cache slots that `_walk` reads


@jit_inline
def _slab_bytes(group: int, dim: int) -> int:
    return (max(TILE_ROWS, group) + ROWS) * -(-dim // LANES) * LANES * 4


def scratch_bytes(group: int, dim: int) -> int:
    return _SLABS * _slab_bytes(group, dim)


@jit_inline
def attend(
    op: Record, batch: Record, x: Array, cache: Array, task: int, tasks: int, memory: int
) -> None:
    """Overwrites the queries `x` with the attention output, or writes each split's partials."""
    kv_heads, dim, splits = cache.shape[1], cache.shape[3], batch.splits
    heads = x.shape[1] // dim
    group, padded, per_word = heads // kv_heads, -(-dim // LANES) * LANES, 4 // cache.itemsize
    slab, kind = _slab_bytes(group, dim), cache.dtype
    tile = _Tile(
        array_at(memory, (ANY, 5), np.int64),
        array_at(memory + slab, (ANY, padded), np.float32),
        array_at(memory + 2 * slab, (ANY, LANES), np.float32),
        array_at(memory + 3 * slab, (ANY,), np.float32),
        array_at(memory + 4 * slab, (ANY, padded), kind),
        array_at(memory + 5 * slab, (_KEYS, padded), kind),
        array_at(memory + 6 * slab, (padded // per_word, _KEYS * per_word), kind),
        array_at(memory + 7 * slab, (_KEYS // per_word, padded * per_word), kind),
        array_at(memory + 8 * slab, (ROWS, _KEYS), kind),
        array_at(memory + 9 * slab, (ROWS, _KEYS), np.float32),
        array_at(memory + 10 * slab, (ROWS,), np.float32),
        array_at(memory + 11 * slab, (_KEYS,), np.int32),
    )
    positions, visible = int32s(batch.positions), int32s(batch.visible)
    token_bounds, tile_bounds = int32s(batch.token_bounds), int32s(batch.tile_bounds)
    depth, private_start = int32s(batch.depth), int32s(batch.private_start)
    partials = array_at(batch.partials, (ANY, heads, splits, dim + 1), np.float32)

    items, segment = batch.tiles * kv_heads * splits, 0
    for item in range(items * task // tasks, items * (task + 1) // tasks):
        number, kv_head, split = (
            item // splits // kv_heads,
            item // splits % kv_heads,
            item % splits,
        )
        while number >= tile_bounds[segment + 1]:
            segment += 1
        number, tiles = (
            number - tile_bounds[segment],
            tile_bounds[segment + 1] - tile_bounds[segment],
        )
        tokens = token_bounds[segment + 1] - token_bounds[segment]
        first = token_bounds[segment] + tokens * number // tiles
        last = token_bounds[segment] + tokens * (number + 1) // tiles
        shared = batch.shared + 4 * int32s(batch.shared_bounds)[segment]

        count, begin, end = 0, ANY, 0
        for token in range(first, last):
            low = max(0, positions[token] - op.window + 1) if op.window else 0
            begin, end = min(begin, low), max(end, visible[token])
            for head in range(kv_head * group, (kv_head + 1) * group):
                tile.rows[count, _TOKEN], tile.rows[count, _HEAD] = token, head
                tile.rows[count, _POSITION] = positions[token]
                tile.rows[count, _LOW], tile.rows[count, _HIGH] = low, visible[token]
                tile.peaks[count] = _FLOOR
                store(tile.masses, (count, 0), 0)
                for at in range(0, padded, LANES):
                    store(tile.sums, (count, at), 0)
                count += 1
        keys = max(0, end - begin)
        begin, end = begin + keys * split // splits, begin + keys * (split + 1) // splits

        is_dense = count >= _LEAST_ROWS and end - begin >= _LEAST_KEYS
        if is_dense:
            _attend_dense(op, tile, count, x, cache, kv_head, int32s(shared), begin, end)
        for token in range(first, last):
            row, seen = (token - first) * group, visible[token]
            start = max(tile.rows[row, _LOW], seen if is_dense else min(begin, seen))
            # The last split takes the private slots.
            stop = seen + depth[token] if split == splits - 1 else min(end, seen)
            own = int32s(batch.private + 4 * private_start[token])
            if kv_head + 1 < kv_heads:
                _prefetch(cache, kv_head + 1, own, 0, min(depth[token], _KEYS))
            if token + 1 < last and not kv_head:  # No head before it has fetched for it.
                after = int32s(batch.private + 4 * private_start[token + 1])
                _prefetch(cache, kv_head, after, 0, min(depth[token + 1], _KEYS))
            for key in range(start, stop, _KEYS):
                size = min(_KEYS, stop - key)
                for at in range(key, key + size):
                    tile.slots[at - key] = int32s(shared)[at] if at < seen else own[at - seen]
                _prefetch(cache, kv_head, int32s(shared), key + size, min(key + 2 * size, seen))
                for member in range(row, row + group):
                    _walk(op, tile, member, x, cache, kv_head, key, size)

        for row in range(count):
            token, head = tile.rows[row, _TOKEN], tile.rows[row, _HEAD]
            # A split may hold none of a row's keys. Any other mass is at least 1.
            mass = max(total(load(tile.masses, (row, 0))), np.float32(0.5))
            share = np.float32(1) / mass
            for at in range(0, dim, LANES):
                result = load(tile.sums, (row, at)) * share
                if splits == 1:
                    store(x, (token, head * dim + at), result, dim - at)
                else:
                    store(partials, (token, head, split, at), result, dim - at)
            if splits > 1:
                partials[token, head, split, dim] = tile.peaks[row] + math.log(mass)


@jit_inline
def merge_splits(batch: Record, out: Array, dim: int, start: int, low: int, high: int) -> None:
    """Merges the splits, weighted by their softmax sums. `out` begins at token `start`."""
    heads, splits = out.shape[1] // dim, batch.splits
    partials = array_at(batch.partials, (ANY, heads, splits, dim + 1), np.float32)
    for row in range(low, high):
        for head in range(heads):
            peak = np.float32(_FLOOR)
            for split in range(splits):
                peak = max(peak, partials[start + row, head, split, dim])
            for at in range(0, dim, LANES):
                sums = mass = full(0)
                for split in range(splits):
                    weight = exp(partials[start + row, head, split, dim] - peak)
                    sums += load(partials, (start + row, head, split, at), dim - at) * weight
                    mass += weight
                store(out, (row, head * dim + at), sums / mass, dim - at)


@jit_inline
def _attend_dense(
    op: Record,
    tile: _Tile,
    count: int,
    x: Array,
    cache: Array,
    kv_head: int,
    slots: Array,
    begin: int,
    end: int,
) -> None:
    """Computes attention for all `count` rows over the shared keys from `begin` to `end`."""
    rows, dim, padded, per_word = tile.rows, cache.shape[3], tile.sums.shape[1], 4 // cache.itemsize
    for row in range(count):
        for at in range(0, dim, LANES):
            query = load(x, (rows[row, _TOKEN], rows[row, _HEAD] * dim + at), dim - at)
            store(tile.queries, (row, at), query)
    prefetch_rate = -(-_KEYS * ROWS // count)
    for key in range(begin, end, _KEYS):
        size = min(_KEYS, end - key)
        _gather(tile, cache, kv_head, slots, key, size)
        # Memory is read while the multiplies run: the next block, or the next head's first.
        next_head, ahead = (kv_head, key + size) if key + size < end else (kv_head + 1, begin)
        limit = min(ahead + _KEYS, end) if next_head < cache.shape[1] else 0
        for first in range(0, count, ROWS):
            _prefetch(cache, next_head, slots, ahead, min(ahead + prefetch_rate, limit))
            ahead, height, seen = ahead + prefetch_rate, min(ROWS, count - first), 0
            for row in range(first, first + height):
                seen = max(seen, min(size, rows[row, _HIGH] - key))
            if not seen:
                continue
            _multiply(
                (seen - 1) // LANES,
                tile.products,
                tile.queries,
                first,
                tile.keys,
                0,
                len(tile.keys),
            )
            for row in range(height):
                low, high = rows[first + row, _LOW] - key, min(seen, rows[first + row, _HIGH] - key)
                fade = _softmax(op, tile, first + row, row, key, seen, low, high, tile.weights)
                tile.fades[row] = fade
            for column in range(0, padded, _KEYS):
                width, words = min(_KEYS, padded - column), -(-seen // per_word)
                _multiply(
                    width // LANES - 1,
                    tile.products,
                    tile.weights,
                    0,
                    tile.values,
                    column * per_word,
                    words,
                )
                for row in range(height):
                    for at in range(0, width, LANES):
                        place = first + row, column + at
                        old = load(tile.sums, place) * tile.fades[row]
                        store(tile.sums, place, old + load(tile.products, (row, at)))


@jit_inline
def _gather(tile: _Tile, cache: Array, head: int, slots: Array, first: int, size: int) -> None:
    """Copies a block of the cache into the multiplies' layout. An odd last slot is repeated."""
    dim, per_word = cache.shape[3], 4 // cache.itemsize
    for row in range(0, size, 2):
        one, two = slots[first + row], slots[first + min(row + 1, size - 1)]
        for at in range(0, dim, LANES):
            store(tile.gathered, (row, at), load(cache, (0, head, one, at), dim - at))
            store(tile.gathered, (row + 1, at), load(cache, (0, head, two, at), dim - at))
            upper = load(cache, (1, head, one, at), dim - at)
            lower = load(cache, (1, head, two, at), dim - at)
            store_two_rows(tile.values, (row, at), upper, lower)
    for row in range(0, size, 8):
        for word in range(0, len(tile.keys), 8):
            transpose(tile.gathered, (row, word * per_word), tile.keys, (word, row * per_word))


@jit_inline
def _walk(
    op: Record, tile: _Tile, row: int, x: Array, cache: Array, kv_head: int, key: int, size: int
) -> None:
    """Computes one row's attention over `tile.slots[:size]`, which begin at position `key`."""
    dim, token, scores = cache.shape[3], tile.rows[row, _TOKEN], tile.products
    column = tile.rows[row, _HEAD] * dim
    # The scores are stored as whole vectors: one is slow to read if its lanes were stored apart.
    for first in range(0, size, LANES):
        lanes = full(0)
        for number in range(first, min(size, first + LANES)):
            products, slot = full(0), tile.slots[number]
            for at in range(0, dim, LANES):
                stored = load(cache, (0, kv_head, slot, at), dim - at)
                products += load(x, (token, column + at), dim - at) * stored
            lanes = where(1 << number - first, total(products), lanes)
        store(scores, (0, first), lanes)
    fade = _softmax(op, tile, row, 0, key, size, 0, size, scores)
    for at in range(0, dim, LANES):
        sums = load(tile.sums, (row, at)) * fade
        for number in range(size):
            sums += load(cache, (1, kv_head, tile.slots[number], at), dim - at) * scores[0, number]
        store(tile.sums, (row, at), sums)


@jit_inline
def _softmax(
    op: Record,
    tile: _Tile,
    row: int,
    place: int,
    key: int,
    size: int,
    low: int,
    high: int,
    weights: Array,
) -> np.float32:
    """Turns `size` products at `tile.products[place]` into `weights[place]`, for one row.

    The first product is for the key at position `key`. Those outside `low` to `high` are masked.
    Returns the factor by which the row's earlier weights shrink.
    """
    scale, softcap, reach = np.float32(op.scale), np.float32(op.softcap), op.reach
    bias = array_at(op.bias, (ANY, 2 * reach + 1), np.float32)
    head, distance = tile.rows[row, _HEAD], key - tile.rows[row, _POSITION]
    peaks = before = full(tile.peaks[row])
    for at in range(0, size, LANES):
        scores = load(tile.products, (place, at)) * scale
        if softcap:
            scores = _capped(scores, softcap)
        if reach:  # The table ends in a vector's length of equal values on each side.
            scores += load(bias, (head, min(max(reach + distance + at, 0), 2 * reach + 1 - LANES)))
        if at < low or at + LANES > high:
            lanes = (1 << min(max(high - at, 0), LANES)) - 1 & -1 << min(max(low - at, 0), LANES)
            scores = where(lanes, scores, -np.inf)
        store(tile.products, (place, at), scores)
        peaks = maximum(scores, peaks)
    peak = tile.peaks[row] = greatest(peaks)
    fade = exp(before - peak)
    masses = load(tile.masses, (row, 0)) * fade
    for at in range(0, size, LANES):
        weight = exp(load(tile.products, (place, at)) - peak)
        store(weights, (place, at), weight)
        masses += weight
    store(tile.masses, (row, 0), masses)
    return lane(fade, 0)  # type: ignore[no-any-return]


@jit_inline
def _capped(scores: Vector, softcap: float) -> Vector:
    """softcap * tanh(scores / softcap)"""
    return 2 * softcap / (1 + exp(0 - maximum(-80, scores * (2 / softcap)))) - softcap


@jit_inline
def _prefetch(cache: Array, head: int, slots: Array, start: int, stop: int) -> None:
    for number in range(start, stop):
        for at in range(0, cache.shape[3], 64 // cache.itemsize):
            prefetch(cache, (0, head, slots[number], at))
            prefetch(cache, (1, head, slots[number], at))

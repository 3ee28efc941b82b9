"""Head norms, rotary embedding and the cache write, in one pass."""

import math

import numpy as np
from numba import prange

from ...arrays import Array
from .jit import LANES, kernel, part
from .simd import full, load, store, total


@kernel
def rotate_and_store(
    qkv: Array,  # [tokens, heads + 2 * kv_heads, dim]
    positions: Array,
    slots: Array,
    table: Array,  # as in `Rotary`, or empty
    norms: Array,  # [2, dim + 1]: for queries and keys, the weights and then eps; or empty
    cache: Array,
    queries: Array,
) -> None:
    if qkv.size < 1 << 14:
        for token in range(len(qkv)):
            _token(qkv[token], positions[token], slots[token], table, norms, cache, queries[token])
    else:
        for each in prange(len(qkv)):
            at = np.int64(each)
            _token(qkv[at], positions[at], slots[at], table, norms, cache, queries[at])


@part
def _token(
    qkv: Array, position: int, slot: int, table: Array, norms: Array, cache: Array, queries: Array
) -> None:
    heads, kv_heads, dim = len(queries), cache.shape[1], qkv.shape[1]
    for head in range(heads + kv_heads):
        if len(norms):
            _normalize(qkv[head], norms[0 if head < heads else 1])
        if len(table):
            _rotate(qkv[head], table[position])
    for at in range(0, dim, LANES):
        for head in range(heads):
            store(queries, (head, at), load(qkv, (head, at), dim - at), dim - at)
        for kind in range(2):
            for head in range(kv_heads):
                values = load(qkv, (heads + kind * kv_heads + head, at), dim - at)
                store(cache, (kind, head, slot, at), values, dim - at)


@part
def _normalize(x: Array, norm: Array) -> None:
    dim, squares = len(x), full(0)
    for at in range(0, dim, LANES):
        squares += load(x, at, dim - at) * load(x, at, dim - at)
    scale = 1 / math.sqrt(total(squares) / dim + norm[dim])
    for at in range(0, dim, LANES):
        store(x, at, load(x, at, dim - at) * scale * load(norm, at, dim - at), dim - at)


@part
def _rotate(x: Array, angles: Array) -> None:
    half = len(x) // 2
    for at in range(0, half, LANES):
        first, second = load(x, at, half - at), load(x, half + at, half - at)
        cos, sin = load(angles, at, half - at), load(angles, half + at, half - at)
        store(x, at, first * cos - second * sin, half - at)
        store(x, half + at, second * cos + first * sin, half - at)

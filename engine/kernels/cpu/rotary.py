"""Head norms, rotary embedding and the cache write, in one pass."""

import math

import numpy as np

from ...arrays import Array
from ...jit.decorators import jit_inline
from ...jit.pointers import array_at
from .primitives import ANY, LANES, int32s
from .records import Record
from .simd import full, load, store, total


@jit_inline
def rotate_and_store(
    op: Record,
    batch: Record,
    qkv: Array,  # [rows, (heads + 2 * kv_heads) * dim], from token `start` on
    queries: Array,
    cache: Array,
    start: int,
    low: int,
    high: int,
) -> None:
    kv_heads, dim = cache.shape[1], cache.shape[3]
    heads = qkv.shape[1] // dim - 2 * kv_heads
    positions, slots = int32s(batch.positions), int32s(batch.slots)
    table = array_at(op.rotary, (ANY, dim), np.float32)
    for row in range(low, high):
        for head in range(heads + kv_heads):
            norm, eps = (op.norm, op.eps) if head < heads else (op.key_norm, op.key_eps)
            if norm:
                _normalize(qkv, row, head * dim, array_at(norm, (dim,), np.float32), eps)
            if op.rotary:
                _rotate(qkv, row, head * dim, table, positions[start + row])
        for at in range(0, heads * dim, LANES):
            store(queries, (row, at), load(qkv, (row, at), heads * dim - at), heads * dim - at)
        slot = slots[start + row]
        for kind in range(2):
            for head in range(kv_heads):
                column = (heads + kind * kv_heads + head) * dim
                for at in range(0, dim, LANES):
                    values = load(qkv, (row, column + at), dim - at)
                    store(cache, (kind, head, slot, at), values, dim - at)


@jit_inline
def _normalize(x: Array, row: int, column: int, norm: Array, eps: float) -> None:
    dim, squares = len(norm), full(0)
    for at in range(0, dim, LANES):
        values = load(x, (row, column + at), dim - at)
        squares += values * values
    scale = 1 / math.sqrt(total(squares) / dim + eps)
    for at in range(0, dim, LANES):
        values = load(x, (row, column + at), dim - at) * scale
        store(x, (row, column + at), values * load(norm, at, dim - at), dim - at)


@jit_inline
def _rotate(x: Array, row: int, column: int, table: Array, position: int) -> None:
    half = table.shape[1] // 2
    for at in range(0, half, LANES):
        one, two, count = (row, column + at), (row, column + half + at), half - at
        first, second = load(x, one, count), load(x, two, count)
        cos, sin = load(table, (position, at), count), load(table, (position, half + at), count)
        store(x, one, first * cos - second * sin, count)
        store(x, two, second * cos + first * sin, count)

"""A projection of a block of rows: norm, multiply, bias, activation and residual."""

import math

import numpy as np

from ...arrays import Array
from ...jit.decorators import jit_inline
from ...jit.pointers import array_at
from .primitives import ANY, LANES
from .records import Record
from .simd import exp, full, greatest, load, maximum, prefetch, store, total
from .tile import HAS_AVX512, ROWS, tiler

PANEL = 4 * LANES  # output columns whose weights lie together
PLAIN, RELU, SWIGLU = range(3)
_LEAD = 4096 if HAS_AVX512 else 16384  # bytes to prefetch ahead of the weights being read
_STRETCH = 64  # words of depth that each piece of a lone tile reads before the next takes its turn
_SUMS_BYTES = ROWS * PANEL * 4
_tile = tiler([(rows, 4) for rows in range(1, ROWS + 1)])


def scratch_bytes(rows: int, depth: int) -> int:
    return _SUMS_BYTES + (rows + PANEL) * (-(-depth // LANES) + 2) * LANES * 4


@jit_inline
def multiply(
    op: Record,
    x: Array,
    out: Array,
    share: int,
    shares: int,
    memory: int,
    weights_like: Array,
    staged_like: Array,
    narrow_like: Array | None,
) -> None:
    """Computes one of `shares` equal parts of `out`."""
    rows, depth, per_word = len(x), -(-x.shape[1] // LANES) * LANES, 4 // staged_like.itemsize
    words, activation, adds = depth // per_word, op.activation, op.adds
    sums = array_at(memory, (ROWS, PANEL), np.float32)
    units = array_at(memory + _SUMS_BYTES, (rows,), np.float32)
    # The rows are padded, or a depth such as 1,024 would put them all in the same cache sets.
    staged = array_at(memory + _SUMS_BYTES + 64 * rows, (rows, depth + LANES), staged_like.dtype)
    norm = array_at(op.norm, (depth if op.norm else 0,), np.float32)
    for row in range(rows):
        units[row] = _stage(x, row, norm, op.eps, weights_like.itemsize == 1, staged)

    # The work is one list of tiles: by panel, and then down the rows.
    panels, tiles = array_at(op.panels, (ANY,), np.int64), -(-rows // ROWS)
    count = op.panel_count * tiles
    first_panel, is_narrow = array_at(op.weights, (2,), np.int64)
    panel_bytes = depth * PANEL * (2 if is_narrow else weights_like.itemsize)
    # Each tile of a panel fetches its share of the next one, so memory and arithmetic overlap.
    prefetch_rate = -(-panel_bytes // (tiles * words * 4))
    # The first tile of a narrow panel leaves a float32 copy for the rest. A lone tile needs none:
    # with a width of 0, all its stores land on the same row.
    wide = memory + _SUMS_BYTES + rows * (depth + 2 * LANES) * 4
    copy = array_at(wide, (words, PANEL * (tiles > 1)), np.float32)
    start = count * share // shares
    for item in range(start, count * (share + 1) // shares):
        place, tile = item // tiles, item % tiles
        first = tile * rows // tiles
        height = (tile + 1) * rows // tiles - first
        panel = panels[place]
        # The next projection's weights usually follow the last panel.
        step = panels[place + 1] - panel if place + 1 < op.panel_count else 1
        ahead = step * panel_bytes + tile * prefetch_rate * words * 4
        stretch = words
        if tiles == 1:  # Reading the weights takes all the time, so they are read once, in order.
            ahead, stretch = _LEAD, _STRETCH
        column = panel * (PANEL // 2 if activation == SWIGLU else PANEL)
        for row in range(first, first + height):
            for at in range(0, PANEL, LANES):
                prefetch(out, (row, column + at))
        shape, address = (words, PANEL * per_word), first_panel + panel * panel_bytes
        rows_of = height - 1, sums, staged, first
        if narrow_like is not None and is_narrow and (tile == 0 or item == start):
            narrow = array_at(address, shape, narrow_like.dtype)
            _tile(*rows_of, narrow, 0, words, ahead, prefetch_rate, stretch, copy)
        else:
            if is_narrow:
                address, ahead = wide, ahead + address - wide
            weights = array_at(address, shape, weights_like.dtype)
            _tile(*rows_of, weights, 0, words, ahead, prefetch_rate, stretch)
        affine = array_at(op.affine + panel * 2 * PANEL * 4, (2, PANEL), np.float32)
        for row in range(height):
            _finish(
                sums, row, units[first + row], affine, activation, adds, out, first + row, column
            )


@jit_inline
def _stage(x: Array, row: int, norm: Array, eps: float, is_integer: bool, staged: Array) -> float:
    """Writes a normed row to `staged` in the multiply's type. Returns its dequantization scale."""
    depth, unit, scale = x.shape[1], 1.0, 1.0
    if len(norm):
        squares = full(0)
        for at in range(0, depth, LANES):
            values = load(x, (row, at), depth - at)
            squares += values * values
        scale = 1 / math.sqrt(total(squares) / depth + eps)
    if is_integer:
        peak = mass = full(0)
        for at in range(0, depth, LANES):
            values = load(x, (row, at), depth - at)
            if len(norm):
                values *= load(norm, at, depth - at)
            values = maximum(values, 0 - values)
            peak, mass = maximum(values, peak), mass + values
        # Use the finest step that int16 allows without overflowing the sums with int8 weights.
        step = max(greatest(peak) / 32767, total(mass) * 128 / (2**31 - 128 * depth), 1e-30)
        unit, scale = scale * step, 1 / step
    for at in range(0, depth, LANES):
        values = load(x, (row, at), depth - at) * scale
        store(staged, (row, at), values * load(norm, at, depth - at) if len(norm) else values)
    return unit


@jit_inline
def _finish(
    sums: Array,
    place: int,
    unit: float,
    affine: Array,
    activation: int,
    adds: int,
    out: Array,
    row: int,
    column: int,
) -> None:
    """Applies scale, bias, activation and residual to `sums[place]`, and writes `out[row]`.

    Under swiglu, a panel's first half gates its second.
    """
    half, count = PANEL // 2, out.shape[1] - column
    if activation == SWIGLU:
        for at in range(0, half, LANES):
            y = load(sums, (place, at)) * unit * load(affine, (0, at)) + load(affine, (1, at))
            up = load(sums, (place, half + at)) * unit * load(affine, (0, half + at))
            y = y * (up + load(affine, (1, half + at))) / (1 + exp(0 - maximum(-80, y)))
            target = row, column + at
            store(out, target, y + load(out, target, count - at) if adds else y, count - at)
        return
    least = np.float32(0 if activation == RELU else -np.inf)
    for at in range(0, PANEL, LANES):
        y = load(sums, (place, at)) * unit * load(affine, (0, at)) + load(affine, (1, at))
        y, target = maximum(least, y), (row, column + at)
        store(out, target, y + load(out, target, count - at) if adds else y, count - at)

"""A projection in one call: norm, multiply, bias, activation and residual."""

import math

import numpy as np
from numba import prange

from ...arrays import Array
from .jit import LANES, kernel, part, scratch
from .simd import exp, full, greatest, load, maximum, prefetch, store, total
from .tile import HAS_AVX512, tiler

PANEL = 4 * LANES  # output columns whose weights lie together
PLAIN, RELU, SWIGLU = range(3)
_ROWS = 6 if HAS_AVX512 else 5  # of a tile: as many as the registers take
# Of rows that stay in the second-level cache while all panels pass.
_BLOCK_BYTES = (384 if HAS_AVX512 else 192) << 10
_LEAD = 4096 if HAS_AVX512 else 16384  # bytes: past the stretch of weights that a tile is reading
_tile = tiler([(rows, 4) for rows in range(1, _ROWS + 1)])

Operands = tuple[
    Array,  # the norm's weights, [depth], or empty
    float,  # its eps
    Array,  # weights, [panels, words of depth, PANEL * values in a word]
    Array,  # [panels, 2, PANEL]: each column's scale, then its bias
    Array,  # the panels to compute
    int,  # activation
]


@kernel
def multiply(
    x: Array,  # [rows, depth]
    operands: Operands,
    staging: Array,  # flat scratch for x in the multiply's type
    add: bool,
    out: Array,
    threads: int,
) -> None:
    norm, eps, weights, affine, panels, activation = operands
    rows, words = len(x), weights.shape[1]
    depth = words * weights.shape[2] // PANEL
    staged = staging[: rows * depth].reshape(rows, depth)
    units = np.empty(rows, np.float32)
    is_integer = weights.itemsize == 1
    if x.size < 1 << 14:
        for row in range(rows):
            units[row] = _stage(x, row, norm, eps, is_integer, staged)
    else:
        for each in prange(rows):
            units[each] = _stage(x, np.int64(each), norm, eps, is_integer, staged)

    # The work is one list of tiles: by block of rows, then by panel, then down the block.
    blocks = min(-(-rows * words * 4 // _BLOCK_BYTES), rows)
    tiles = -(-rows // (blocks * _ROWS))
    count, panel_bytes = blocks * len(panels) * tiles, weights.strides[0]
    # Each tile of a panel fetches its share of the next one, so memory and arithmetic overlap.
    pace = -(-panel_bytes // (tiles * words * 4))
    for thread in prange(threads):
        number, sums = np.int64(thread), scratch(_ROWS, PANEL, np.float32)
        for item in range(count * number // threads, count * (number + 1) // threads):
            rest, tile = divmod(item, tiles)
            block, place = divmod(rest, len(panels))
            first = (block * tiles + tile) * rows // (blocks * tiles)
            height = (block * tiles + tile + 1) * rows // (blocks * tiles) - first
            panel, following = panels[place], panels[(place + 1) % len(panels)]
            ahead = (following - panel) * panel_bytes + tile * pace * words * 4
            if tiles == 1:  # Memory is all that matters, and a panel's lead would be wasted.
                ahead = _LEAD
            column = panel * (PANEL // 2 if activation == SWIGLU else PANEL)
            for row in range(first, first + height):
                for at in range(0, PANEL, LANES):
                    prefetch(out, (row, column + at))
            _tile(height - 1, sums, staged[first:], weights[panel], ahead, pace)
            for row in range(height):
                unit = units[first + row]
                _finish(sums[row], unit, affine[panel], activation, add, out[first + row], column)


@part
def _stage(x: Array, row: int, norm: Array, eps: float, is_integer: bool, staged: Array) -> float:
    """Writes a row in the multiply's type, and returns what 1 there stands for."""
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
        # As fine as int16 allows, while no sum of products with int8 weights can overflow.
        step = max(greatest(peak) / 32767, total(mass) * 128 / (2**31 - 128 * depth), 1e-30)
        unit, scale = scale * step, 1 / step
    for at in range(0, depth, LANES):
        values = load(x, (row, at), depth - at) * scale
        store(staged, (row, at), values * load(norm, at, depth - at) if len(norm) else values)
    return unit


@part
def _finish(
    sums: Array, unit: float, affine: Array, activation: int, add: bool, out: Array, column: int
) -> None:
    """Under swiglu, the first half of a panel holds the gates of the second."""
    width = PANEL // 2 if activation == SWIGLU else PANEL
    for at in range(0, width, LANES):
        y = load(sums, at) * unit * load(affine, (0, at)) + load(affine, (1, at))
        if activation == SWIGLU:
            up = load(sums, width + at) * unit * load(affine, (0, width + at))
            y = y * (up + load(affine, (1, width + at))) / (1 + exp(0 - maximum(-80, y)))
        elif activation == RELU:
            y = maximum(0, y)
        count = len(out) - column - at
        store(out, column + at, y + load(out, column + at, count) if add else y, count)

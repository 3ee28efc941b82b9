"""Copies a weight into the panels that `multiply` reads, about as fast as a plain copy.

A panel is the transpose of `PANEL` rows of the weight: [depth, PANEL]. Values are moved as float32
or bfloat16. Those that `multiply` reads in pairs travel disguised as one value of twice the size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...arrays import Array, Ints
from ...jit.decorators import compiled_without_gil, jit_helper, jit_inline
from ...jit.pointers import array_at
from .multiply import PANEL
from .primitives import ANY, LANES
from .simd import Vector, at_least, full, load, prefetch, store, transpose
from .threads import on_threads, threads_for

_WORK = 16  # Moving a value takes about as long as so many multiply-adds.
_ALL_LANES = (1 << LANES) - 1


class Panels(NamedTuple):
    address: int
    number: int
    depth: int  # the weight's, and then zeros
    itemsize: int  # 4 or 2
    halves: int  # With 2, each panel has a half from each half of the weight's rows.


def fill_panels(panels: Panels, matrices: Sequence[Tensor], threads: int) -> bool:
    """Writes the rows of `matrices`, which are on a CPU. Returns whether no value was rounded."""
    first = matrices[0]
    # GPT-2's weights are stored transposed already.
    is_transposed = len(matrices) == panels.halves == 1 and first.stride() == (1, first.shape[0])
    matrices = matrices if is_transposed else [matrix.contiguous() for matrix in matrices]
    parts = np.array([(m.data_ptr(), *m.shape, m.itemsize) for m in matrices], np.int64)
    threads = threads_for(_WORK * panels.number * panels.depth * PANEL, threads)
    return _fill(threads, parts, is_transposed, *panels)


@compiled_without_gil
def _fill(
    threads: int,
    parts: Ints,  # [matrices, 4]: the address, rows, columns and bytes in a value
    is_transposed: bool,
    address: int,
    number: int,
    depth: int,
    itemsize: int,
    halves: int,
) -> bool:
    panels, rounded = Panels(address, number, depth, itemsize, halves), np.zeros(1, np.bool_)
    scratch = np.empty((threads, 3, LANES, LANES), np.float32)
    on_threads(_fill_share, threads, (scratch, parts, is_transposed, panels, rounded))
    return not rounded[0]


@jit_helper
def _fill_share(
    thread: int, scratch: Array, parts: Ints, is_transposed: bool, panels: Panels, rounded: Array
) -> None:
    if is_transposed:
        _copy_share(thread, len(scratch), parts, panels, rounded)
    else:
        _transpose_share(thread, scratch, parts, panels, rounded)


@jit_helper
def _copy_share(thread: int, threads: int, parts: Ints, panels: Panels, rounded: Array) -> None:
    address, width, depth, itemsize = parts[0]
    for k in range(panels.depth * thread // threads, panels.depth * (thread + 1) // threads):
        for column in range(0, panels.number * PANEL, LANES):
            count = width - column if k < depth else 0
            values = _read(address + (k * width + column) * itemsize, itemsize, count)
            _write(panels, column // PANEL, k, column % PANEL, values, rounded)


@jit_helper
def _transpose_share(
    thread: int, scratch: Array, parts: Ints, panels: Panels, rounded: Array
) -> None:
    """Takes `LANES` rows at a time through a square that stays in the first-level cache."""
    square, turned, threads, depth = (
        scratch[thread, 0],
        scratch[thread, 1],
        len(scratch),
        parts[0, 2],
    )
    rows = array_at(np.int64(scratch[thread, 2].ctypes.data), (LANES, 2), np.int64)
    groups = panels.number * PANEL // LANES
    for group in range(groups * thread // threads, groups * (thread + 1) // threads):
        panel, column = divmod(group * LANES, PANEL)
        for lane in range(LANES):
            rows[lane, 0], rows[lane, 1] = _find_row(parts, panels.halves, panel, column + lane)
        for k in range(0, panels.depth, LANES):
            for lane in range(LANES):
                address, itemsize = rows[lane, 0], rows[lane, 1]
                # Both sides jump about, so the next rows and the next panel are fetched in order.
                done = k * LANES + lane * LANES
                _fetch(rows[0, 0] + (LANES * depth + done) * itemsize)
                _fetch(
                    panels.address
                    + ((group + PANEL // LANES) * LANES * panels.depth + done) * panels.itemsize
                )
                values = _read(address + k * itemsize, itemsize, depth - k if address else 0)
                store(square, (lane, 0), values)
            for top in range(0, LANES, 8):
                for left in range(0, LANES, 8):
                    transpose(square, (top, left), turned, (left, top))
            for lane in range(min(LANES, panels.depth - k)):
                _write(panels, panel, k + lane, column, load(turned, (lane, 0)), rounded)


@jit_helper
def _find_row(parts: Ints, halves: int, panel: int, column: int) -> tuple[int, int]:
    """Returns the address and value size of the row that a panel's column holds, or zeros."""
    width = 0
    for part in range(len(parts)):
        width += parts[part, 1]
    half, place = divmod(column, PANEL // halves)
    row = panel * (PANEL // halves) + place
    if row < width // halves:
        row += half * (width // halves)
        for part in range(len(parts)):
            if row < parts[part, 1]:
                return parts[part, 0] + row * parts[part, 2] * parts[part, 3], parts[part, 3]
            row -= parts[part, 1]
    return 0, 0


@jit_inline
def _fetch(address: int) -> None:
    prefetch(array_at(address, (ANY,), np.uint8), 0)


@jit_inline
def _read(address: int, itemsize: int, count: int) -> Vector:
    if count <= 0:
        return full(0)
    if itemsize == 4:
        return load(array_at(address, (ANY,), np.float32), 0, count)
    return load(array_at(address, (ANY,), np.uint16), 0, count)


@jit_inline
def _write(panels: Panels, panel: int, k: int, column: int, values: Vector, rounded: Array) -> None:
    shape, place = (panels.number, panels.depth, PANEL), (panel, k, column)
    if panels.itemsize == 4:
        store(array_at(panels.address, shape, np.float32), place, values)
        return
    narrow = array_at(panels.address, shape, np.uint16)
    store(narrow, place, values)
    stored = load(narrow, place)
    if at_least(stored, values) & at_least(values, stored) != _ALL_LANES:
        rounded[0] = True

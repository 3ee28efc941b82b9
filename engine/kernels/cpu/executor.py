"""Runs a list of instructions in one call, on all threads.

A return to Python between kernels costs more than a small model's multiply: the other cores idle,
and another thread may take the GIL.

The list is run in stages. A stage is cut into tasks, which threads take as they become free, so
one that loses its core delays only the task that it holds. With many rows, a task takes one block
of rows through all the instructions from one attention to the next, and the block stays in that
core's cache. With few rows, each instruction is a stage, and a task is a share of its weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from ...jit.decorators import compiled_without_gil, jit_helper, jit_inline
from ...jit.pointers import array_at
from . import attention, multiply
from .atomics import increment, wait_for
from .memory import Workspace
from .primitives import ANY, LANES, int32s
from .records import (
    ATTEND,
    BUFFERS,
    GATHER_ROWS,
    INSTRUCTION,
    MERGE_SPLITS,
    METADATA,
    MULTIPLY,
    PROJECTED,
    STORE_KV,
    Fields,
    Record,
    address,
)
from .rotary import rotate_and_store
from .simd import load, store
from .threads import on_threads, threads_for
from .tile import ROWS

# The sizes of blocks are multiples of ROWS, on every CPU.
_MOST_ROWS = 90  # the most rows in a block whose multiplies several threads share
_CHAIN_ROWS = 60  # the most rows in a block that one thread takes through a chain of instructions
_ATTENTION_TASKS = 16  # per thread; tasks differ in size, and having many balances the load
_READING = 8  # Reading weights from memory takes about as long as multiplying them by so many rows.
_TAKEN, _DONE = 0, 8  # A stage's two counters lie in different cache lines.


class Executable:
    """A list of instructions, with the scratch memory that they need besides their buffers."""

    def __init__(self, instructions: Sequence[Fields], space: Workspace) -> None:
        self._instructions, self._space = instructions, space
        table = self._table = np.array([i.row(INSTRUCTION) for i in instructions], INSTRUCTION)
        opcodes, is_kept = table["opcode"].tolist(), table["is_kept"].tolist()
        end = len(table)
        for at in reversed(range(len(table))):
            table["chain_end"][at] = end
            if opcodes[at] == ATTEND or is_kept[at] != is_kept[at - 1]:
                end = at
        self._projected = {  # by buffer: the widest result that it takes
            target: int(table["target_width"][table["target"] == target].max())
            for target in set(table["target"].tolist())
            if target >= PROJECTED
        }
        depth = max(table["source_width"].tolist())
        self._scratch_bytes = multiply.scratch_bytes(_MOST_ROWS, depth)
        self._query_width = int(table["source_width"][table["opcode"] == ATTEND].max(initial=0))
        # The multiply-adds for each row, for each kept row, and for each key that a row sees.
        costs = table["source_width"] * np.maximum(table["panel_count"] * multiply.PANEL, LANES)
        self._work = [int(costs[table["is_kept"] == kept].sum()) for kept in (0, 1)]
        self._work.append(4 * self._query_width * opcodes.count(ATTEND))

    def run(
        self,
        buffers: Mapping[int, Tensor | Array],
        rows: int,
        kept_rows: int = 0,
        cache: Sequence[Tensor] = (),
        metadata: Sequence[Fields] = (),
    ) -> None:
        space = self._space
        batches = np.array([each.row(METADATA) for each in metadata or [Fields()]], METADATA)
        keys = sum(batches["keys"].tolist())
        work = self._work[0] * (rows + _READING) + self._work[1] * kept_rows + self._work[2] * keys
        threads = threads_for(work, space.threads)
        for number, width in self._projected.items():
            projected = space.scratch(f"projected {number}", threads * _MOST_ROWS, width)
            buffers = {number: projected, **buffers}
        places = np.zeros((BUFFERS, 2), np.int64)
        for number, buffer in buffers.items():
            assert buffer.dtype == (torch.float32 if isinstance(buffer, Tensor) else np.float32)
            places[number, 0], places[number, 1] = address(buffer), 4 * buffer.shape[1]
        assert all(layer.dtype == space.dtype for layer in cache)
        layers = [(address(layer), *layer.shape[1:]) for layer in cache]
        size = self._scratch_bytes
        for kv_heads, dim in {(layer[1], layer[3]) for layer in layers}:
            size = max(size, attention.scratch_bytes(self._query_width // (kv_heads * dim), dim))
        arguments = (
            self._table,
            rows,
            kept_rows,
            places,
            np.array(layers, np.int64).reshape(-1, 4),
            batches,
            np.zeros((len(self._table), 2 * _DONE), np.int64),
            space.scratch("threads", threads, size // 4),
            *space.type_samples,
        )
        _execute(threads, arguments)


@compiled_without_gil
def _execute(threads: int, arguments: tuple[Any, ...]) -> None:
    on_threads(_take_tasks, threads, arguments)


@jit_helper
def _take_tasks(
    thread: int,
    instructions: Array,
    all_rows: int,
    kept_rows: int,
    buffers: Array,  # [BUFFERS, 2]: the address, and the bytes in a row
    layers: Array,  # [layers, 4]: the cache's address, kv_heads, slots and dim
    metadata: Array,  # the pass's own, then cross-attention's
    counters: Array,
    scratch: Array,  # a row for each thread
    cache_like: Array,
    weights_like: Array | None,
    staged_like: Array | None,
    narrow_like: Array | None,
) -> None:
    threads, first = len(scratch), 0
    memory = np.int64(scratch.ctypes.data) + thread * scratch.strides[0]
    while first < len(instructions):
        rows = kept_rows if instructions[first].is_kept else all_rows
        end, blocks, shares = _plan_stage(instructions, first, rows, layers, metadata, threads)
        task = increment(counters, (first, _TAKEN))
        while task < blocks * shares:
            block, share = task // shares, task % shares
            tiles = -(-rows // ROWS)  # A multiply is fastest on whole tiles.
            start = tiles * block // blocks * ROWS
            count = min(rows, tiles * (block + 1) // blocks * ROWS) - start
            own = (thread if shares == 1 else block) * _MOST_ROWS
            for at in range(first, end):
                op = instructions[at]
                batch = metadata[op.is_cross]
                source = _block_address(buffers, op.source, start, own)
                target = _block_address(buffers, op.target, start, own)
                x = array_at(source, (count, op.source_width), np.float32)
                out = array_at(target, (count, op.target_width), np.float32)
                if op.opcode == MULTIPLY:
                    if weights_like is not None:
                        kinds = weights_like, staged_like, narrow_like
                        multiply.multiply(op, x, out, share, shares, memory, *kinds)
                    continue
                low, high = count * share // shares, count * (share + 1) // shares
                if op.opcode == GATHER_ROWS:
                    _gather_rows(buffers[op.source, 0], batch.keep, out, start, low, high)
                    continue
                shape = 2, layers[op.layer, 1], layers[op.layer, 2], layers[op.layer, 3]
                cache = array_at(layers[op.layer, 0], shape, cache_like.dtype)
                if op.opcode == STORE_KV:
                    rotate_and_store(op, batch, x, out, cache, start, low, high)
                elif op.opcode == ATTEND:
                    attention.attend(op, batch, out, cache, share, shares, memory)
                elif batch.splits > 1:
                    attention.merge_splits(batch, out, shape[3], start, low, high)
            increment(counters, (first, _DONE))
            task = increment(counters, (first, _TAKEN))
        wait_for(counters, (first, _DONE), blocks * shares)
        first = end


@jit_inline
def _plan_stage(
    instructions: Array, first: int, rows: int, layers: Array, metadata: Array, threads: int
) -> tuple[int, int, int]:
    """Returns the stage's end, its number of row blocks, and the number of tasks per block."""
    op: Record = instructions[first]
    batch = metadata[op.is_cross]
    if not rows:
        return first + 1, 0, 1
    if op.opcode == ATTEND:
        items = batch.tiles * layers[op.layer, 1] * batch.splits
        return first + 1, 1, min(items, _ATTENTION_TASKS * threads)
    shares = threads // -(-rows // _MOST_ROWS)
    if shares <= 1:
        blocks = threads * -(-rows // (threads * _CHAIN_ROWS))
        return op.chain_end, min(blocks, -(-rows // ROWS)), 1
    if op.opcode == MERGE_SPLITS and batch.splits == 1:
        return first + 1, 0, 1
    return first + 1, min(threads // shares, -(-rows // ROWS)), shares


@jit_inline
def _block_address(buffers: Array, buffer: int, start: int, own: int) -> int:
    """Returns a block's address: row `own` in a projected buffer, and row `start` in any other."""
    return int(buffers[buffer, 0] + (own if buffer >= PROJECTED else start) * buffers[buffer, 1])


@jit_inline
def _gather_rows(source: int, keep: int, out: Array, start: int, low: int, high: int) -> None:
    width = out.shape[1]
    rows, kept = array_at(source, (ANY, width), np.float32), int32s(keep)
    for row in range(low, high):
        for at in range(0, width, LANES):
            store(out, (row, at), load(rows, (kept[start + row], at), width - at), width - at)

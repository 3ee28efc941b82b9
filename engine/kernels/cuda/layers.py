"""The forward pass on a GPU: cuBLAS multiplies, and Triton kernels between them."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from ...arrays import Ints
from ..eager import run_eagerly
from ..interface import (
    Attend,
    AttentionMetadata,
    Norm,
    Op,
    Program,
    Projection,
    Rotary,
    Weights,
)
from ..reference import Linear
from ..transfer import upload
from .attention import TreeAttention

_GATES = 1024  # SwiGLU outputs per Triton program
_HEAD_TILE = 32  # the height and width of a tile in `_head_columns`


class TritonKernels:
    description = "cuBLAS and Triton"

    def __init__(self, dtype: torch.dtype, multiprocessors: int) -> None:
        self.activations = dtype
        self._programs = 2 * multiprocessors  # as many attention tiles as run at once

    def projection(self, weights: Weights) -> Projection:
        return _Linear(weights)

    def attention(self, host: AttentionMetadata[Ints], device: AttentionMetadata[Tensor]) -> Attend:
        return TreeAttention(device, self._programs)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        _, kv_heads, capacity, dim = cache.shape
        heads = qkv.shape[1] - 2 * kv_heads
        table, *norms = (rotary.table, rotary.query_norm, rotary.key_norm) if rotary else [None] * 3
        _rotate_and_store[(len(qkv), 3)](
            qkv, positions, slots, cache, capacity, table, *_parts(norms[0]), *_parts(norms[1]),
            heads, kv_heads, dim, *map(_cover, (heads, kv_heads, (dim + 1) // 2)),
        )  # fmt: skip
        return qkv[:, :heads]

    def program(self, ops: Sequence[Op]) -> Program:
        return partial(run_eagerly, self, ops)  # On a GPU, CUDA graphs remove the call overhead.


def _parts(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, norm.eps) if norm else (None, 0.0)


def _cover(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


class _Linear(Linear):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        weights = self.weights
        x = _normed(x, weights.norm)
        if residual is not None and weights.bias is None and weights.activation is None:
            return residual.addmm_(x, weights.weight.T)
        y = functional.linear(x, weights.weight, weights.bias)
        if weights.activation == "relu":
            y.relu_()
        elif weights.activation == "swiglu":
            both, width = y, y.shape[1] // 2
            y = both.new_empty(len(both), width)
            _swiglu[(len(y), triton.cdiv(width, _GATES))](both, y, width, _GATES)
        return y if residual is None else residual.add_(y)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        weights = self.weights
        x = _normed(x, weights.norm)
        if columns is not None:
            (listed,) = upload([columns.astype(np.int32)], x.device)
            tiles = triton.cdiv(len(x), _HEAD_TILE), triton.cdiv(len(columns), _HEAD_TILE)
            _head_columns[tiles](
                x.contiguous(), weights.weight.contiguous(), weights.bias, listed, out,
                out.stride(0), len(x), len(columns), x.shape[1], _HEAD_TILE,
            )  # fmt: skip
            return
        if x.is_cuda and x.dtype != out.dtype:  # cuBLAS hands over its float32 sums unrounded.
            torch.mm(x, weights.weight.T, out_dtype=out.dtype, out=out)
        else:
            torch.mm(x.float(), weights.weight.T.float(), out=out)
        if weights.bias is not None:
            out.add_(weights.bias)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    out, width = x.new_empty(x.shape), x.shape[1]
    _rms_norm[(len(x),)](x.contiguous(), out, norm.weight, norm.eps, width, _cover(width))
    return out


@triton.jit
def _rms_norm(
    source: tl.tensor, out: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(source + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    gain = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + row * WIDTH + column, x * gain, column < WIDTH)


@triton.jit(do_not_specialize=["stride", "rows", "count"])
def _head_columns(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, columns: tl.tensor, out: tl.tensor,
    stride: tl.tensor, rows: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes only the listed columns of `x @ weight.T + bias`, into those columns of `out`."""
    row = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    at = tl.program_id(1) * TILE + tl.arange(0, TILE)
    column = tl.load(columns + at, at < count, 0).to(tl.int64)
    logits = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, WIDTH, 64):
        along = first + tl.arange(0, 64)[None, :]
        left = tl.load(x + row * WIDTH + along, (row < rows) & (along < WIDTH), 0.0)
        right = tl.load(weight + column[:, None] * WIDTH + along, along < WIDTH, 0.0)
        logits = tl.dot(left, tl.trans(right), logits, input_precision="ieee")
    if bias is not None:
        logits += tl.load(bias + column).to(tl.float32)[None, :]
    tl.store(out + row * stride + column[None, :], logits, (row < rows) & (at < count)[None, :])


@triton.jit
def _swiglu(both: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(both + 2 * row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    up = tl.load(both + (2 * row + 1) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)


@triton.jit(do_not_specialize=["capacity"])
def _rotate_and_store(
    qkv: tl.tensor, positions: tl.tensor, slots: tl.tensor, cache: tl.tensor, capacity: tl.tensor,
    table: tl.tensor, query_gain: tl.tensor, query_eps: tl.tensor, key_gain: tl.tensor,
    key_eps: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    ROWS: tl.constexpr, KV_ROWS: tl.constexpr, PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Runs three programs per token: for its queries (in place), its keys and its values."""
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token).to(tl.int64)
    queries = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
    keys, values = queries + HEADS * DIM, queries + (HEADS + KV_HEADS) * DIM
    slot, plane = cache + tl.load(slots + token).to(tl.int64) * DIM, capacity.to(tl.int64) * DIM
    if tl.program_id(1) == 0:
        _turn(
            queries, queries, DIM, table, position, query_gain, query_eps, HEADS, DIM, ROWS, PAIRS
        )
    elif tl.program_id(1) == 1:
        _turn(keys, slot, plane, table, position, key_gain, key_eps, KV_HEADS, DIM, KV_ROWS, PAIRS)
    else:
        slot += KV_HEADS * plane
        _turn(values, slot, plane, None, position, None, 0.0, KV_HEADS, DIM, KV_ROWS, PAIRS)


@triton.jit
def _turn(
    source: tl.tensor, target: tl.tensor, stride: tl.tensor, table: tl.tensor, position: tl.tensor,
    gain: tl.tensor, eps: tl.tensor, HEADS: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:  # fmt: skip
    """Copies one token's heads, normed if there is a `gain` and rotated if there is a `table`."""
    head, low = tl.arange(0, ROWS)[:, None], tl.arange(0, PAIRS)[None, :]
    high = low + (DIM + 1) // 2
    is_low, is_high = low < (DIM + 1) // 2, high < DIM
    x = tl.load(source + head * DIM + low, (head < HEADS) & is_low, 0.0).to(tl.float32)
    y = tl.load(source + head * DIM + high, (head < HEADS) & is_high, 0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / DIM + eps)[:, None]
        x *= scale * tl.load(gain + low, is_low, 0.0).to(tl.float32)
        y *= scale * tl.load(gain + high, is_high, 0.0).to(tl.float32)
    if table is not None:
        cos = tl.load(table + position * DIM + low, is_low, 0.0)
        sin = tl.load(table + position * DIM + high, is_high, 0.0)
        x, y = x * cos - y * sin, y * cos + x * sin
    tl.debug_barrier()  # Warps may hold copies of a value: all have read before any overwrites.
    tl.store(target + head * stride + low, x, (head < HEADS) & is_low)
    tl.store(target + head * stride + high, y, (head < HEADS) & is_high)

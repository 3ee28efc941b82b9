"""Every kernel in plain torch, for any device and dtype. The fast ones are tested against these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..arrays import Array, Ints, expand
from .eager import run_eagerly
from .interface import (
    NO_CANDIDATE,
    Attend,
    AttentionMetadata,
    Norm,
    Normalize,
    Op,
    Program,
    Projection,
    Rotary,
    Scoring,
    Selected,
    SelectionTable,
    Support,
    Weights,
)
from .storage import refilled, release
from .transfer import upload

_PIECE = 1 << 22  # Work is chunked so that a temporary tensor has about this many elements.


class ReferenceKernels:
    description = "plain torch"

    def __init__(self, dtype: torch.dtype) -> None:
        self.activations = dtype

    def projection(self, weights: Weights) -> Projection:
        return Linear(weights)

    def attention(self, host: AttentionMetadata[Ints], device: AttentionMetadata[Tensor]) -> Attend:
        return partial(_attend, host, device)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        kv_heads = cache.shape[1]
        query, key, value = qkv.tensor_split([-2 * kv_heads, -kv_heads], dim=1)
        if rotary:
            angles = rotary.table[positions, None]
            query = _rotate(rms_norm(query, rotary.query_norm), angles)
            key = _rotate(rms_norm(key, rotary.key_norm), angles)
        cache[:, :, slots] = torch.stack([key, value]).transpose(1, 2).to(cache.dtype)
        return query

    def program(self, ops: Sequence[Op]) -> Program:
        return partial(run_eagerly, self, ops)


class Linear:
    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return _project(self.weights, x, residual)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        weights = self.weights
        if columns is None:
            out.copy_(_project(weights, x))
            return
        (index,) = upload([columns], x.device)
        bias = None if weights.bias is None else weights.bias[index]
        out[:, index] = _project(Weights(weights.weight[index], bias, weights.norm), x).float()

    def load(self, matrices: Sequence[Tensor], bias: Tensor | None) -> None:
        parts = refilled(self.weights.weight).split([len(matrix) for matrix in matrices])
        for part, matrix in zip(parts, matrices, strict=True):
            part.copy_(matrix)
        if self.weights.bias is not None and bias is not None:
            self.weights.bias.copy_(bias)

    def release(self) -> None:
        release(self.weights.weight)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps)


def activate(y: Tensor, weights: Weights, residual: Tensor | None) -> Tensor:
    """Applies the activation to a projection's output, then adds it to `residual`, if any."""
    if weights.activation == "relu":
        y = y.relu_()
    elif weights.activation == "swiglu":
        gate, up = y.chunk(2, dim=-1)
        y = functional.silu(gate) * up
    return y if residual is None else residual.add_(y)


def _project(weights: Weights, x: Tensor, residual: Tensor | None = None) -> Tensor:
    y = functional.linear(rms_norm(x, weights.norm), weights.weight, weights.bias)
    return activate(y, weights, residual)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.chunk(2, dim=-1), angles.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)


@dataclass(frozen=True)
class _Keys:
    """The keys that a run of one segment's tokens attends to."""

    shared: Tensor  # [s] slots
    private: Tensor  # [tokens, p] slots
    distance: Tensor  # [tokens, s + p] key position - query position
    seen: Tensor  # [tokens, s + p]


def _attend(
    host: AttentionMetadata[Ints],
    metadata: AttentionMetadata[Tensor],
    query: Tensor,
    cache: Tensor,
    scoring: Scoring,
) -> Tensor:
    out = query.new_empty(query.shape)
    _, heads, dim = query.shape
    for segment, (first, last) in enumerate(pairwise(host.token_bounds.tolist())):
        start = int(host.shared_bounds[segment])
        shared = metadata.shared[start : start + int(host.visible[first:last].max(initial=0))]
        depth = int(host.depth[first:last].max(initial=0))
        stride = max(1, _PIECE // (heads * (len(shared) + depth * dim) + 1))
        for piece in range(first, last, stride):
            tokens = slice(piece, min(piece + stride, last))
            keys = _keys(metadata, tokens, shared, depth)
            out[tokens] = _attend_piece(query[tokens], cache, keys, scoring)
    return out.flatten(1)


def _keys(metadata: AttentionMetadata[Tensor], tokens: slice, shared: Tensor, depth: int) -> _Keys:
    visible, depths = metadata.visible[tokens, None], metadata.depth[tokens, None]
    along = torch.arange(len(shared), device=shared.device).expand(len(visible), -1)
    down = torch.arange(depth, device=shared.device)
    # Padding repeats a slot that has been written: 0 times a stale NaN would be NaN.
    index = metadata.private_start[tokens, None] + torch.minimum(down, depths - 1)
    private = metadata.private[index.clamp(min=0)]
    if len(shared):
        private = private.where(depths > 0, shared[0])
    distance = torch.cat([along, visible + down], dim=1) - metadata.positions[tokens, None]
    return _Keys(shared, private, distance, torch.cat([along < visible, down < depths], dim=1))


def _attend_piece(query: Tensor, cache: Tensor, keys: _Keys, scoring: Scoring) -> Tensor:
    exact = torch.promote_types(query.dtype, torch.float32)
    shared_key, shared_value = cache[:, :, keys.shared].to(exact)  # [kv_heads, s, dim]
    own_key, own_value = cache[:, :, keys.private].to(exact)  # [kv_heads, tokens, p, dim]
    grouped = query.to(exact).unflatten(1, (cache.shape[1], -1)) * scoring.scale
    scores = torch.cat(
        [
            torch.einsum("thgd,hsd->thgs", grouped, shared_key),
            torch.einsum("thgd,htpd->thgp", grouped, own_key),
        ],
        dim=-1,
    ).flatten(1, 2)  # [tokens, heads, s + p]
    if scoring.softcap:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    if scoring.bias is not None:
        reach = scoring.bias.shape[1] // 2
        scores += scoring.bias[:, keys.distance.clamp(-reach, reach) + reach].transpose(0, 1)
    seen = keys.seen & (keys.distance > -scoring.window) if scoring.window else keys.seen
    weights = scores.masked_fill(~seen[:, None], -math.inf).softmax(-1)
    on_shared, on_own = weights.unflatten(1, grouped.shape[1:3]).tensor_split(
        [len(keys.shared)], -1
    )
    out = torch.einsum("thgs,hsd->thgd", on_shared, shared_value)
    return (out + torch.einsum("thgp,htpd->thgd", on_own, own_value)).flatten(1, 2)


def unpack_masks(masks: Tensor, vocab: int) -> Tensor:
    """int32 [rows, words] -> bool [rows, vocab]"""
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    return (masks.view(torch.uint8)[:, :, None] & bits).flatten(1)[:, :vocab] != 0


def legal_tokens(table: SelectionTable, vocab: int, device: torch.device) -> Tensor:
    """Returns a bool [rows, vocab] mask of the tokens that each row allows."""
    used, mask_rows = np.unique(table.mask_rows, return_inverse=True)
    words = np.full((len(used), -(-vocab // 32)), -1, np.int32)  # Row -1 allows everything.
    words[used >= 0] = table.masks[used[used >= 0]].view(np.int32)
    arrays: list[Array] = [words, mask_rows, table.list_starts < 0, *table.listed()]
    masks, owners, is_unlisted, rows, tokens = upload(arrays, device)
    legal = unpack_masks(masks, vocab)[owners].logical_and_(is_unlisted[:, None])
    return legal.index_put_((rows, tokens.long()), legal.new_ones(()))


def supported_tokens(support: Support, vocab: int, device: torch.device) -> Tensor:
    """Returns a bool [rows, vocab] mask of each row's support."""
    starts, firsts, owners = np.unique(support.starts, return_index=True, return_inverse=True)
    runs, places = expand(starts, support.stops[firsts])
    arrays: list[Array] = [starts < 0, runs, support.tokens[places], owners]
    is_whole, runs_of_tokens, tokens, runs_of_rows = upload(arrays, device)
    inside = is_whole[:, None].repeat(1, vocab)
    return inside.index_put_((runs_of_tokens, tokens.long()), inside.new_ones(()))[runs_of_rows]


def select(logits: Tensor, table: SelectionTable) -> Selected:
    vocab, device = logits.shape[1], logits.device
    rows, sums, normalize = upload([table.rows, table.sums, table.normalize], device)
    legal, stride = legal_tokens(table, vocab, device), max(1, _PIECE // vocab)
    support = supported_tokens(table.support, vocab, device) if table.support else None
    groups, totals = [], []
    for (first, last), count in zip(pairwise(table.group_bounds), table.counts, strict=True):
        best = torch.full((int(count),), NO_CANDIDATE, device=device)
        for start in range(first, last, stride):
            piece = slice(start, min(start + stride, last))
            values = logits[rows[piece]]
            if support is not None:
                values.masked_fill_(~support[piece], -math.inf)
            scores, total = _normalized(values, legal[piece], normalize[piece, None])
            keys = _encode_keys((scores + sums[piece, None]).flatten(), int(start - first) * vocab)
            best = torch.cat([best, keys]).topk(len(best)).values
            totals.append(total[:, 0])
        groups.append(best)
    return Selected(torch.cat(groups), torch.cat(totals))


def _normalized(logits: Tensor, legal: Tensor, normalize: Tensor) -> tuple[Tensor, Tensor]:
    masked = logits.masked_fill(~legal, -math.inf)
    total = torch.where(normalize == Normalize.LEGAL, masked, logits).logsumexp(-1, keepdim=True)
    total = total.masked_fill(normalize == Normalize.NOTHING, 0)
    # NaN comes from rows that are all -inf.
    return (masked - total).nan_to_num(nan=-math.inf, neginf=-math.inf), total


def _encode_keys(sums: Tensor, first_index: int) -> Tensor:
    bits = sums.view(torch.int32)
    index = torch.arange(first_index, first_index + len(sums), device=sums.device)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).long() << 32 | (~index & 0xFFFFFFFF)

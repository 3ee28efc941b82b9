"""Tree attention in two launches: the shared part on tensor cores, then each token's own part."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata, Scoring

_MOST_SPLITS = 16
_SPLIT_KEYS = 256  # A split with fewer keys than this is not worth the cost of merging it.
_NO_WINDOW = 1 << 30
_FLOOR = tl.constexpr(-1e30)  # the best score of a row that has seen no key; -inf would give NaN


@dataclass(frozen=True)
class _Plan:
    """A tile is a block of one segment's query rows; a row is one token's head within a group."""

    tile_bounds: Tensor  # [segments] where each segment's tiles end
    segments: Tensor  # [most tiles] each tile's segment
    splits: Tensor  # [] how many programs share a tile's keys
    most_splits: int
    programs: int


class TreeAttention:
    """One pass's attention. It is planned on the device, so one graph serves every batch."""

    def __init__(self, metadata: AttentionMetadata[Tensor], programs: int) -> None:
        self._metadata, self._programs = metadata, programs
        self._plans: dict[tuple[int, int, int], _Plan] = {}

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        metadata = self._metadata
        (tokens, heads, dim), (_, kv_heads, capacity, _) = query.shape, cache.shape
        group, wide = heads // kv_heads, max(16, triton.next_power_of_2(dim))
        # Tiles fit the shared memory of every card since Ampere, and an H100's twice over.
        # float32 has no tensor cores, and needs smaller ones to stay in registers.
        weight = wide * (2 if query.itemsize == 2 else 8)
        rows, keys = (min(64, max(16, room // weight)) for room in (32768, 16384))
        # Slots and keys share the stages: only from five on does a load overlap a multiply.
        stages = 5 if weight <= 256 and scoring.bias is None else 3
        if (shape := (kv_heads, group, rows)) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        plan = self._plans[shape]

        out = query.new_empty(plan.most_splits, tokens, heads * dim)
        totals = query.new_empty(plan.most_splits, tokens, heads, dtype=torch.float32)
        reach = 0 if scoring.bias is None else scoring.bias.shape[1] // 2
        common = (
            *(query, query.stride(0), cache, capacity, out, totals, tokens, plan.splits),
            *(metadata.positions, metadata.visible, scoring.scale, scoring.window or _NO_WINDOW),
            *(scoring.bias, reach, scoring.softcap, kv_heads, group, dim, wide),
        )
        _attend_shared[(plan.programs,)](
            *common, rows, keys, metadata.shared, metadata.shared_bounds, metadata.token_bounds,
            plan.segments, plan.tile_bounds, len(plan.tile_bounds), num_stages=stages,
        )  # fmt: skip
        _attend_private[(tokens, kv_heads)](
            *common, max(16, triton.next_power_of_2(group)), max(16, keys // 2),
            metadata.private, metadata.private_start, metadata.depth, num_stages=1,
        )  # fmt: skip
        return out[0]

    def _plan(self, kv_heads: int, group: int, rows: int) -> _Plan:
        metadata = self._metadata
        bounds = ((metadata.token_bounds.diff() * group + rows - 1) // rows).cumsum(0)
        full_tiles = triton.cdiv(len(metadata.visible) * group, rows)
        tiles = torch.arange(full_tiles + len(bounds), device=bounds.device)
        # Trunks are split only as far as that gives idle programs something to do.
        most_splits = min(max(self._programs // (full_tiles * kv_heads), 1), _MOST_SPLITS)
        idle = (self._programs // kv_heads) // bounds[-1].clamp(min=1)
        worthwhile = (metadata.visible.max() + _SPLIT_KEYS - 1) // _SPLIT_KEYS
        return _Plan(
            tile_bounds=bounds.int(),
            segments=torch.searchsorted(bounds, tiles, right=True, out_int32=True),
            splits=torch.minimum(idle, worthwhile).clamp(1, most_splits).int(),
            most_splits=most_splits,
            programs=max(self._programs, full_tiles * kv_heads),
        )


@triton.jit(do_not_specialize=["capacity", "tokens", "window", "segment_count"])
def _attend_shared(
    query: tl.tensor, stride: tl.tensor, cache: tl.tensor, capacity: tl.tensor, out: tl.tensor,
    totals: tl.tensor, tokens: tl.tensor, split_count: tl.tensor, positions: tl.tensor,
    visible: tl.tensor, scale: tl.tensor, window: tl.tensor, bias: tl.tensor, REACH: tl.constexpr,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, shared: tl.tensor,
    shared_bounds: tl.tensor, token_bounds: tl.tensor, segments: tl.tensor,
    tile_bounds: tl.tensor, segment_count: tl.tensor,
) -> None:  # fmt: skip
    """Writes each split's attention to `out`, and the log of its softmax's sum to `totals`."""
    tiles, splits = tl.load(tile_bounds + segment_count - 1), tl.load(split_count)
    dims = tl.arange(0, WIDE)[None, :]
    for item in range(tl.program_id(0), tiles * splits * KV_HEADS, tl.num_programs(0)):
        kv_head, split = item % KV_HEADS, item // KV_HEADS % splits
        tile = tiles - 1 - item // (KV_HEADS * splits)  # a prompt's last tiles take longest
        segment = tl.load(segments + tile)
        # Tiles are counted back from the segment's end, so the short one is a prompt's first.
        row = tl.load(token_bounds + segment + 1) * GROUP + tl.arange(0, ROWS)
        row -= (tl.load(tile_bounds + segment) - tile) * ROWS
        live = row >= tl.load(token_bounds + segment) * GROUP
        token, head = (row // GROUP).to(tl.int64), kv_head * GROUP + row % GROUP
        seen = tl.load(visible + token, live, 0)
        position = tl.load(positions + token, live, 0)
        inside = live[:, None] & (dims < DIM)
        q = tl.load(query + (token * stride + head * DIM)[:, None] + dims, inside, 0.0)

        last = tl.max(seen)
        first = tl.maximum(tl.min(tl.where(live, position, last)) - window + 1, 0)
        share = tl.cdiv(last - first, splits * KEYS) * KEYS
        start = first + split * share
        best, total, mixed = _absorb(
            tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32),
            tl.zeros([ROWS, WIDE], tl.float32), q, cache, capacity, kv_head,
            shared + tl.load(shared_bounds + segment), start, tl.minimum(start + share, last),
            seen, position, tl.where(live, head, 0), scale, window, bias,
            REACH, SOFTCAP, KV_HEADS, DIM, WIDE, KEYS,
        )  # fmt: skip
        total = tl.maximum(total, 1e-9)  # it is 0 where no key was seen
        place = (split * tokens + token) * (KV_HEADS * GROUP) + head
        tl.store(out + place[:, None] * DIM + dims, mixed / total[:, None], inside)
        tl.store(totals + place, best + tl.log(total), live)


@triton.jit(do_not_specialize=["capacity", "tokens", "window"])
def _attend_private(
    query: tl.tensor, stride: tl.tensor, cache: tl.tensor, capacity: tl.tensor, out: tl.tensor,
    totals: tl.tensor, tokens: tl.tensor, split_count: tl.tensor, positions: tl.tensor,
    visible: tl.tensor, scale: tl.tensor, window: tl.tensor, bias: tl.tensor, REACH: tl.constexpr,
    SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    WIDE: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, private: tl.tensor,
    private_start: tl.tensor, depths: tl.tensor,
) -> None:  # fmt: skip
    """Merges one token's splits, attends to its private slots, and writes to the first split."""
    token, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    depth, splits = tl.load(depths + token), tl.load(split_count)
    if (depth == 0) & (splits == 1):
        return
    position = tl.load(positions + token) - tl.load(visible + token)  # within its own slots
    slots = private + tl.load(private_start + token)
    row, dims = tl.arange(0, ROWS), tl.arange(0, WIDE)[None, :]
    live, head = row < GROUP, kv_head * GROUP + row
    inside = live[:, None] & (dims < DIM)
    q = tl.load(query + (token * stride + head * DIM)[:, None] + dims, inside, 0.0)

    best, total = tl.full([ROWS], _FLOOR, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDE], tl.float32)
    for split in range(splits):
        place = (split * tokens + token) * (KV_HEADS * GROUP) + head
        score = tl.load(totals + place, live, 0.0)
        part = tl.load(out + place[:, None] * DIM + dims, inside, 0.0).to(tl.float32)
        higher = tl.maximum(best, score)
        fade, weight = tl.exp(best - higher), tl.exp(score - higher)
        mixed = mixed * fade[:, None] + part * weight[:, None]
        best, total = higher, total * fade + weight

    each = tl.zeros([ROWS], tl.int32)
    _, total, mixed = _absorb(
        best, total, mixed, q, cache, capacity, kv_head,
        slots, tl.maximum(position - window + 1, 0), depth,
        each + depth, each + position, tl.where(live, head, 0), scale, window, bias,
        REACH, SOFTCAP, KV_HEADS, DIM, WIDE, KEYS,
    )  # fmt: skip
    tl.debug_barrier()  # every warp has read the first split
    first = token * (KV_HEADS * GROUP) + head
    tl.store(out + first[:, None] * DIM + dims, mixed / total[:, None], inside)


@triton.jit
def _absorb(
    best: tl.tensor, total: tl.tensor, mixed: tl.tensor, q: tl.tensor, cache: tl.tensor,
    capacity: tl.tensor, kv_head: tl.tensor, slots: tl.tensor, start: tl.tensor, stop: tl.tensor,
    seen: tl.tensor, position: tl.tensor, head: tl.tensor, scale: tl.tensor, window: tl.tensor,
    bias: tl.tensor, REACH: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr,
    DIM: tl.constexpr, WIDE: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds `slots[start:stop]` to an online softmax. Each row sees the first `seen` slots."""
    dims = tl.arange(0, WIDE)[None, :]
    keys = cache + capacity.to(tl.int64) * kv_head * DIM
    values = keys + capacity.to(tl.int64) * KV_HEADS * DIM
    for block in range(start, stop, KEYS):
        index = block + tl.arange(0, KEYS)
        place = tl.load(slots + index, index < stop, 0).to(tl.int64)[:, None] * DIM + dims
        inside = (index < stop)[:, None] & (dims < DIM)
        k, v = tl.load(keys + place, inside, 0.0), tl.load(values + place, inside, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if SOFTCAP != 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP  # tanh
        if bias is not None:
            distance = tl.minimum(tl.maximum(index[None, :] - position[:, None], -REACH), REACH)
            scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + distance)
        near = index[None, :] > (position - window)[:, None]
        scores = tl.where(near & (index[None, :] < seen[:, None]), scores, float("-inf"))
        higher = tl.maximum(best, tl.max(scores, 1))
        fade, weights = tl.exp(best - higher), tl.exp(scores - higher[:, None])
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
        best, total = higher, total * fade + tl.sum(weights, 1)
    return best, total, mixed

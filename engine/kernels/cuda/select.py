"""The beam-search kernel on a GPU: three launches for rows with lists, and five for the others.

Each row is scored once, and gives a key for each token of its list, or else for each block of its
tokens. A group's best `count` tokens lie in the `count` blocks whose own best rank highest, so only
those blocks are opened (expanded into a key per token). A block is a run of indices, so its key is
its best sum and first index.

The best keys of a group are found in two launches. The first keeps the best keys of each slice. The
second ranks each kept key by counting the kept keys above it.
"""

from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ...arrays import Array, Ints, expand, offsets
from ..interface import NO_CANDIDATE, Normalize, Selected, SelectionTable, Support
from ..transfer import upload

_BLOCK = 128  # tokens
_SCANNED = 32  # blocks that a program reads at once
_SLICE = 8192  # keys, unless that would make a group keep more than _MOST_KEPT
_MOST_KEPT = 8192  # keys per group; ranking them takes quadratic time
_PLACED = 32  # keys that one program ranks
_TILE = 1024  # keys that a program reads at once

_NOTHING, _ALL, _LEGAL = (tl.constexpr(kind.value) for kind in Normalize)
_NO_KEY = tl.constexpr(NO_CANDIDATE)
_NOT_OPENED = -1  # replaces a group's first row when its keys stand for tokens, not blocks


@dataclass(frozen=True)
class _Round:
    """The tasks that find some groups' best keys: a row of int64 for each program."""

    slices: Ints  # start, stop, how many to keep, and where they go
    places: Ints  # its group's kept start and stop, its first key, the count, the target, first row
    stop: int  # the end of the scratch memory used so far


def select(logits: Tensor, table: SelectionTable) -> Selected:
    vocab, is_listed = logits.shape[1], table.list_starts >= 0
    sizes = np.where(is_listed, table.list_stops - table.list_starts, triton.cdiv(vocab, _BLOCK))
    key_bounds, result_bounds = offsets(sizes), offsets(table.counts)
    rounds = _plan(table, key_bounds[table.group_bounds], result_bounds[:-1])

    ranks = expand(np.zeros_like(table.counts), np.diff(table.group_bounds))[1]
    columns = [table.rows, table.mask_rows, table.normalize, table.list_starts, sizes, ranks]
    over = _softmax_lists(table)
    columns += [over.starts, over.stops - over.starts]
    arrays: list[Array] = [table.sums, table.masks.view(np.int32), over.tokens]
    arrays += [np.stack([*columns, key_bounds[:-1]], axis=1, dtype=np.int64)]
    arrays += [tasks for each in rounds for tasks in (each.slices, each.places)]
    sums, masks, lists, rows, *tasks = upload(arrays, logits.device)

    keys = logits.new_empty(rounds[-1].stop, dtype=torch.int64)
    results = logits.new_empty(int(result_bounds[-1]), dtype=torch.int64)
    totals = logits.new_empty(len(rows))
    source = (logits, logits.stride(0), vocab, rows, masks, sums, totals)
    _score_rows[(len(rows),)](*source, lists, keys, _BLOCK, _SCANNED, _TILE, num_warps=8)
    for slices, places in zip(tasks[::2], tasks[1::2], strict=True):
        _keep_best[(len(slices),)](keys, slices, 4 * _TILE, num_warps=8)
        _place[(len(places),)](*source, keys, places, results, _BLOCK, _PLACED, _TILE // 4)
    return Selected(results, totals)


def _softmax_lists(table: SelectionTable) -> Support:
    """Returns the rows that are normalized over a list: their legal one, or their support.

    Its tokens begin with the table's `lists`.
    """
    is_own = table.normalize == Normalize.LEGAL
    starts, stops = np.where(is_own, [table.list_starts, table.list_stops], -1)
    if table.support is None:
        return Support(starts, stops, table.lists)
    support, first = table.support, len(table.lists)
    uses = (table.normalize == Normalize.ALL) & (support.starts >= 0)
    starts[uses], stops[uses] = first + support.starts[uses], first + support.stops[uses]
    return Support(starts, stops, np.concatenate([table.lists, support.tokens]))


def _plan(table: SelectionTable, bounds: Ints, result_starts: Ints) -> list[_Round]:
    """Plans the rounds that find each group's best keys. Groups with blocks take a second round.

    `bounds` delimits each group's keys.
    """
    first_rows, counts, sizes = table.group_bounds[:-1], table.counts, np.diff(bounds)
    has_blocks = table.list_starts[first_rows] < 0
    # No more blocks are opened than there are, so their keys take at most twice the logits' memory.
    blocks = np.minimum(counts, sizes) * has_blocks
    opened = bounds[-1] + _BLOCK * offsets(blocks)
    first = _round(
        bounds[:-1],
        sizes,
        np.where(has_blocks, blocks, counts),
        np.where(has_blocks, opened[:-1], result_starts),
        np.where(has_blocks, first_rows, _NOT_OPENED),
        int(opened[-1]),
    )
    if not len(again := np.flatnonzero(has_blocks)):
        return [first]
    tokens = opened[again], _BLOCK * blocks[again], counts[again], result_starts[again]
    return [first, _round(*tokens, np.full(len(again), _NOT_OPENED), first.stop)]


def _round(
    starts: Ints, sizes: Ints, counts: Ints, targets: Ints, first_rows: Ints, free: int
) -> _Round:
    """Plans one round. Each array has a value per group. Scratch memory is free from `free` on."""
    cuts = np.maximum(1, np.minimum(-(-sizes // _SLICE), _MOST_KEPT // counts))
    length = -(-sizes // cuts)
    kept = np.minimum(counts, length)
    kept_bounds = free + offsets(cuts * kept)
    group, cut = expand(np.zeros_like(cuts), cuts)
    start = starts[group] + cut * length[group]
    stop = np.minimum(start + length[group], (starts + sizes)[group])
    slices = [start, stop, kept[group], kept_bounds[group] + cut * kept[group]]

    group, part = expand(np.zeros_like(cuts), -(-np.maximum(cuts * kept, counts) // _PLACED))
    places = [kept_bounds[group], kept_bounds[group + 1], part * _PLACED]
    places += [counts[group], targets[group], first_rows[group]]
    tasks = (np.stack(columns, axis=1, dtype=np.int64) for columns in (slices, places))
    return _Round(next(tasks), next(tasks), int(kept_bounds[-1]))


# The columns of `rows`.
_LOGITS, _MASK, _NORMALIZE, _LIST, _SIZE, _RANK = map(tl.constexpr, range(6))
_OVER, _OVER_SIZE, _KEYS, _COLUMNS = map(tl.constexpr, range(6, 10))  # _OVER: see `_softmax_lists`


@triton.jit
def _score_rows(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows: tl.tensor, masks: tl.tensor,
    sums: tl.tensor, totals: tl.tensor, lists: tl.tensor, keys: tl.tensor,
    BLOCK: tl.constexpr, BLOCKS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Computes one row's log-sum-exp, and the keys of its listed tokens or its blocks."""
    number = tl.program_id(0).to(tl.int64)
    row = rows + number * _COLUMNS
    normalize, mask_row = tl.load(row + _NORMALIZE), tl.load(row + _MASK)
    list_start, size = tl.load(row + _LIST), tl.load(row + _SIZE)
    values, own = logits + tl.load(row + _LOGITS) * stride, keys + tl.load(row + _KEYS)
    over, over_size = tl.load(row + _OVER), tl.load(row + _OVER_SIZE)
    is_listed = list_start >= 0

    # A listed row reads its other logits only to normalize over them.
    scanned = tl.where(is_listed & ((normalize != _ALL) | (over >= 0)), 0, tl.cdiv(vocab, BLOCK))
    top, mass = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    for first in range(0, scanned, BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
        x = tl.load(values + token, token < vocab, float("-inf"))
        masked = x
        if mask_row >= 0:
            masked = _mask(x, masks, mask_row, token, token < vocab, vocab)
        if list_start < 0:  # The block's best logit is stored where its key will go.
            best = tl.max(tl.where(masked == masked, masked, float("-inf")), 1)
            tl.store(own + block, best.to(tl.int32, bitcast=True).to(tl.int64), block < size)
        if over < 0:
            top, mass = _add_mass(top, mass, tl.where(normalize == _LEGAL, masked, x))
    for first in range(0, over_size, TILE):
        at = first + tl.arange(0, TILE)
        listed = tl.load(lists + over + at, at < over_size, 0)
        top, mass = _add_mass(top, mass, tl.load(values + listed, at < over_size, float("-inf")))
    total = tl.where(normalize == _NOTHING, 0.0, _finite(top) + tl.log(mass))
    tl.store(totals + number, total)

    beam_sum, first_index = tl.load(sums + number), tl.load(row + _RANK) * vocab
    for first in range(0, size, TILE):
        tl.debug_barrier()  # Other warps have stored the best logits.
        at = first + tl.arange(0, TILE)
        if is_listed:
            index = tl.load(lists + list_start + at, at < size, 0).to(tl.int64)
            logit = tl.load(values + index, at < size, 0.0)
        else:
            index = at.to(tl.int64) * BLOCK
            logit = tl.load(own + at, at < size, 0).to(tl.int32).to(tl.float32, bitcast=True)
        tl.debug_barrier()  # All have read them before any overwrites.
        tl.store(own + at, _key(logit - total + beam_sum, first_index + index), at < size)


@triton.jit
def _keep_best(keys: tl.tensor, slices: tl.tensor, TILE: tl.constexpr) -> None:
    """Copies one slice's best keys in no order, and pads them to their count."""
    task = slices + tl.program_id(0).to(tl.int64) * 4
    start, stop, count = tl.load(task), tl.load(task + 1), tl.load(task + 2)
    kept, along = keys + tl.load(task + 3), tl.arange(0, TILE)

    low, high = tl.full([], ~_NO_KEY, tl.int64), tl.full([], _NO_KEY, tl.int64)
    above = tl.zeros([], tl.int64)  # how many keys are above `low`
    for first in range(start, stop, TILE):
        key = tl.load(keys + first + along, first + along < stop, _NO_KEY)
        low = tl.minimum(low, tl.min(tl.where(key > _NO_KEY, key - 1, low)))
        high = tl.maximum(high, tl.max(key))
        above += tl.sum((key > _NO_KEY).to(tl.int32))
    # Bisects for a threshold with exactly `count` keys above it. There is one, as all keys differ.
    while (above > count) & (low + 1 < high):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        hits = tl.zeros([TILE], tl.int32)
        for first in range(start, stop, TILE):
            key = tl.load(keys + first + along, first + along < stop, _NO_KEY)
            hits += (key > middle).to(tl.int32)
        found = tl.sum(hits).to(tl.int64)
        low, high = tl.where(found >= count, middle, low), tl.where(found >= count, high, middle)
        above = tl.where(found >= count, found, above)

    written = tl.zeros([], tl.int64)
    for first in range(start, stop, TILE):
        key = tl.load(keys + first + along, first + along < stop, _NO_KEY)
        stays = (key > low).to(tl.int32)
        place = written + tl.cumsum(stays, 0) - 1
        tl.store(kept + place, key, (stays != 0) & (place < count))
        written += tl.sum(stays)
    for first in range(written, count, TILE):
        tl.store(kept + first + along, tl.full([TILE], _NO_KEY, tl.int64), first + along < count)


@triton.jit
def _place(
    logits: tl.tensor, stride: tl.tensor, vocab: tl.tensor, rows: tl.tensor, masks: tl.tensor,
    sums: tl.tensor, totals: tl.tensor, keys: tl.tensor, places: tl.tensor, results: tl.tensor,
    BLOCK: tl.constexpr, PLACED: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Ranks some kept keys. Winning tokens go to `results`, and winning blocks are opened."""
    task = places + tl.program_id(0).to(tl.int64) * 6
    start, stop, count = tl.load(task), tl.load(task + 1), tl.load(task + 3)
    target, first_row = tl.load(task + 4), tl.load(task + 5)
    at = tl.load(task + 2) + tl.arange(0, PLACED)
    own = tl.load(keys + start + at, start + at < stop, _NO_KEY)

    beaten, real = tl.zeros([PLACED, TILE], tl.int32), tl.zeros([TILE], tl.int32)
    for first in range(start, stop, TILE):
        along = first + tl.arange(0, TILE)
        key = tl.load(keys + along, along < stop, _NO_KEY)
        beaten += (key[None, :] > own[:, None]).to(tl.int32)
        real += (key > _NO_KEY).to(tl.int32)
    place = tl.sum(beaten, 1).to(tl.int64)
    wins = (own > _NO_KEY) & (place < count)
    pads = (at >= tl.sum(real)) & (at < count)  # the places that no key takes

    if first_row < 0:
        tl.store(results + target + place, own, wins)
        tl.store(results + target + at, tl.full([PLACED], _NO_KEY, tl.int64), pads)
    else:
        index, within = (~own & 0xFFFFFFFF)[:, None], tl.arange(0, BLOCK)[None, :]
        number, token, opens = first_row + index // vocab, index % vocab + within, wins[:, None]
        inside, row = opens & (token < vocab), rows + number * _COLUMNS
        values = logits + tl.load(row + _LOGITS, opens, 0) * stride
        mask_row = tl.load(row + _MASK, opens, -1)
        x = tl.load(values + token, inside, float("-inf"))
        x = _mask(x, masks, mask_row, token, inside & (mask_row >= 0), vocab)
        scores = x - tl.load(totals + number, opens, 0.0) + tl.load(sums + number, opens, 0.0)
        blocks = keys + target + within
        tl.store(blocks + place[:, None] * BLOCK, _key(scores, index + within), opens)
        none = tl.full([PLACED, BLOCK], _NO_KEY, tl.int64)
        tl.store(blocks + at[:, None] * BLOCK, none, pads[:, None])


@triton.jit
def _mask(
    x: tl.tensor, masks: tl.tensor, mask_row: tl.tensor, token: tl.tensor, inside: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:  # fmt: skip
    word = tl.load(masks + mask_row * tl.cdiv(vocab, 32) + (token >> 5), inside, -1)
    return tl.where((word >> (token & 31)) & 1 != 0, x, float("-inf"))


@triton.jit
def _add_mass(top: tl.tensor, mass: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds `x` to an online log-sum-exp. Returns the maximum and the sum of exp(x - maximum)."""
    higher = tl.maximum(top, tl.max(x))
    shift = _finite(higher)
    return higher, mass * tl.exp(top - shift) + tl.sum(tl.exp(x - shift))


@triton.jit
def _finite(top: tl.tensor) -> tl.tensor:
    """Returns the shift to subtract before `exp`: `top`, or 0 for -inf, which would give NaN."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def _key(score: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Packs a score and an index into a sortable key. A score of -inf or NaN gives `_NO_KEY`."""
    bits = tl.minimum(score, 3.4028234663852886e38).to(tl.int32, bitcast=True)
    key = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | (~index & 0xFFFFFFFF)
    return tl.where(score > float("-inf"), key, _NO_KEY)

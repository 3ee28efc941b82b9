"""Every numba kernel against its reference."""

import math
import os
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from hornbeam.engine.arrays import offsets
from hornbeam.engine.kernels import reference
from hornbeam.engine.kernels.cpu.layers import CpuKernels
from hornbeam.engine.kernels.cpu.memory import Workspace
from hornbeam.engine.kernels.cpu.projections import OneDnnLinear, PanelLinear
from hornbeam.engine.kernels.cpu.select import select
from hornbeam.engine.kernels.interface import (
    BIAS_MARGIN,
    AttentionMetadata,
    Inputs,
    Norm,
    Normalize,
    Rotary,
    Scoring,
    SelectionTable,
    Support,
    Weights,
    decode_keys,
)
from hornbeam.engine.model.layers import AttentionBlock, FeedForward, TransformerLayer, decoder_ops

PLAIN = reference.ReferenceKernels(torch.float64)
DTYPES = [torch.float32, torch.bfloat16]
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 3e-2}
quick = settings(max_examples=60, deadline=None, derandomize=True)
seeds = st.integers(0, 1 << 30)
threads = st.integers(1, 5)  # Work is shared out by this number, whatever threads there are.


def drawing(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator)


def close(actual, expected, tolerance):
    scale = float(expected.abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance * max(scale, 1))


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "onednn"])
@quick
@given(
    seed=seeds,
    shape=st.tuples(
        st.sampled_from([0, 1, 5, 7, 40, 300]), st.integers(1, 400), st.integers(1, 150)
    ),
    has=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    activation=st.sampled_from([None, "relu", "swiglu"]),
    threads=threads,
)
def test_projection_equals_reference(kind, seed, shape, has, activation, threads):
    draw, (rows, depth, width), (bias, norm, residual) = drawing(seed), shape, has
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    outputs = width * (2 if activation == "swiglu" else 1)
    parts = [
        part.to(dtype) for part in (draw(outputs, depth) / depth**0.5, draw(outputs), draw(depth))
    ]

    def weights(weight, offset, gain):
        return Weights(
            weight, offset if bias else None, Norm(gain, 1e-5) if norm else None, activation
        )

    space = Workspace(dtype, torch.int8 if kind == "int8" else dtype)
    space.threads = threads
    if kind == "onednn" and not (rows and OneDnnLinear.works(dtype)):
        return
    own = weights(*parts)
    project = OneDnnLinear(own) if kind == "onednn" else PanelLinear(own, space)
    x, before = draw(rows, depth), draw(rows, width)
    plain = PLAIN.projection(weights(*(part.double() for part in parts)))
    expected = plain(x.double(), before.double() if residual else None)
    actual = project(x, before if residual else None)
    close(actual, expected, 3e-2 if kind == "int8" else TOLERANCE[dtype])


@quick
@given(
    seed=seeds, rows=st.sampled_from([1, 5, 7, 40, 300]), depth=st.integers(1, 200), threads=threads
)
def test_weights_that_fit_16_bits_take_half_the_room_and_change_no_result(
    seed, rows, depth, threads
):
    draw, space = drawing(seed), Workspace(torch.float32, torch.float32)
    weight, x, space.threads = draw(150, depth).bfloat16().float(), draw(rows, depth), threads
    narrow = PanelLinear(Weights(weight), space)
    weight[-1, -1] = 1 + 2**-20  # It has no bfloat16, and bears only on the last output.
    wide = PanelLinear(Weights(weight), space)
    sizes = [each.memory.nbytes for each in (narrow, wide)]
    assert 2 * sizes[0] == sizes[1]
    assert torch.equal(narrow(x)[:, :-1], wide(x)[:, :-1])


def test_int8_sums_cannot_overflow():
    x, weight = torch.ones(1, 8192), torch.ones(1, 8192)
    project = PanelLinear(Weights(weight), Workspace(torch.float32, torch.int8))
    assert float(project(x)) == pytest.approx(8192, rel=1e-3)


@quick
@given(seed=seeds, columns=st.sets(st.integers(0, 999), max_size=20))
def test_sparse_head_gives_the_full_heads_values(seed, columns):
    draw, columns = drawing(seed), np.array(sorted(columns), np.int64)
    head, x = (
        CpuKernels(torch.float32, False).projection(Weights(draw(1000, 24), draw(1000))).head,
        draw(7, 24),
    )
    full, sparse = torch.empty(7, 1000), torch.full((7, 1000), math.nan)
    head(x, full)
    head(x, sparse, columns)
    assert torch.equal(sparse[:, columns], full[:, columns])


@st.composite
def metadatas(draw):
    """Prompt chunks, beams of mixed depths, and segments that see everything, in one pass."""
    visible, depth, positions, sizes, lengths = [], [], [], [], []
    for _ in range(draw(st.integers(1, 3))):
        size, length = (
            draw(st.sampled_from([1, 2, 5, 19, 70, 140])),
            draw(st.sampled_from([0, 3, 64, 333])),
        )
        kind = draw(st.sampled_from(["chunk", "beams", "encoder"]))
        if kind == "beams":
            depths = draw(st.lists(st.integers(1, 40), min_size=size, max_size=size))
            visible += [length] * size
            depth += depths
            positions += [length + d - 1 for d in depths]
        else:
            length += size
            visible += range(length - size + 1, length + 1) if kind == "chunk" else [length] * size
            depth += [0] * size
            positions += range(length - size, length)
        sizes.append(size)
        lengths.append(length)
    random = np.random.default_rng(draw(seeds))
    shared, private = (random.integers(0, 500, sum(counts) + 1) for counts in (lengths, depth))
    arrays = positions, visible, depth, offsets(depth)[:-1], offsets(sizes), offsets(lengths)
    return AttentionMetadata(*(np.array(array, np.int32) for array in (*arrays, shared, private)))


@pytest.mark.parametrize("dtype", DTYPES)
@quick
@given(
    seed=seeds,
    metadata=metadatas(),
    shape=st.tuples(st.integers(1, 3), st.integers(1, 4), st.sampled_from([5, 16, 24, 64, 80])),
    window=st.sampled_from([0, 0, 1, 7, 100]),
    softcap=st.sampled_from([0.0, 0.0, 1.5]),
    has_bias=st.booleans(),
    threads=threads,
)
def test_attention_equals_reference(
    dtype, seed, metadata, shape, window, softcap, has_bias, threads
):
    draw, (kv_heads, group, dim) = drawing(seed), shape
    query, cache = (
        draw(len(metadata.depth), kv_heads * group, dim),
        draw(2, kv_heads, 501, dim).to(dtype),
    )
    cache[:, :, 500] = math.nan  # never written, and next to slots that are
    scoring = Scoring(
        2 * dim**-0.5,
        window,
        softcap,
        pad(draw(kv_heads * group, 19), [BIAS_MARGIN] * 2, "replicate") if has_bias else None,
    )
    tensors = AttentionMetadata(*map(torch.from_numpy, vars(metadata).values()))
    kernels = CpuKernels(dtype, False)
    kernels._space.threads = threads
    expected = PLAIN.attention(metadata, tensors)(query.double(), cache.double(), scoring)
    close(kernels.attention(metadata, tensors)(query, cache, scoring), expected, TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@quick
@given(
    seed=seeds,
    tokens=st.sampled_from([1, 9, 200]),
    shape=st.tuples(st.integers(0, 4), st.integers(1, 3), st.sampled_from([2, 10, 32, 72])),
    kind=st.sampled_from(["none", "rotary", "normed"]),
)
def test_rotate_and_store_equals_reference(dtype, seed, tokens, shape, kind):
    draw, (heads, kv_heads, dim), random = drawing(seed), shape, np.random.default_rng(seed)
    norms = [Norm(draw(dim), 1e-6), Norm(draw(dim), 1e-3)] if kind == "normed" else []
    rotary = None if kind == "none" else Rotary(draw(50, dim), *norms)
    qkv, cache = draw(tokens, heads + 2 * kv_heads, dim), draw(2, kv_heads, 300, dim).to(dtype)
    where = [
        torch.tensor(x).int()
        for x in (random.integers(0, 50, tokens), random.permutation(300)[:tokens])
    ]
    expected_cache = cache.double()
    expected = PLAIN.rotate_and_store(qkv.double(), *where, expected_cache, rotary)
    close(CpuKernels(dtype, False).rotate_and_store(qkv, *where, cache, rotary), expected, 2e-5)
    close(cache, expected_cache, TOLERANCE[dtype])


@settings(quick, max_examples=40)
@given(
    seed=seeds,
    metadata=metadatas(),
    group=st.integers(1, 3),
    hidden=st.sampled_from([7, 200]),
    has=st.tuples(st.booleans(), st.booleans()),
    kept=st.sampled_from([0, 3, 250]),  # with repeats, and maybe more than there are tokens
    threads=threads,
)
def test_a_program_equals_its_references_in_turn(seed, metadata, group, hidden, has, kept, threads):
    count, width, dim, (has_cross, has_post_norm) = len(metadata.depth), 21, 10, has
    tensors = AttentionMetadata(*map(torch.from_numpy, vars(metadata).values()))
    slots = torch.arange(count).int()
    keep = torch.from_numpy(np.random.default_rng(seed).integers(0, count, kept, np.int32))

    def run(kernels):
        draw, dtype = drawing(seed), kernels.activations
        norm, rotary = Norm(draw(width), 1e-5), Rotary(draw(600, dim) / 2)
        post_norm = torch.tanh if has_post_norm else None

        def linear(outputs, depth, *rest):
            weight = (draw(outputs, depth) / depth**0.5).to(dtype)
            return kernels.projection(Weights(weight, None, *rest))

        def block(heads, scoring):
            project, out = linear(heads * dim, width, norm), linear(width, group * dim)
            return AttentionBlock(project, scoring, out, rotary, post_norm)

        layers = [
            TransformerLayer(
                block(group + 2, Scoring(0.1, window=300)),
                FeedForward(
                    linear(2 * hidden, width, norm, "swiglu"),
                    linear(width, hidden),
                    between=[linear(hidden, hidden, None, "relu") for _ in range(between)],
                ),
                block(group, Scoring(0.3)) if has_cross else None,
            )
            for between in (0, 2)
        ]
        x, cache = draw(count, width).to(dtype), draw(2, 2, 1, 500, dim).to(dtype)
        inputs = Inputs(slots, slots, keep, tensors.positions, kernels.attention(metadata, tensors))
        return kernels.program(decoder_ops(layers))(x, list(cache), inputs, inputs), cache

    kernels = CpuKernels(torch.float32, False)
    kernels._space.threads = threads
    for actual, expected in zip(run(kernels), run(PLAIN), strict=True):
        close(actual, expected, 1e-4)


def test_a_group_of_heads_may_be_larger_than_a_tile():
    draw, bounds, none = drawing(0), np.array([0, 2], np.int32), np.zeros(2, np.int32)
    shared = np.arange(30, dtype=np.int32)
    metadata = AttentionMetadata(
        bounds + 27, bounds + 28, none, none, bounds, bounds * 15, shared, none
    )
    tensors = AttentionMetadata(*map(torch.from_numpy, vars(metadata).values()))
    query, cache, scoring = draw(2, 200, 8), draw(2, 1, 30, 8), Scoring(0.5)
    actual = CpuKernels(torch.float32, False).attention(metadata, tensors)(query, cache, scoring)
    close(actual, PLAIN.attention(metadata, tensors)(query.double(), cache.double(), scoring), 2e-5)


@settings(quick, max_examples=200)
@given(
    seed=seeds,
    vocab=st.sampled_from([1, 7, 16, 33, 100, 2051]),
    groups=st.lists(st.tuples(st.integers(1, 6), st.integers(1, 40)), min_size=1, max_size=4),
    density=st.sampled_from([0.0, 0.02, 0.5, 1.0]),
    threads=threads,
)
def test_select_equals_reference(seed, vocab, groups, density, threads):
    random, (sizes, counts) = np.random.default_rng(seed), np.array(groups).T
    rows = int(sizes.sum())
    # On a coarse grid, many candidates of a row tie exactly, and no others come close.
    logits = random.integers(-12, 12, (rows, vocab)).astype(np.float32) / 2
    logits[random.random(logits.shape) < 0.1] = logits[random.random(rows) < 0.15] = -np.inf
    legal = random.random((rows, -(-vocab // 32) * 32)) < density
    normalize, is_masked = random.integers(0, 3, rows), random.random(rows) < 0.6
    logits[(is_masked & (normalize == Normalize.LEGAL))[:, None] & ~legal[:, :vocab]] = np.nan
    order = random.permutation(rows)
    # Half of the restricted rows get their legal tokens as a list, the others as a mask.
    is_listed = (is_masked & (random.random(rows) < 0.5))[order]
    owners, tokens = np.nonzero(legal[order, :vocab])
    lists = owners.searchsorted(np.arange(rows + 1))
    # Some rows are normalized over their legal tokens and a few more. The rest are then not read.
    inside = (legal[:, :vocab] | (random.random(logits.shape) < 0.3))[order]
    has_support = (is_masked & (normalize == Normalize.ALL) & (random.random(rows) < 0.5))[order]
    logits[order] = np.where(has_support[:, None] & ~inside, np.nan, logits[order])
    runs = np.where(
        has_support, np.stack([offsets(inside.sum(1))[at:][:rows] for at in (0, 1)]), -1
    )
    table = SelectionTable(
        rows=order,
        sums=-random.random(rows, np.float32) * (normalize[order] != Normalize.NOTHING),
        normalize=normalize[order],
        mask_rows=np.where(is_masked[order] & ~is_listed, order, -1),
        masks=np.packbits(legal, axis=1, bitorder="little").view(np.uint32),
        list_starts=np.where(is_listed, lists[:-1], -1),
        list_stops=np.where(is_listed, lists[1:], -1),
        lists=tokens.astype(np.int32),
        group_bounds=offsets(sizes),
        counts=counts,
        support=Support(*runs, np.nonzero(inside)[1].astype(np.int32))
        if has_support.any()
        else None,
    )
    with patch("hornbeam.engine.kernels.cpu.select.thread_count", lambda: threads):
        fast = select(torch.from_numpy(logits), table)
    plain = reference.select(torch.from_numpy(logits), table)
    (sums, places), (right_sums, right_places) = (
        decode_keys(each.keys.numpy()) for each in (fast, plain)
    )
    finite = plain.totals.isfinite()
    np.testing.assert_allclose(fast.totals[finite], plain.totals[finite], atol=3e-6)
    np.testing.assert_allclose(sums, right_sums, atol=3e-6)
    np.testing.assert_array_equal(places[sums > -np.inf], right_places[sums > -np.inf])


@pytest.mark.slow
@pytest.mark.skipif("NUMBA_CPU_NAME" in os.environ, reason="this is that run")
def test_kernels_are_right_on_a_cpu_without_avx512_or_bfloat16(tmp_path):
    plainest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        __file__,
        "-k",
        "dtype1 or bfloat16 or int8 or select",
    ]
    run = subprocess.run(command, env=os.environ | plainest, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout

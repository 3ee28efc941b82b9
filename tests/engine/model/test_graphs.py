"""The padded pass over a fixed buffer. On a CPU it runs uncaptured, on the reference kernels."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hornbeam.engine.cache.slots import Slots
from hornbeam.engine.cache.span import Drafts
from hornbeam.engine.cache.tree import Tree
from hornbeam.engine.kernels.reference import ReferenceKernels
from hornbeam.engine.model import graphs
from hornbeam.engine.model.batch import Batch
from hornbeam.engine.model.fused import FusedDecoder
from hornbeam.engine.model.graphs import GraphedDecoder, bucket

SLOTS = 300


@pytest.fixture(scope="module")
def decoder(tiny):
    network = AutoModelForCausalLM.from_pretrained(tiny("qwen3"), dtype=torch.float64)
    return FusedDecoder(network.requires_grad_(False), ReferenceKernels(torch.float64), 512)


def passes():
    """Chunks with and without logits, a full bucket, beams, drafts, and one token a request."""
    slots, random = Slots(SLOTS), np.random.default_rng(0)
    long, short = (Tree(slots, random.integers(3, 300, size)) for size in (70, 5))
    yield [long.grow(20)]
    yield [long.grow(27), short.grow(5)]
    short.fork(np.zeros(3, int), np.array([7, 8, 9]))
    yield [long.grow(23), short.grow(3)]
    long.fork(np.array([0]), np.array([4]))
    short.fork(np.array([2, 0, 2]), np.array([7, 8, 9]))
    drafts = Drafts(np.array([0, 1, 0]), np.array([5, 6, 7]), np.array([1, 2, 1]))
    yield [short.grow(3), long.grow(1, drafts)]
    yield [Tree(slots, np.array([token])).grow(1) for token in range(3, 19)]


def compare(decoder, most_tokens, monkeypatch):
    """Holds every pass to the unpadded one. Returns the sizes of those that were not padded."""
    plain, padded = (
        [torch.full((2, 2, SLOTS + 1, 16), math.nan, dtype=torch.float64) for _ in range(2)]
        for _ in range(2)
    )
    graphed = GraphedDecoder(decoder, ReferenceKernels(torch.float64), padded, most_tokens)
    forward, unpadded = decoder.forward, []

    def record(batch, cache):
        unpadded.append(len(batch.tokens))
        return forward(batch, cache)

    monkeypatch.setattr(decoder, "forward", record)
    for batch in map(Batch.of, passes()):
        torch.testing.assert_close(graphed.forward(batch, padded), forward(batch, plain))
        for ours, theirs in zip(padded, plain, strict=True):  # Padding touches only the last slot.
            torch.testing.assert_close(ours[:, :, :-1], theirs[:, :, :-1], equal_nan=True)
    return unpadded


def test_padding_changes_neither_the_rows_nor_the_cache(decoder, monkeypatch):
    assert compare(decoder, 32, monkeypatch) == []


def test_a_pass_larger_than_every_bucket_runs_unpadded(decoder, monkeypatch):
    assert compare(decoder, 16, monkeypatch) == [20, 32, 26]


def test_a_pass_whose_slots_overflow_the_buffer_runs_unpadded(decoder, monkeypatch):
    monkeypatch.setattr(graphs, "_BUFFER", 9 * 36 + 64)
    assert compare(decoder, 32, monkeypatch) == [26]


def test_buckets_are_few_and_waste_little():
    sizes = {tokens: bucket(tokens) for tokens in range(1, 2049)}
    assert all(0 <= size - tokens <= max(15, tokens / 8) for tokens, size in sizes.items())
    assert len(set(sizes.values())) == 40

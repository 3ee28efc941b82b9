"""The padded pass over a fixed buffer. On a CPU it runs uncaptured, on the reference kernels."""

import math

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from hornbeam.engine.kernels.reference import ReferenceKernels
from hornbeam.engine.model import graphs
from hornbeam.engine.model.batch import to_device
from hornbeam.engine.model.fused import FusedDecoder
from hornbeam.engine.model.graphs import Graphed, bucket
from hornbeam.engine.model.spans import Span, batch_of
from hornbeam.engine.model.weight_store import WeightStore
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig

SLOTS = 300


@pytest.fixture(scope="module")
def decoder(tiny):
    network = AutoModelForCausalLM.from_pretrained(tiny("qwen3"), dtype=torch.float64)
    store = WeightStore(network.requires_grad_(False), ReferenceKernels(torch.float64))
    return FusedDecoder(network, store, 512)


def passes():
    """Chunks with and without logits, a full bucket, beams, drafts, and one token a request."""
    tokens, (long, short) = (
        np.random.default_rng(0).integers(3, 300, 70),
        np.arange(200).reshape(2, -1),
    )

    def tips(trunk, *branches):
        return Span(trunk, tips=tokens[: len(branches)], branches=branches, rows=len(branches))

    yield [Span(long[:20], tokens[:20])]
    yield [Span(long[:47], tokens[20:47]), Span(short[:5], tokens[:5], rows=1)]
    yield [Span(long[:70], tokens[47:], rows=1), tips(short[:5], [105], [106], [107])]
    yield [
        tips(short[:5], [107, 108], [105, 109], [107, 110]),
        tips(long[:70], [70], [70, 71], [70, 71, 72], [70, 73]),
    ]
    yield [tips(short[:0], [slot]) for slot in range(200, 216)]


def compare(decoder, most_tokens, monkeypatch):
    """Holds every pass to the unpadded one. Returns the sizes of those that were not padded."""
    plain, padded = (
        [torch.full((2, 2, SLOTS + 1, 16), math.nan, dtype=torch.float64) for _ in range(2)]
        for _ in range(2)
    )
    graphed = Graphed(decoder, ReferenceKernels(torch.float64), padded, most_tokens)
    forward, unpadded = decoder.forward, []

    def record(batches, *rest):
        unpadded.append(len(batches[0].tokens))
        return to_device(batches, *rest)

    monkeypatch.setattr(graphs, "to_device", record)
    for batch in map(batch_of, passes()):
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


@pytest.mark.parametrize("architecture", ["t5", "flan_t5", "bart"])
def test_both_stages_of_an_encoder_decoder_are_padded(tiny, architecture):
    plain, padded = Rig(tiny(architecture)), Rig(tiny(architecture))
    model = padded.core.model
    model.runner = Graphed(model.runner, ReferenceKernels(torch.float64), model.cache, 32)
    # The longest prompt is too long for any graph of the encoder.
    for lengths in (5, 16), (3,), (40, 2):
        requests = [(range(9, 9 + n), {"beam_width": 3, "max_tokens": 2 + n % 5}) for n in lengths]
        for results in zip(
            padded.generate_all(requests), plain.generate_all(requests), strict=True
        ):
            assert_same_answer(*results)


def test_buckets_are_few_and_waste_little():
    sizes = {tokens: bucket(tokens) for tokens in range(1, 2049)}
    assert all(0 <= size - tokens <= max(15, tokens / 8) for tokens, size in sizes.items())
    assert len(set(sizes.values())) == 40

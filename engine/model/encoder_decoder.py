"""Encoder-decoder models. The encoder's keys and values are one more shared part in the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints, offsets
from ..kernels.interface import Head, Kernels, Projection, Scoring, Sight
from .batch import EMPTY, Batch, Inputs, Source, to_device
from .runner import CacheShape

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Attention:
    project: Projection  # to queries, keys and values; in cross-attention, to queries alone
    scoring: Scoring
    out: Projection
    after: Transform  # a norm, in models that apply it after the residual


@dataclass(frozen=True)
class Layer:
    attention: Attention
    feed_forward: Transform  # with its residual and norm
    cross: Attention | None = None
    memory: Projection | None = None  # the encoder's output to `cross`'s keys and values


@dataclass(frozen=True)
class Stack:
    embed: Callable[[Tensor, Tensor], Tensor]  # of tokens and positions
    layers: list[Layer]
    heads: int
    head_dim: int


class EncoderDecoder:
    def __init__(
        self, encoder: Stack, decoder: Stack, head: Head, kernels: Kernels, device: torch.device
    ) -> None:
        self.head = head
        self.cache_shape = CacheShape(len(decoder.layers), decoder.heads, decoder.head_dim)
        self._encoder, self._decoder = encoder, decoder
        self._kernels, self._device = kernels, device

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        source = batch.source
        assert source, "An encoder-decoder's batch needs a source."
        cross = _all_visible(batch.sight.token_bounds, source.slots, source.bounds)
        batches = [batch, Batch(EMPTY, EMPTY, EMPTY, cross)]
        if len(source.tokens):
            batches.append(_encoder_batch(source))
        inputs, across, *sources = to_device(batches, self._kernels, self._device)
        if sources:
            self._encode(sources[0], cache)

        x = self._decoder.embed(inputs.tokens, inputs.positions)
        for layer, keys in zip(self._decoder.layers, cache, strict=True):
            x = self._attend_to_self(layer.attention, x, inputs, inputs.slots, keys)
            assert layer.cross
            query = layer.cross.project(x).view(len(x), -1, keys.shape[-1])
            mixed = across.attend(query, keys, layer.cross.scoring)
            x = layer.feed_forward(layer.cross.after(layer.cross.out(mixed, x)))
        return x.index_select(0, inputs.keep)

    def _encode(self, inputs: Inputs, cache: Sequence[Tensor]) -> None:
        encoder, count = self._encoder, len(inputs.tokens)
        scratch = cache[0].new_empty(2, encoder.heads, count, encoder.head_dim)
        x = encoder.embed(inputs.tokens, inputs.positions)
        for layer in encoder.layers:
            x = self._attend_to_self(layer.attention, x, inputs, inputs.keep, scratch)
            x = layer.feed_forward(x)
        for layer, keys in zip(self._decoder.layers, cache, strict=True):
            assert layer.memory
            memory = layer.memory(x).view(count, -1, keys.shape[-1])
            self._kernels.rotate_and_store(memory, inputs.positions, inputs.slots, keys, None)

    def _attend_to_self(
        self, attention: Attention, x: Tensor, inputs: Inputs, slots: Tensor, keys: Tensor
    ) -> Tensor:
        qkv = attention.project(x).view(len(x), -1, keys.shape[-1])
        query = self._kernels.rotate_and_store(qkv, inputs.positions, slots, keys, None)
        return attention.after(attention.out(inputs.attend(query, keys, attention.scoring), x))


def _encoder_batch(source: Source) -> Batch:
    """Every token is kept, and its number is its slot in the encoder's own scratch cache."""
    lengths = np.diff(source.bounds)
    bounds = offsets(lengths[source.is_new]).astype(np.int32)
    numbers = np.arange(len(source.tokens), dtype=np.int32)
    slots = source.slots[source.is_new.repeat(lengths)]
    return Batch(source.tokens, slots, numbers, _all_visible(bounds, numbers, bounds))


def _all_visible(token_bounds: Ints, shared: Ints, shared_bounds: Ints) -> Sight[Ints]:
    sizes, none = np.diff(token_bounds), np.zeros(token_bounds[-1], np.int32)
    return Sight(
        positions=np.arange(len(none), dtype=np.int32) - token_bounds[:-1].repeat(sizes),
        visible=np.diff(shared_bounds).repeat(sizes),
        depth=none,
        private_start=none,
        token_bounds=token_bounds,
        shared_bounds=shared_bounds,
        shared=shared,
        private=EMPTY,
    )

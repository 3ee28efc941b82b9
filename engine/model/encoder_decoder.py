"""Encoder-decoder models. The encoder's keys and values are one more shared part in the cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints, offsets
from ..kernels.interface import (
    AttentionMetadata,
    Head,
    Inputs,
    Kernels,
    Project,
    Projection,
    StoreKV,
)
from .batch import EMPTY, Batch, EncoderBatch, to_device
from .layers import TransformerLayer, decoder_ops
from .runner import CacheShape, Stage


@dataclass(frozen=True)
class Stack:
    embed: Callable[[Tensor, Tensor], Tensor]  # (tokens, positions) -> embeddings
    layers: list[TransformerLayer]
    heads: int
    head_dim: int


class EncoderDecoder:
    def __init__(
        self,
        encoder: Stack,
        cross_kv: list[Projection],  # the encoder's output to each decoder layer's keys and values
        decoder: Stack,
        head: Head,
        kernels: Kernels,
        device: torch.device,
    ) -> None:
        self.head = head
        self.cache_shape = CacheShape.uniform(len(decoder.layers), decoder.heads, decoder.head_dim)
        self._encoder, self._decoder = encoder, decoder
        self._kernels, self._device = kernels, device

        # All encoder layers reuse one scratch KV layer, which is numbered after the cache's layers.
        ops = [op for layer in encoder.layers for op in layer.ops(len(decoder.layers))]
        for number, projection in enumerate(cross_kv):
            ops += [Project(projection), StoreKV(number, is_cross=True)]
        self._run_encoder = kernels.program(ops)
        self._run_decoder = kernels.program(decoder_ops(decoder.layers))
        self._scratch = torch.empty(0)  # Kept on a CPU, where fresh pages are slow.

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        for stage in self.stages(batch):
            hidden = stage.run(cache, *to_device(stage.batches, self._kernels, self._device))
        return hidden

    def stages(self, batch: Batch) -> list[Stage]:
        source = batch.source
        assert source, "An encoder-decoder's batch needs a source."
        metadata = all_visible(batch.metadata.token_bounds, source.slots, source.bounds)
        decoder = Stage(self._decode, [batch, Batch(EMPTY, EMPTY, EMPTY, metadata)])
        if not len(source.tokens):
            return [decoder]
        return [Stage(self._encode, [_encoder_batch(source)]), decoder]

    def _encode(self, cache: Sequence[Tensor], inputs: Inputs) -> Tensor:
        tokens = len(inputs.tokens)
        shape = 2, self._encoder.heads, tokens, self._encoder.head_dim
        scratch = self._scratch
        if len(scratch) < (size := math.prod(shape)):
            scratch = cache[0].new_empty(size)
            if scratch.is_cpu:  # On a GPU, a CUDA graph would keep writing to a replaced buffer.
                self._scratch = scratch
        x = self._encoder.embed(inputs.tokens, inputs.positions)
        numbers = torch.arange(tokens, dtype=torch.int32, device=self._device)
        in_scratch = replace(inputs, slots=numbers)
        return self._run_encoder(x, [*cache, scratch[:size].view(shape)], in_scratch, inputs)

    def _decode(self, cache: Sequence[Tensor], inputs: Inputs, cross: Inputs) -> Tensor:
        x = self._decoder.embed(inputs.tokens, inputs.positions)
        return self._run_decoder(x, cache, inputs, cross)


def _encoder_batch(source: EncoderBatch) -> Batch:
    """Builds the encoder's batch. A token's index is its slot in the encoder's scratch cache."""
    lengths = np.diff(source.bounds)
    bounds = offsets(lengths[source.is_new]).astype(np.int32)
    numbers = np.arange(len(source.tokens), dtype=np.int32)
    slots = source.slots[source.is_new.repeat(lengths)]
    return Batch(source.tokens, slots, EMPTY, all_visible(bounds, numbers, bounds))


def all_visible(token_bounds: Ints, shared: Ints, shared_bounds: Ints) -> AttentionMetadata[Ints]:
    """Builds metadata in which each token sees all its segment's shared slots, and no others."""
    sizes, none = np.diff(token_bounds), np.zeros(token_bounds[-1], np.int32)
    return AttentionMetadata(
        positions=np.arange(len(none), dtype=np.int32) - token_bounds[:-1].repeat(sizes),
        visible=np.diff(shared_bounds).repeat(sizes),
        depth=none,
        private_start=none,
        token_bounds=token_bounds,
        shared_bounds=shared_bounds,
        shared=shared,
        private=EMPTY,
    )

"""The flat arrays of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..arrays import Bools, Ints
from ..kernels.interface import AttentionMetadata, Inputs, Kernels
from ..kernels.transfer import upload

EMPTY: Ints = np.empty(0, np.int32)


@dataclass(frozen=True)
class EncoderBatch:
    """The encoder's side of a batch. A segment is one request's run of tokens."""

    slots: Ints  # the cache slots of every segment's encoder output, concatenated
    bounds: Ints  # [segments + 1] into `slots`
    is_new: Bools  # [segments] whether the segment's encoder runs in this pass
    tokens: Ints  # the encoder inputs of the new segments only, concatenated


@dataclass(frozen=True)
class Batch:
    """One forward pass's inputs, on the host. Integers are int32, and arrays are contiguous."""

    tokens: Ints
    slots: Ints  # where each token's keys and values go
    keep: Ints  # the tokens that need logits, in the order of the logit rows
    metadata: AttentionMetadata[Ints]
    source: EncoderBatch | None = None  # for an encoder-decoder

    def arrays(self) -> list[Ints]:
        return [self.tokens, self.slots, self.keep, *vars(self.metadata).values()]


def to_device(batches: Sequence[Batch], kernels: Kernels, device: torch.device) -> list[Inputs]:
    """Uploads all the batches in one copy."""
    tensors = upload([array for batch in batches for array in batch.arrays()], device)
    stride = len(tensors) // len(batches)
    inputs = []
    for number, batch in enumerate(batches):
        tokens, slots, keep, *rest = tensors[number * stride : (number + 1) * stride]
        metadata = AttentionMetadata(*rest)
        attend = kernels.attention(batch.metadata, metadata)
        inputs.append(Inputs(tokens, slots, keep, metadata.positions, attend))
    return inputs

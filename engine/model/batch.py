"""The flat arrays of one forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch

from ..arrays import Bools, Ints, offsets
from ..cache.span import Span
from ..kernels.interface import Inputs, Kernels, Sight
from ..kernels.transfer import upload

EMPTY: Ints = np.empty(0, np.int32)


@dataclass(frozen=True)
class Source:
    """The encoder's side of a batch. A segment is one request's run of tokens, as in `Sight`."""

    slots: Ints  # where the encoder's output is cached, for every segment, end to end
    bounds: Ints  # [segments + 1] into `slots`
    is_new: Bools  # [segments] whether the segment's encoder runs in this pass
    tokens: Ints  # the encoder's input, for the new segments only, end to end


@dataclass(frozen=True)
class Batch:
    """On the host. All integers are int32, and all arrays are contiguous."""

    tokens: Ints
    slots: Ints  # where each token's keys and values go
    keep: Ints  # the tokens that need logits, in the order of the logit rows
    sight: Sight[Ints]
    source: Source | None = None  # for an encoder-decoder

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        runs = [nodes for span in spans for nodes in span.nodes]
        bounds = offsets([span.size for span in spans])
        private_bounds = offsets([len(span.private) for span in spans])
        visible, depth = join([run.visible for run in runs]), join([run.depth for run in runs])
        within_span = join([run.private_start for run in runs])
        sight = Sight(
            positions=visible + depth - 1,
            visible=visible,
            depth=depth,
            private_start=join([within_span + private_bounds[:-1].repeat(np.diff(bounds))]),
            token_bounds=join([bounds]),
            shared_bounds=join([offsets([len(span.shared) for span in spans])]),
            shared=join([span.shared for span in spans]),
            private=join([span.private for span in spans]),
        )
        keep = []
        for span, start, end in zip(spans, bounds, bounds[1:], strict=False):
            keep += [np.arange(start, start + span.scored), np.arange(end - span.rows, end)]
        tokens, slots = join([run.tokens for run in runs]), join([run.slots for run in runs])
        source = Source(
            join([span.source_slots for span in spans]),
            join([offsets([len(span.source_slots) for span in spans])]),
            np.array([len(span.source_tokens) > 0 for span in spans], bool),
            join([span.source_tokens for span in spans]),
        )
        return cls(tokens, slots, join(keep), sight, source if len(source.slots) else None)

    def arrays(self) -> list[Ints]:
        sight = [getattr(self.sight, field.name) for field in fields(Sight)]
        return [self.tokens, self.slots, self.keep, *sight]


def to_device(batches: Sequence[Batch], kernels: Kernels, device: torch.device) -> list[Inputs]:
    """Uploads all the batches in one copy."""
    tensors = upload([array for batch in batches for array in batch.arrays()], device)
    stride = len(tensors) // len(batches)
    inputs = []
    for number, batch in enumerate(batches):
        tokens, slots, keep, *rest = tensors[number * stride : (number + 1) * stride]
        sight = Sight(*rest)
        attend = kernels.attention(batch.sight, sight)
        inputs.append(Inputs(tokens, slots, keep, sight.positions, attend))
    return inputs


def join(arrays: Sequence[Ints]) -> Ints:
    return np.concatenate([EMPTY, *arrays], dtype=np.int32)

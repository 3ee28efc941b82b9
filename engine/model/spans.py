"""Builds batches directly from spans of tokens, for the load-time checks and for a draft model."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Ints, offsets
from ..kernels.interface import AttentionMetadata
from .batch import EMPTY, Batch, EncoderBatch


@dataclass(frozen=True)
class Span:
    """One sequence's tokens in a pass: a chunk of its shared trunk, then each branch's tip."""

    trunk: Ints  # the trunk's cache slots; those of the chunk come last
    chunk: Ints = field(default_factory=EMPTY.view)  # tokens
    tips: Ints = field(default_factory=EMPTY.view)  # tokens
    branches: Sequence[Ints] = ()  # for each tip, the slots from the trunk up to its own
    rows: int = 0  # this many of the last tokens need logits
    source_slots: Ints = field(default_factory=EMPTY.view)  # slots of the encoder's output
    source_tokens: Ints = field(default_factory=EMPTY.view)  # its input, if it runs in this pass


def batch_of(spans: Sequence[Span]) -> Batch:
    slots: list[Ints | list[int]] = []
    visible: list[Ints] = []
    depths: list[list[int]] = []
    for span in spans:
        length, start = len(span.trunk), len(span.trunk) - len(span.chunk)
        slots += [span.trunk[start:], [branch[-1] for branch in span.branches]]
        visible += [np.arange(start, length) + 1, np.full(len(span.tips), length)]
        depths += [[0] * len(span.chunk), list(map(len, span.branches))]
    seen, depth = _join(visible), _join(depths)
    bounds = _bounds([len(span.chunk) + len(span.tips) for span in spans])
    metadata = AttentionMetadata(
        positions=seen + depth - 1,
        visible=seen,
        depth=depth,
        private_start=_bounds(depth)[:-1],
        token_bounds=bounds,
        shared_bounds=_bounds([len(span.trunk) for span in spans]),
        shared=_join([span.trunk for span in spans]),
        private=_join([branch for span in spans for branch in span.branches]),
    )
    source = EncoderBatch(
        _join([span.source_slots for span in spans]),
        _bounds([len(span.source_slots) for span in spans]),
        np.array([len(span.source_tokens) > 0 for span in spans], np.bool_),
        _join([span.source_tokens for span in spans]),
    )
    tokens = _join([part for span in spans for part in (span.chunk, span.tips)])
    ends = zip(spans, bounds[1:], strict=True)
    keep = _join([list(range(end - span.rows, end)) for span, end in ends])
    return Batch(tokens, _join(slots), keep, metadata, source if len(source.slots) else None)


def _join(parts: Sequence[Ints | list[int]]) -> Ints:
    return np.concatenate([EMPTY, *map(np.asarray, parts)]).astype(np.int32)


def _bounds(lengths: Ints | list[int]) -> Ints:
    return offsets(lengths).astype(np.int32)

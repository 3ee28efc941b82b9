"""The load-time comparison of each kernel with its reference, on the device that will run it."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np
import torch
from torch import Tensor

from ..arrays import offsets
from ..errors import LoadError
from . import reference
from .interface import (
    AttentionMetadata,
    Kernels,
    Norm,
    Rotary,
    Scoring,
    Select,
    SelectionTable,
    Support,
    Weights,
    decode_keys,
)
from .transfer import download, upload

_TRUNK, _CHUNK, _BEAMS, _DEPTH = 300, 9, 5, 3


def check_kernels(
    kernels: Kernels, device: torch.device, heads: int, kv_heads: int, dim: int
) -> None:
    plain = reference.ReferenceKernels(kernels.activations)
    runs = [_results(each, device, heads, kv_heads, dim) for each in (kernels, plain)]
    tolerance = 0.05 if kernels.activations.itemsize == 2 else 5e-3
    for (name, actual), (_, expected) in zip(*runs, strict=True):
        error = (actual.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
        if not (worst := float(error.max())) < tolerance:
            raise LoadError(
                f"its {name} kernel differs from the reference by {worst:.1%}; "
                "use --no-enable-model-kernels"
            )


def _results(
    kernels: Kernels, device: torch.device, heads: int, kv_heads: int, dim: int
) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=generator) * scale).to(device, kernels.activations)

    # A prompt chunk and some beams, over trunks long enough to be split.
    tokens, capacity = _CHUNK + _BEAMS, 2 * _TRUNK + _BEAMS * _DEPTH
    slots = np.random.default_rng(0).permutation(capacity)
    visible = np.r_[np.arange(_TRUNK - _CHUNK, _TRUNK) + 1, [_TRUNK] * _BEAMS]
    depth = np.repeat([0, _DEPTH], [_CHUNK, _BEAMS])
    arrays = [visible + depth - 1, visible, depth, offsets(depth)[:-1], offsets([_CHUNK, _BEAMS])]
    arrays += [offsets([_TRUNK] * 2), *np.split(slots, [2 * _TRUNK])]
    host = AttentionMetadata(*(array.astype(np.int32) for array in arrays))
    metadata, cache = (
        AttentionMetadata(*upload(astuple(host), device)),
        draw(2, kv_heads, capacity, dim),
    )
    attend, query = kernels.attention(host, metadata), draw(tokens, heads, dim)
    yield "attention", attend(query, cache, Scoring(dim**-0.5))

    norms = Norm(draw(dim), 1e-6), Norm(draw(dim), 1e-6)
    rotary = None if dim % 2 else Rotary(draw(_TRUNK + _DEPTH, dim).float(), *norms)
    qkv, written = draw(tokens, heads + 2 * kv_heads, dim), metadata.shared[:tokens]
    yield (
        "rotary embedding",
        kernels.rotate_and_store(qkv, metadata.positions, written, cache, rotary),
    )
    yield "cache write", cache

    x, norm, weight = draw(tokens, 96), Norm(draw(96), 1e-6), draw(192, 96, scale=0.1)
    yield "norm", kernels.projection(Weights(weight, norm=norm))(x)
    yield "swiglu", kernels.projection(Weights(weight, activation="swiglu"))(x)
    yield "residual", kernels.projection(Weights(weight))(x, draw(tokens, 192))
    logits = torch.empty(tokens, 192, device=device)
    head, columns = kernels.projection(Weights(weight, draw(192), norm)).head, np.arange(3, 192, 5)
    head(x, logits)
    yield "head", logits.clone()
    head(-x, logits, columns)
    yield "sparse head", logits[:, 3::5]


def check_select(select: Select, device: torch.device) -> None:
    random = np.random.default_rng(0)
    for vocab in (5008, 5003):  # Triton compiles aligned rows and others separately.
        # On a coarse grid, candidates either tie exactly or are too far apart for rounding.
        (logits,) = upload([(random.normal(0, 8, (6, vocab)).round() / 4).astype("f4")], device)
        tokens, starts = random.permutation(vocab)[:90].astype(np.int32), np.array([-1] * 8 + [0])
        table = SelectionTable(
            rows=np.array([5, 0, 1, 2, 4, 3, 1, 0, 2]),
            sums=-random.random(9, np.float32),
            normalize=np.array([1, 1, 2, 1, 0, 2, 1, 2, 1]),
            mask_rows=np.array([-1, 0, 1, -1, 1, 0, -1, -1, -1]),
            masks=random.integers(0, 1 << 32, (2, -(-vocab // 32)), np.uint32),
            list_starts=np.array([-1] * 6 + [0, 30, 45]),
            list_stops=np.array([-1] * 6 + [40, 50, 50]),
            lists=tokens[:50],
            group_bounds=np.array([0, 4, 5, 6, 8, 9]),
            counts=np.array([24, 2, 3, 9, 2]),
            support=Support(starts, np.where(starts < 0, -1, 90), tokens),
        )
        keys = download([select(logits, table).keys, reference.select(logits, table).keys])
        (sums, indices), (right_sums, right_indices) = map(decode_keys, keys)
        if not (np.array_equal(indices, right_indices) and np.allclose(sums, right_sums, 0, 1e-3)):
            raise LoadError(
                "The beam-search kernel differs from its reference; "
                "use --no-enable-beam-search-kernel"
            )

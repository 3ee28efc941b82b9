"""The forward pass's kernels for a CPU. Activations are float32, whatever the weights are."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numba
import torch
from torch import Tensor

from ...arrays import Ints
from ..eager import run_eagerly
from ..interface import (
    Attend,
    AttentionMetadata,
    Inputs,
    Op,
    Program,
    Projection,
    Rotary,
    Scoring,
    Transform,
    Weights,
)
from .executor import Executable
from .memory import Workspace
from .planning import AttentionPlanner
from .program import CompiledProgram, store_instruction
from .projections import OneDnnLinear, PanelLinear
from .records import HEADS, HIDDEN, Fields
from .tile import has_feature


class CpuKernels:
    activations = torch.float32

    def __init__(self, dtype: torch.dtype, quantize: bool) -> None:
        is_bfloat16 = dtype == torch.bfloat16
        suits_tile = has_feature("avx2") and not (is_bfloat16 and has_feature("amx-bf16"))
        self._onednn = not (quantize or suits_tile) and OneDnnLinear.works(dtype)
        self._space = Workspace(dtype, None if self._onednn else torch.int8 if quantize else dtype)
        features = [name for name in ("avx2", "avx512f", "avx512bf16") if has_feature(name)]
        self.description = (
            f"numba kernels ({', '.join(features) or 'portable'}) with "
            f"{'oneDNN' if self._onednn else 'their own'} {'int8 ' * quantize}multiplies, on "
            f"{self._space.threads} {numba.threading_layer()} threads"
        )
        # Cached executables for kernels that are called one by one, outside a compiled program.
        self._attentions: dict[tuple[Scoring, int], Executable] = {}
        self._stores: dict[tuple[Rotary | None, int, int], Executable] = {}

    def projection(self, weights: Weights) -> Projection:
        return OneDnnLinear(weights) if self._onednn else PanelLinear(weights, self._space)

    def attention(self, host: AttentionMetadata[Ints], device: AttentionMetadata[Tensor]) -> Attend:
        return AttentionPlanner(host, device, self._space, self._attentions)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        tokens, heads, dim = qkv.shape
        queries = torch.empty(tokens, heads - 2 * cache.shape[1], dim, dtype=torch.float32)
        if (kind := (rotary, heads * dim, queries.shape[1] * dim)) not in self._stores:
            instruction = store_instruction(*kind) | Fields(source=HIDDEN)
            self._stores[kind] = Executable([instruction], self._space)
        assert positions.dtype == slots.dtype == torch.int32
        buffers = {HIDDEN: qkv.contiguous().flatten(1), HEADS: queries.flatten(1)}
        self._stores[kind].run(
            buffers, tokens, 0, [cache], [Fields(positions=positions, slots=slots)]
        )
        return queries

    def program(self, ops: Sequence[Op]) -> Program:
        """Compiles each run of operations between `Transform`s, which need torch, into one call."""
        if self._onednn:
            return partial(run_eagerly, self, ops)
        parts: list[Program] = [
            partial(run_eagerly, self, [*run]) if is_torch else CompiledProgram([*run], self._space)
            for is_torch, run in groupby(ops, lambda op: isinstance(op, Transform))
        ]
        return partial(_run_parts, parts)


def _run_parts(
    parts: list[Program],
    x: Tensor,
    cache: Sequence[Tensor],
    inputs: Inputs,
    cross: Inputs | None = None,
) -> Tensor:
    for part in parts:
        x = part(x, cache, inputs, cross)
    return x

"""The forward pass's kernels for a CPU. Activations are float32, whatever the weights are."""

import numba
import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, Ints, expand
from ..interface import Attend, Head, Projection, Rotary, Scoring, Sight, Weights
from .attention import QUERIES, attend
from .jit import LANES
from .memory import Workspace, as_array
from .projections import OneDnn, Packed
from .rotary import rotate_and_store
from .tile import has_feature

_NONE = np.empty((0, 0), np.float32)
_LEAST_QUERIES = 6  # With fewer for each key, most lanes would idle.
_LEAST_KEYS = 128  # in a split


class CpuKernels:
    activations = torch.float32

    def __init__(self, dtype: torch.dtype, quantize: bool) -> None:
        self._space, self._quantize = Workspace(), quantize
        is_bfloat16 = dtype == torch.bfloat16
        suits_tile = has_feature("avx512f") and not (is_bfloat16 and has_feature("amx-bf16"))
        self._onednn = not (quantize or suits_tile) and OneDnn.works(dtype)
        features = [name for name in ("avx2", "avx512f", "avx512bf16") if has_feature(name)]
        self.description = (
            f"numba kernels ({', '.join(features) or 'portable'}) with "
            f"{'oneDNN' if self._onednn else 'their own'} {'int8 ' * quantize}multiplies, on "
            f"{self._space.threads} {numba.threading_layer()} threads"
        )
        self._rotaries: dict[int, tuple[Rotary, Array, Array]] = {}

    def projection(self, weights: Weights) -> Projection:
        return self._pack(weights)

    def head(self, weights: Weights) -> Head:
        return self._pack(weights).head

    def attention(self, host: Sight[Ints], device: Sight[Tensor]) -> Attend:
        return _Attention(host, self._space.threads)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        values, keys = qkv.contiguous().numpy(), as_array(cache)
        tokens, heads, dim = values.shape
        queries = torch.empty(tokens, heads - 2 * keys.shape[1], dim)
        table, norms = self._unpack(rotary) if rotary else (_NONE, _NONE)
        rotate_and_store(
            values, positions.numpy(), slots.numpy(), table, norms, keys, queries.numpy()
        )
        return queries

    def _pack(self, weights: Weights) -> Packed | OneDnn:
        return OneDnn(weights) if self._onednn else Packed(weights, self._quantize, self._space)

    def _unpack(self, rotary: Rotary) -> tuple[Array, Array]:
        if id(rotary) not in self._rotaries:
            norms = [norm for norm in (rotary.query_norm, rotary.key_norm) if norm]
            rows = np.array([[*norm.weight.tolist(), norm.eps] for norm in norms], np.float32)
            self._rotaries[id(rotary)] = (
                rotary,
                rotary.table.float().numpy(),
                rows if norms else _NONE,
            )
        return self._rotaries[id(rotary)][1:]


class _Attention:
    """Plans at the first call, when the numbers of heads are known."""

    def __init__(self, sight: Sight[Ints], threads: int) -> None:
        self._sight, self._threads = sight, threads
        self._shapes: tuple[tuple[int, ...], int] | None = None

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        queries, keys, sight = query.contiguous().numpy(), as_array(cache), self._sight
        tokens, heads, dim = queries.shape
        if self._shapes != (queries.shape, keys.shape[1]):
            self._shapes = queries.shape, keys.shape[1]
            self._plan(heads, keys.shape[1], dim)
        out = torch.empty(tokens, heads * dim)
        bias = _NONE if scoring.bias is None else scoring.bias.numpy()
        attend(
            *(queries, keys, self._table, sight.shared, sight.private, self._tiles),
            (float(scoring.scale), scoring.window, float(scoring.softcap)),
            *(bias, self._mixed, self._moments, out.numpy(), self._threads),
        )
        return out

    def _plan(self, heads: int, kv_heads: int, dim: int) -> None:
        sight, sizes = self._sight, np.diff(self._sight.token_bounds)
        bounds = sight.token_bounds.astype(np.int64) * (heads // kv_heads)
        is_tiled = np.diff(bounds) >= _LEAST_QUERIES
        counts = -(-np.diff(bounds) // QUERIES) * is_tiled
        segments, numbers = expand(np.zeros_like(counts), counts)
        firsts = bounds[segments] + numbers * QUERIES
        self._tiles = np.stack([firsts, np.minimum(firsts + QUERIES, bounds[segments + 1])], axis=1)

        columns: list[Array] = [sight.positions, sight.visible, sight.depth, sight.private_start]
        columns += [sight.shared_bounds[:-1].repeat(sizes), is_tiled.repeat(sizes)]
        self._table = np.stack(columns, axis=1, dtype=np.int64)
        # With few tasks, long runs of keys are split so that every thread gets as much.
        tasks, splits = len(firsts) * kv_heads, 1
        if 0 < tasks < 4 * self._threads:
            even = self._threads // np.gcd(tasks, self._threads)
            splits = max(1, min(even, int(sight.visible.max()) // _LEAST_KEYS))
        shape = len(self._table), heads, splits
        self._mixed = torch.empty(*shape, -(-dim // LANES) * LANES).numpy()
        self._moments = np.empty((*shape, 2), np.float32)

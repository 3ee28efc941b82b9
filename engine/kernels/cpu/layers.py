"""The forward pass's kernels for a CPU. Activations are float32, whatever the weights are."""

import numba
import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, Ints
from ..interface import Attend, Head, Layer, Projection, Rotary, Sight, Weights, WholeLayer
from .memory import NONE, Workspace, as_array
from .planning import Attention
from .projections import OneDnn, Packed
from .rotary import rotate_and_store
from .tile import has_feature
from .whole_layer import OneCall


class CpuKernels:
    activations = torch.float32

    def __init__(self, dtype: torch.dtype, quantize: bool) -> None:
        self._space, self._quantize = Workspace(), quantize
        is_bfloat16 = dtype == torch.bfloat16
        suits_tile = has_feature("avx2") and not (is_bfloat16 and has_feature("amx-bf16"))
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
        return Attention(host, self._space)

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        values, keys = qkv.contiguous().numpy(), as_array(cache)
        tokens, heads, dim = values.shape
        queries = torch.empty(tokens, heads - 2 * keys.shape[1], dim)
        table, norms = self._unpack(rotary) if rotary else (NONE, NONE)
        rotate_and_store(
            values, positions.numpy(), slots.numpy(), table, norms, keys, queries.numpy()
        )
        return queries

    def whole_layer(self, layer: Layer) -> WholeLayer | None:
        return None if self._onednn else OneCall(layer, self._unpack(layer.rotary), self._space)

    def _pack(self, weights: Weights) -> Packed | OneDnn:
        return OneDnn(weights) if self._onednn else Packed(weights, self._quantize, self._space)

    def _unpack(self, rotary: Rotary) -> tuple[Array, Array]:
        if id(rotary) not in self._rotaries:
            norms = [norm for norm in (rotary.query_norm, rotary.key_norm) if norm]
            rows = np.array([[*norm.weight.tolist(), norm.eps] for norm in norms], np.float32)
            table = rotary.table.float().numpy()
            self._rotaries[id(rotary)] = rotary, table, rows if norms else NONE
        return self._rotaries[id(rotary)][1:]

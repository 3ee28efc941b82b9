"""Weights laid out once for the multiply that will read them: Hornbeam's own, or oneDNN's."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...arrays import Array, Ints
from .. import reference
from ..interface import Weights
from .jit import LANES
from .memory import Workspace, as_array
from .multiply import PANEL, PLAIN, RELU, SWIGLU, Operands, multiply

_NO_NORM: Array = np.empty(0, np.float32)


class Packed:
    """For `multiply`. With `quantize`, weights are int8 with a scale for each output."""

    def __init__(self, weights: Weights, quantize: bool, space: Workspace) -> None:
        self._space = space
        activation = {None: PLAIN, "relu": RELU, "swiglu": SWIGLU}[weights.activation]
        halves = 2 if activation == SWIGLU else 1
        self.width = len(weights.weight) // halves
        norm = weights.norm
        gain, eps = (as_array(norm.weight.float()), norm.eps) if norm else (_NO_NORM, 0.0)

        def in_panels(rows: Tensor) -> Tensor:
            """[outputs, n] -> [panels, PANEL, n]"""
            rows = rows.reshape(halves, self.width, -1)
            rows = functional.pad(rows, (0, 0, 0, -self.width % (PANEL // halves)))
            rows = rows.reshape(halves, -1, PANEL // halves, rows.shape[-1])
            return rows.transpose(0, 1).flatten(1, 2)

        weight, affine = weights.weight, torch.zeros(len(weights.weight), 2)
        affine[:, 0] = weight.abs().amax(1).float().clamp(min=1e-30) / 127 if quantize else 1
        affine[:, 1] = 0 if weights.bias is None else weights.bias
        if quantize:
            weight = (weight / affine[:, :1]).round_().to(torch.int8)
        scales = as_array(in_panels(affine).transpose(1, 2).contiguous())

        weight = in_panels(functional.pad(weight, (0, -weight.shape[1] % LANES)))
        self.depth, per_word = weight.shape[2], 1 if weight.dtype == torch.float32 else 2
        words = weight.reshape(len(weight), PANEL, -1, per_word).transpose(1, 2)
        kept = as_array(space.keep(words).flatten(2))
        self.staged_type = np.dtype(np.int16) if quantize else kept.dtype
        self.operands: Operands = gain, eps, kept, scales, np.arange(len(kept)), activation

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty(x.shape[0], self.width) if residual is None else residual
        self._multiply(x, self.operands, out, residual is not None)
        return out

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        gain, eps, kept, scales, panels, activation = self.operands
        if columns is not None:
            panels = np.unique(columns // PANEL).astype(np.int64)
        if len(panels):
            self._multiply(x, (gain, eps, kept, scales, panels, activation), out, False)

    def _multiply(self, x: Tensor, operands: Operands, out: Tensor, add: bool) -> None:
        if len(rows := x.contiguous().numpy()):
            staging = self._space.scratch("staging", len(rows) * self.depth, self.staged_type)
            multiply(rows, operands, staging, add, out.numpy(), self._space.threads)


class OneDnn:
    """For CPUs where oneDNN does better: those with AMX, and those without AVX2."""

    def __init__(self, weights: Weights) -> None:
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weights.weight.contiguous())
        self._dtype = weights.weight.dtype
        self._rest = Weights(torch.empty(0), weights.bias, weights.norm, weights.activation)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, bias = reference.rms_norm(x, self._rest.norm).to(self._dtype), self._rest.bias
        y = torch.ops.mkldnn._linear_pointwise(x, self._packed, bias, "none", [], "")
        return reference.activate(y.float(), self._rest, residual)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        out.copy_(self(x))

    @classmethod
    def works(cls, dtype: torch.dtype) -> bool:
        """Its operators are private to torch, and some builds and CPUs lack them."""
        weight, x = torch.arange(6.0).view(2, 3), torch.ones(1, 3)
        try:
            return torch.equal(cls(Weights(weight.to(dtype)))(x), x @ weight.T)
        except (AttributeError, RuntimeError):
            return False

"""Weights laid out once for the multiply that will read them: Hornbeam's own, or oneDNN's."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...arrays import Ints
from .. import reference
from ..interface import Weights
from .executor import Executable
from .memory import Workspace
from .multiply import PANEL, PLAIN, RELU, SWIGLU
from .primitives import LANES
from .records import HEADS, HIDDEN, MULTIPLY, Fields

# A multiply that runs by itself may use any two buffers.
_ALONE = Fields(source=HIDDEN, target=HEADS)


class PanelLinear:
    """A linear layer packed in panels for `multiply`. int8 weights have a scale per output."""

    def __init__(self, weights: Weights, space: Workspace) -> None:
        self._space, quantize = space, space.weights == torch.int8
        activation = {None: PLAIN, "relu": RELU, "swiglu": SWIGLU}[weights.activation]
        halves = 2 if activation == SWIGLU else 1
        self.width, self.depth = len(weights.weight) // halves, weights.weight.shape[1]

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
        assert weight.dtype == space.weights

        weight = in_panels(functional.pad(weight, (0, -self.depth % LANES)))
        per_word = 1 if weight.dtype == torch.float32 else 2
        words = weight.reshape(len(weight), PANEL, -1, per_word).transpose(1, 2)
        if is_narrow := not quantize and _fits_bfloat16(weights.weight):
            words = words.bfloat16()
        self.instruction = Fields(
            opcode=MULTIPLY,
            source_width=self.depth,
            target_width=self.width,
            weights=space.keep(words),
            is_narrow=is_narrow,
            affine=in_panels(affine).transpose(1, 2).contiguous(),
            panels=np.arange(len(words), dtype=np.int64),
            panel_count=len(words),
            activation=activation,
        )
        if norm := weights.norm:
            self.instruction |= Fields(norm=norm.weight.float(), eps=norm.eps)
        self._writes = self._alone(Fields())
        self._adds = self._alone(Fields(adds=True))

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._run(self._writes, x, torch.empty(x.shape[0], self.width))
        return self._run(self._adds, x, residual)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        executable = self._writes
        if columns is not None:
            panels = np.unique(columns // PANEL).astype(np.int64)
            executable = self._alone(Fields(panels=panels, panel_count=len(panels)))
        self._run(executable, x, out)

    def _alone(self, changes: Fields) -> Executable:
        return Executable([self.instruction | _ALONE | changes], self._space)

    def _run(self, executable: Executable, x: Tensor, out: Tensor) -> Tensor:
        rows, depth = x.shape
        assert (depth, *out.shape) == (self.depth, rows, self.width)
        executable.run({HIDDEN: x.contiguous(), HEADS: out}, rows)
        return out


def _fits_bfloat16(weight: Tensor) -> bool:
    """Whether float32 weights lose nothing in 16 bits, as those of a checkpoint stored in them."""
    parts = weight[:1], weight  # The first row is enough to rule out most others.
    return weight.dtype == torch.float32 and all(torch.equal(p.bfloat16(), p) for p in parts)


class OneDnnLinear:
    """A linear layer on oneDNN, which is faster on CPUs with AMX and on those without AVX2."""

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
        """Whether torch's private oneDNN operators work. Some builds and CPUs lack them."""
        weight, x = torch.arange(6.0).view(2, 3), torch.ones(1, 3)
        try:
            return torch.equal(cls(Weights(weight.to(dtype)))(x), x @ weight.T)
        except (AttributeError, RuntimeError):
            return False

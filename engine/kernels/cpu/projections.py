"""Weights laid out once for the multiply that will read them: Hornbeam's own, or oneDNN's."""

from collections.abc import Sequence
from dataclasses import replace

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
from .panels import Panels, fill_panels
from .primitives import LANES
from .records import HEADS, HIDDEN, MULTIPLY, Fields, address

# A multiply that runs by itself may use any two buffers.
_ALONE = Fields(source=HIDDEN, target=HEADS)


class PanelLinear:
    """A linear layer packed in panels for `multiply`. int8 weights have a scale per output.

    float32 weights are *narrow*, and held as bfloat16, for as long as that rounds none of them.
    """

    def __init__(self, weights: Weights, space: Workspace) -> None:
        activation = {None: PLAIN, "relu": RELU, "swiglu": SWIGLU}[weights.activation]
        self._space, self._halves = space, 2 if activation == SWIGLU else 1
        self.width, self.depth = len(weights.weight) // self._halves, weights.weight.shape[1]
        panels = -(-self.width * self._halves // PANEL)
        self._affine = torch.zeros(panels, 2, PANEL, dtype=torch.float32)
        self._affine[:, 0] = 1
        self._panels: Panels | None = None
        # The panels' address, and whether they are narrow. Programs look here at every call.
        self._header = np.zeros(2, np.int64)
        self.load([weights.weight], weights.bias)
        self.instruction = Fields(
            opcode=MULTIPLY,
            source_width=self.depth,
            target_width=self.width,
            weights=self._header,
            affine=self._affine,
            panels=np.arange(len(self._affine), dtype=np.int64),
            panel_count=len(self._affine),
            activation=activation,
        )
        if norm := weights.norm:
            self.instruction |= Fields(norm=norm.weight.float(), eps=norm.eps)
        self._writes = self._alone(Fields())
        self._adds = self._alone(Fields(adds=True))

    def load(self, matrices: Sequence[Tensor], bias: Tensor | None) -> None:
        kind, threads = self._space.weights, self._space.threads
        if bias is not None:
            self._set_affine(1, bias)
        if kind == torch.float32:
            matrices = [m.cpu() if m.dtype == torch.bfloat16 else m.cpu().float() for m in matrices]
        else:
            matrices = [matrix.to("cpu", self._space.dtype) for matrix in matrices]
            matrices = self._quantized(matrices) if kind == torch.int8 else matrices
            matrices = list(map(_paired, matrices))
        if not self._panels:  # One row rules out most weights. The first may be padding's zeros.
            self._panels = self._allocate(kind == torch.float32 and _fits_bfloat16(matrices[0][-1]))
        if not fill_panels(self._panels, matrices, threads) and self._header[1]:
            self._panels = self._allocate(is_narrow=False)
            fill_panels(self._panels, matrices, threads)

    def release(self) -> None:
        self._panels, self.memory = None, np.empty(0, np.uint8)
        self._space.release()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return self._run(
                self._writes, x, torch.empty(x.shape[0], self.width, dtype=torch.float32)
            )
        return self._run(self._adds, x, residual)

    def head(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        executable = self._writes
        if columns is not None:
            panels = np.unique(columns // PANEL).astype(np.int64)
            executable = self._alone(Fields(panels=panels, panel_count=len(panels)))
        self._run(executable, x, out)

    def _allocate(self, is_narrow: bool) -> Panels:
        kind, number = self._space.weights, len(self._affine)
        depth = -(-self.depth // LANES) * LANES // (1 if kind == torch.float32 else 2)
        itemsize = 2 if is_narrow or kind == torch.int8 else 4
        self.memory = self._space.allocate(number * depth * PANEL * itemsize)
        self._header[:] = (start := address(self.memory)), is_narrow
        return Panels(start, number, depth, itemsize, self._halves)

    def _quantized(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        scales = [matrix.abs().amax(1).float().clamp(min=1e-30) / 127 for matrix in matrices]
        self._set_affine(0, torch.cat(scales))
        pairs = zip(matrices, scales, strict=True)
        return [(matrix / scale[:, None]).round_().to(torch.int8) for matrix, scale in pairs]

    def _set_affine(self, row: int, values: Tensor) -> None:
        """Writes a value for each of the weight's rows: row 0 has the scales, and 1 the bias."""
        number, run = len(self._affine), PANEL // self._halves
        padded = functional.pad(values.view(self._halves, -1), (0, number * run - self.width))
        self._affine.view(number, 2, -1, run)[:, row] = padded.view(-1, number, run).transpose(0, 1)

    def _alone(self, changes: Fields) -> Executable:
        return Executable([self.instruction | _ALONE | changes], self._space)

    def _run(self, executable: Executable, x: Tensor, out: Tensor) -> Tensor:
        rows, depth = x.shape
        assert (depth, *out.shape) == (self.depth, rows, self.width)
        executable.run({HIDDEN: x.contiguous(), HEADS: out}, rows)
        return out


def _paired(matrix: Tensor) -> Tensor:
    """Returns each two neighbours in a row as one value, of a type that `fill_panels` moves."""
    even = functional.pad(matrix, (0, 1)) if matrix.shape[1] % 2 else matrix
    return even.contiguous().view(torch.float32 if matrix.itemsize == 2 else torch.bfloat16)


def _fits_bfloat16(values: Tensor) -> bool:
    return torch.equal(values.bfloat16(), values)


class OneDnnLinear:
    """A linear layer on oneDNN, which is faster on CPUs with AMX and on those without AVX2."""

    def __init__(self, weights: Weights) -> None:
        self._dtype = weights.weight.dtype
        self._rest = replace(weights, weight=torch.empty(0))
        self.load([weights.weight], weights.bias)

    def load(self, matrices: Sequence[Tensor], bias: Tensor | None) -> None:
        whole = torch.cat(list(matrices)) if len(matrices) > 1 else matrices[0].contiguous()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(whole.to("cpu", self._dtype))
        self._rest = replace(self._rest, bias=bias)

    def release(self) -> None:
        self._packed = None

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

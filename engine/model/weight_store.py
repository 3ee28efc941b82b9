"""The engine's own copy of a model's weights, which can be overwritten in place or freed.

A runner gets all its weights from here. Those of linear layers go to the kernels, which fuse and
pack them. The rest stay in transformers' modules, where the runner may keep views of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.interface import Activation, Kernels, Norm, Projection, Weights
from ..kernels.storage import refilled, release
from .state_dict import ExpectedTensor, StateDict, expected_of

Adjust = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor | None]]  # a weight and its bias


@dataclass(frozen=True)
class _Fused:
    """Linear layers that read the same input, and run as one projection."""

    linears: Sequence[Any]
    names: Sequence[str]  # of their weights
    adjust: Adjust | None

    def values(self, weights: Sequence[Tensor]) -> tuple[list[Tensor], Tensor | None]:
        """Returns the projection's matrices and bias, given the layers' weights."""
        first = self.linears[0]
        matrices = [weight.T if isinstance(first, Conv1D) else weight for weight in weights]
        bias = None if first.bias is None else torch.cat([each.bias for each in self.linears])
        if not self.adjust:
            return matrices, bias
        matrix, bias = self.adjust(_joined(matrices).to(first.weight), bias)
        return [matrix], bias


class WeightStore:
    def __init__(self, network: Any, kernels: Kernels) -> None:
        self.kernels, self._network = kernels, network
        self.expected: Sequence[ExpectedTensor] = expected_of(network)
        self._names = {module: name for name, module in network.named_modules()}
        self._projections: list[tuple[_Fused, Projection]] = []
        self._derived: list[tuple[Callable[[], Tensor], Tensor]] = []

    def projection(
        self,
        *linears: Any,
        norm: Norm | None = None,
        activation: Activation | None = None,
        adjust: Adjust | None = None,
    ) -> Projection:
        """Fuses `Linear` or `Conv1D` modules, and takes their weights out of them."""
        fused = _Fused(linears, [f"{self._names[each]}.weight" for each in linears], adjust)
        matrices, bias = fused.values([each.weight.data for each in linears])
        projection = self.kernels.projection(Weights(_joined(matrices), bias, norm, activation))
        self._projections.append((fused, projection))
        for each in linears:  # Some modules still ask for the weight's dtype.
            each.weight = nn.Parameter(each.weight.new_empty(0), requires_grad=False)
        return projection

    def norm(self, module: Any) -> Norm:
        """Returns a module's weight and epsilon as an RMS norm."""
        eps = module.eps if isinstance(module, nn.LayerNorm) else module.variance_epsilon
        return Norm(module.to(self.kernels.activations).weight.data, eps)

    def derived(self, compute: Callable[[], Tensor]) -> Tensor:
        """Returns a tensor that is computed anew, in place, from the modules' every update."""
        self._derived.append((compute, compute()))
        return self._derived[-1][1]

    def load(self, source: StateDict) -> None:
        """`source` must have passed its check against `expected`."""
        dtypes = self._dtypes
        for name, tensor in self._unpacked:
            refilled(tensor).copy_(source.read(name, dtypes[name]))
        for compute, tensor in self._derived:
            tensor.copy_(compute())
        for fused, projection in self._projections:
            projection.load(*fused.values([source.read(n, dtypes[n]) for n in fused.names]))

    def release(self) -> None:
        """Frees all but the vectors, which a CPU's programs know by their addresses."""
        for _, tensor in self._unpacked:
            if tensor.ndim > 1:
                release(tensor)
        for _, projection in self._projections:
            projection.release()

    @cached_property
    def _dtypes(self) -> dict[str, torch.dtype]:
        return {name: each.dtype for each in self.expected for name in each.names}

    @cached_property
    def _unpacked(self) -> list[tuple[str, Tensor]]:
        """The tensors that the runner has left in the modules, each under one of its names."""
        tensors = self._network.state_dict(keep_vars=True).items()
        return list(
            {id(tensor): (name, tensor) for name, tensor in tensors if tensor.numel()}.values()
        )


def _joined(matrices: list[Tensor]) -> Tensor:
    return torch.cat(matrices) if len(matrices) > 1 else matrices[0]

"""What the engine needs from a network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, Self

from torch import Tensor

from ..kernels.interface import Head
from .batch import Batch


@dataclass(frozen=True)
class LayerShape:
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class CacheShape:
    each: tuple[LayerShape, ...]  # one for each layer that has keys and values of its own

    @classmethod
    def uniform(cls, layers: int, kv_heads: int, head_dim: int) -> Self:
        return cls((LayerShape(kv_heads, head_dim),) * layers)

    @property
    def values_per_slot(self) -> int:
        return sum(2 * layer.kv_heads * layer.head_dim for layer in self.each)


class Runner(Protocol):
    cache_shape: CacheShape

    @property
    def head(self) -> Head: ...

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """Stores the batch's keys and values; returns the head's input for each logit row.

        `cache` has a [2, kv_heads, slots, head_dim] tensor for each layer. The next call may
        overwrite the result.
        """


@dataclass(frozen=True)
class Stage:
    """A part of a forward pass that never waits for the device, and so can be a CUDA graph."""

    run: Callable[..., Tensor]  # takes the cache, then the `Inputs` of each batch
    batches: Sequence[Batch]


class StagedRunner(Runner, Protocol):
    def stages(self, batch: Batch) -> list[Stage]:
        """Splits `forward` into stages. The last stage returns its result."""

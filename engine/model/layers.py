"""A transformer layer, and the order of its operations, for all runners that have one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..kernels.interface import (
    AddToHidden,
    Attention,
    KeepRows,
    Op,
    Project,
    ProjectAgain,
    Projection,
    Rotary,
    Scoring,
    StoreKV,
    Transform,
)

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class AttentionBlock:
    project: Projection  # to queries, keys and values; in cross-attention, to queries alone
    scoring: Scoring
    out: Projection
    rotary: Rotary | None = None
    post_norm: Function | None = None  # A norm before the block is part of `project`.


@dataclass(frozen=True)
class FeedForward:
    up: Projection
    down: Projection
    activation: Function | None = None  # if `up` cannot apply it
    post_norm: Function | None = None
    between: Sequence[Projection] = ()  # of a deeper block, whose projections all activate


@dataclass(frozen=True)
class TransformerLayer:
    attention: AttentionBlock
    feed_forward: FeedForward
    cross_attention: AttentionBlock | None = None

    def ops(self, cache_layer: int, is_last: bool = False) -> list[Op]:
        """Returns the layer's operations.

        With `is_last`, rows that need no logits are dropped after the layer's last attention.
        """
        own, cross, mlp = self.attention, self.cross_attention, self.feed_forward
        keep: list[Op] = [KeepRows()] if is_last else []

        ops: list[Op] = [Project(own.project), StoreKV(cache_layer, own.rotary)]
        ops += [Attention(cache_layer, own.scoring), *([] if cross else keep)]
        ops += [AddToHidden(own.out), *_optional(own.post_norm)]
        if cross:
            ops += [Project(cross.project), Attention(cache_layer, cross.scoring, is_cross=True)]
            ops += [*keep, AddToHidden(cross.out), *_optional(cross.post_norm)]
        if activation := mlp.activation:
            ops += [Transform(lambda x: mlp.down(activation(mlp.up(x)), x))]
        else:
            ops += [Project(mlp.up), *map(ProjectAgain, mlp.between), AddToHidden(mlp.down)]
        return ops + _optional(mlp.post_norm)


def decoder_ops(layers: list[TransformerLayer]) -> list[Op]:
    return [op for n, layer in enumerate(layers) for op in layer.ops(n, n == len(layers) - 1)]


def _optional(function: Function | None) -> list[Op]:
    return [Transform(function)] if function else []

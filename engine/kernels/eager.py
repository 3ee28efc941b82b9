"""Runs a program with a call for each operation. This defines what the operations mean."""

from collections.abc import Sequence

from torch import Tensor

from .interface import (
    AddToHidden,
    Attention,
    Inputs,
    KeepRows,
    Kernels,
    Op,
    Project,
    ProjectAgain,
    StoreKV,
    Transform,
)


def run_eagerly(
    kernels: Kernels,
    ops: Sequence[Op],
    x: Tensor,
    cache: Sequence[Tensor],
    inputs: Inputs,
    cross: Inputs | None = None,
) -> Tensor:
    def side(op: StoreKV | Attention) -> Inputs:
        chosen = cross if op.is_cross else inputs
        assert chosen, "Cross-attention needs inputs of its own."
        return chosen

    def in_heads(rows: Tensor, layer: int) -> Tensor:
        return rows if rows.ndim == 3 else rows.view(len(rows), -1, cache[layer].shape[-1])

    y = x
    for op in ops:
        match op:
            case Project():
                y = op.projection(x)
            case ProjectAgain():
                y = op.projection(y)
            case StoreKV():
                qkv, own = in_heads(y, op.layer), side(op)
                y = kernels.rotate_and_store(
                    qkv, own.positions, own.slots, cache[op.layer], op.rotary
                )
            case Attention():
                y = side(op).attend(in_heads(y, op.layer), cache[op.layer], op.scoring)
            case KeepRows():
                x, y = x.index_select(0, inputs.keep), y.index_select(0, inputs.keep)
            case AddToHidden():
                x = op.projection(y, x)
            case Transform():
                x = op.function(x)
    return x

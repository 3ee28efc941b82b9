"""Translates a program's operations into the executor's instructions."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from ...arrays import Array
from ..interface import (
    AddToHidden,
    Attention,
    Inputs,
    KeepRows,
    Op,
    Project,
    ProjectAgain,
    Rotary,
    StoreKV,
)
from .executor import Executable
from .memory import Workspace
from .planning import AttentionPlanner, attention_instructions
from .projections import PanelLinear
from .records import (
    GATHER_ROWS,
    HEADS,
    HIDDEN,
    KEPT_HEADS,
    KEPT_HIDDEN,
    PROJECTED,
    PROJECTED_AGAIN,
    STORE_KV,
    Fields,
)


class CompiledProgram:
    """Runs a list of operations, other than `Transform`, in one call.

    Their projections must be `PanelLinear`, and their attentions must have equal head counts.
    """

    def __init__(self, ops: Sequence[Op], space: Workspace) -> None:
        self._space = space
        self._keeps = any(isinstance(op, KeepRows) for op in ops)
        # For self-attention (False) and cross-attention (True), a layer of the cache that it reads.
        self._reads = {op.is_cross: op.layer for op in ops if isinstance(op, Attention)}
        self._query_width = _query_width(ops)
        self._executable = Executable(_translate(ops, self._query_width), space)

    def __call__(
        self, x: Tensor, cache: Sequence[Tensor], inputs: Inputs, cross: Inputs | None = None
    ) -> Tensor:
        space, rows, kept_rows = self._space, x.shape[0], inputs.keep.shape[0] * self._keeps
        kept = torch.empty(kept_rows, x.shape[1], dtype=torch.float32)
        buffers: dict[int, Tensor | Array] = {
            HIDDEN: x,
            HEADS: space.scratch("heads", rows, self._query_width),
            KEPT_HIDDEN: kept,
            KEPT_HEADS: space.scratch("kept heads", kept_rows, self._query_width),
        }
        metadata = []
        for is_cross, side in enumerate([inputs, cross] if cross else [inputs]):
            assert side.slots.dtype == side.keep.dtype == side.positions.dtype == torch.int32
            fields = Fields(slots=side.slots, keep=side.keep, positions=side.positions)
            if is_cross in self._reads:
                layer = cache[self._reads[bool(is_cross)]]
                fields |= cast(AttentionPlanner, side.attend).metadata(self._query_width, layer)
            metadata.append(fields)
        self._executable.run(buffers, rows, kept_rows, cache, metadata)
        return kept if self._keeps else x


def store_instruction(rotary: Rotary | None, qkv_width: int, query_width: int) -> Fields:
    fields = Fields(opcode=STORE_KV, target=HEADS, source_width=qkv_width, target_width=query_width)
    if rotary:
        fields |= Fields(rotary=rotary.table.float())
        if (query := rotary.query_norm) and (key := rotary.key_norm):
            fields |= Fields(norm=query.weight.float(), eps=query.eps)
            fields |= Fields(key_norm=key.weight.float(), key_eps=key.eps)
    return fields


def _query_width(ops: Sequence[Op]) -> int:
    """Returns the queries' width, which is the input width of the projection after attention."""
    after = ops[next((n for n, op in enumerate(ops) if isinstance(op, Attention)), len(ops)) :]
    readers = (cast(PanelLinear, op.projection) for op in after if isinstance(op, AddToHidden))
    return next((linear.depth for linear in readers), 0)


def _translate(ops: Sequence[Op], query_width: int) -> list[Fields]:
    instructions: list[Fields] = []
    hidden, latest = HIDDEN, PROJECTED  # the buffers that hold x and y
    hidden_width = projected_width = 0
    for op, following in zip(ops, [*ops[1:], None], strict=True):
        match op:
            case Project(projection=PanelLinear() as linear):
                latest = HEADS if isinstance(following, Attention) else PROJECTED
                hidden_width, projected_width = linear.depth, linear.width
                new = [linear.instruction | Fields(source=hidden, target=latest)]
            case ProjectAgain(projection=PanelLinear() as linear):
                source, latest = latest, PROJECTED_AGAIN if latest == PROJECTED else PROJECTED
                new = [linear.instruction | Fields(source=source, target=latest)]
            case AddToHidden(projection=PanelLinear() as linear):
                new = [linear.instruction | Fields(source=latest, target=hidden, adds=True)]
            case StoreKV():
                store = store_instruction(op.rotary, projected_width, query_width)
                new = [store | Fields(source=latest, layer=op.layer, is_cross=op.is_cross)]
                latest = HEADS
            case Attention():
                place = Fields(layer=op.layer, is_cross=op.is_cross)
                new = [each | place for each in attention_instructions(op.scoring, query_width)]
            case KeepRows() if latest == HEADS:
                hidden, latest = KEPT_HIDDEN, KEPT_HEADS
                new = [
                    Fields(
                        opcode=GATHER_ROWS, source=HIDDEN, target=hidden, target_width=hidden_width
                    ),
                    Fields(
                        opcode=GATHER_ROWS, source=HEADS, target=latest, target_width=query_width
                    ),
                ]
            case _:
                raise TypeError(f"The executor has no instruction for {op} at this place.")
        instructions += [each | Fields(is_kept=hidden == KEPT_HIDDEN) for each in new]
    return instructions

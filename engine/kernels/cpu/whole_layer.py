"""A layer's six kernels in one call.

Weights that stream through the caches push the interpreter out of them. So each return to Python is
slow, and meanwhile the other cores idle and another thread may take the GIL.
"""

from typing import cast

from torch import Tensor

from ...arrays import Array
from ..interface import Attend, Layer
from .attention import Plan, Scores, attend
from .jit import caller
from .memory import Workspace, as_array
from .multiply import Operands, multiply
from .planning import Attention, scores
from .projections import Packed
from .rotary import rotate_and_store


class OneCall:
    def __init__(self, layer: Layer, rotary: tuple[Array, Array], space: Workspace) -> None:
        packed = cast(list[Packed], [layer.qkv, layer.out, layer.gate_up, layer.down])
        self._constants = tuple(p.operands for p in packed), rotary, scores(layer.scoring)
        self._widths = packed[0].width, packed[2].width
        self._depth, self._staged_type = max(p.depth for p in packed), packed[0].staged_type
        self._space = space

    def __call__(
        self, x: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, attend: Attend
    ) -> None:
        rows, keys, space = x.numpy(), as_array(cache), self._space
        (_, kv_heads, _, dim), count = keys.shape, len(rows)
        heads = self._widths[0] // dim - 2 * kv_heads
        _run(
            *self._constants,
            (positions.numpy(), slots.numpy(), cast(Attention, attend).plan(heads, kv_heads, dim)),
            keys,
            rows,
            self._widths,
            space.scratch("queries", count * heads * dim).reshape(count, heads, dim),
            space.scratch("activations", count * max(self._widths)),
            space.scratch("staging", count * self._depth, self._staged_type),
            space.threads,
        )


@caller
def _run(
    projections: tuple[Operands, ...],
    rotary: tuple[Array, Array],
    scoring: Scores,
    places: tuple[Array, Array, Plan],
    cache: Array,
    x: Array,
    widths: tuple[int, int],
    queries: Array,
    spare: Array,  # holds the qkv, then attention's result, then the hidden layer
    staging: Array,
    threads: int,
) -> None:
    (to_qkv, to_out, gate_up, down), (positions, slots, plan) = projections, places
    (count, heads, dim), (table, norms) = queries.shape, rotary
    qkv = spare[: count * widths[0]].reshape(count, widths[0])
    mixed = spare[: count * heads * dim].reshape(count, heads * dim)
    hidden = spare[: count * widths[1]].reshape(count, widths[1])
    new, add = count < 0, count >= 0  # For each literal, numba would compile `multiply` again.

    multiply(x, to_qkv, staging, new, qkv, threads)
    rotate_and_store(qkv.reshape(count, -1, dim), positions, slots, table, norms, cache, queries)
    attend(queries, cache, plan, scoring, mixed, threads)
    multiply(mixed, to_out, staging, add, x, threads)
    multiply(x, gate_up, staging, new, hidden, threads)
    multiply(hidden, down, staging, add, x, threads)

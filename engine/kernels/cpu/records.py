"""The executor's instructions and batch metadata, as NumPy records.

numba compiles slowly for long lists of arrays, and for every new length again. So arrays travel as
addresses in records of a fixed type, and `array_at` makes arrays of them again.
"""

from typing import Any

import numpy as np
from torch import Tensor

from ...arrays import Array
from ...jit.pointers import address_of

Record = Any

# Opcodes. All but ATTEND work on each row separately.
MULTIPLY, STORE_KV, ATTEND, MERGE_SPLITS, GATHER_ROWS = range(5)

# Buffers of float32 rows.
HIDDEN = 0  # the residual stream
HEADS = 1  # queries, which attention replaces with its result
KEPT_HIDDEN, KEPT_HEADS = 2, 3  # only the rows that need logits
# A multiply's result, for the next instruction. These two hold only a block for each thread.
# Threads share a multiply, so one that reads the first cannot also write to it.
PROJECTED, PROJECTED_AGAIN = 4, 5
BUFFERS = 6

INSTRUCTION = np.dtype(
    [
        ("opcode", np.int64),
        ("source", np.int64),  # a buffer
        ("target", np.int64),
        ("source_width", np.int64),
        ("target_width", np.int64),
        ("is_kept", np.int64),  # whether it runs only on the rows that need logits
        ("chain_end", np.int64),  # up to this instruction, a block of rows needs no other block
        # MULTIPLY
        ("norm", np.intp),  # [source_width], or 0
        ("eps", np.float64),
        ("weights", np.intp),  # [2] int64, which an update may change: see `PanelLinear`
        ("affine", np.intp),  # [all panels, 2, PANEL]: each column's scale, then its bias
        ("panels", np.intp),  # [panel_count] int64: those to compute
        ("panel_count", np.int64),
        ("activation", np.int64),
        ("adds", np.int64),  # whether the result is added to the target
        # STORE_KV, ATTEND and MERGE_SPLITS
        ("layer", np.int64),  # the layer of the KV cache
        ("is_cross", np.int64),  # which of the two METADATA applies
        # STORE_KV
        ("rotary", np.intp),  # `Rotary.table`, or 0
        ("key_norm", np.intp),  # [dim], or 0. The queries' is `norm`.
        ("key_eps", np.float64),
        # ATTEND, as in `Scoring`
        ("scale", np.float64),
        ("window", np.int64),
        ("softcap", np.float64),
        ("bias", np.intp),  # [heads, 2 * reach + 1], or 0
        ("reach", np.int64),
    ]
)

# Where a pass's tokens are cached, and what they attend to. Arrays are int32.
METADATA = np.dtype(
    [
        # As in `Inputs`
        ("slots", np.intp),
        ("keep", np.intp),
        # As in `AttentionMetadata`
        ("positions", np.intp),
        ("visible", np.intp),
        ("depth", np.intp),
        ("private_start", np.intp),
        ("token_bounds", np.intp),
        ("shared_bounds", np.intp),
        ("shared", np.intp),
        ("private", np.intp),
        # A tile is a run of one segment's tokens.
        ("tile_bounds", np.intp),  # [segments + 1] each segment's tiles
        ("tiles", np.int64),
        ("keys", np.int64),  # that the tokens see, all together
        ("splits", np.int64),  # into how many runs a tile's shared keys are divided
        ("partials", np.intp),  # float32 [tokens, heads, splits, dim + 1]: result and log-sum-exp
    ]
)


class Fields:
    """Values for some fields of a record. Keeps alive the arrays that are passed by address."""

    def __init__(self, **values: Array | Tensor | float) -> None:
        self.values = values

    def __or__(self, other: "Fields") -> "Fields":
        return Fields(**self.values | other.values)

    def row(self, dtype: np.dtype[np.void]) -> tuple[float, ...]:
        """Returns the values as one record of `dtype`. Fields that are not given are 0."""
        numbers = dict.fromkeys(dtype.names or (), 0.0)
        for name, value in self.values.items():
            numbers[name] = address(value) if isinstance(value, (np.ndarray, Tensor)) else value
        return tuple(numbers.values())


def address(array: Array | Tensor) -> int:
    if isinstance(array, Tensor):
        assert array.is_contiguous()
        return array.data_ptr()
    return address_of(array)

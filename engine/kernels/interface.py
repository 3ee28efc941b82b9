"""One signature for each kernel. `reference` defines what they compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, Literal, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Floats, Ints, expand

T = TypeVar("T")

BIAS_MARGIN = 16


@dataclass(frozen=True)
class AttentionMetadata(Generic[T]):
    """Which cache slots each token of a pass attends to, as int32 arrays or tensors.

    A segment is one request's run of tokens. Token `t` of segment `s` sees the first
    `visible[t]` slots of `shared[shared_bounds[s]:]`, which stand at positions 0, 1, ...,
    and after them its own `depth[t]` slots, `private[private_start[t]:]`. That covers a causal
    prompt chunk, beams, draft trees, an encoder (all visible) and cross-attention (no depth).
    """

    positions: T  # [tokens]
    visible: T  # [tokens]
    depth: T  # [tokens]
    private_start: T  # [tokens]
    token_bounds: T  # [segments + 1]
    shared_bounds: T  # [segments + 1]
    shared: T
    private: T


@dataclass(frozen=True)
class Scoring:
    """How one layer turns query-key products into attention scores."""

    scale: float
    window: int = 0  # a query sees keys less than this far behind it; 0 is no limit
    softcap: float = 0.0
    # float32 [heads, 2R + 1], at R + clip(key - query position, -R, R). Each row begins and ends
    # with `BIAS_MARGIN` equal values, so that a CPU can clip a whole vector of keys at once.
    bias: Tensor | None = None


@dataclass(frozen=True)
class Norm:
    """RMS normalisation. Kernels make no copy of a weight that has their activations' type, so
    it can be updated in place. The same goes for `Scoring.bias`.
    """

    weight: Tensor
    eps: float


Activation = Literal["relu", "swiglu"]


@dataclass(frozen=True)
class Weights:
    """`activation(norm(x) @ weight.T + bias)`. Under swiglu, gate rows come before up rows."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    norm: Norm | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class Rotary:
    """Rotary embedding (RoPE, rotate-half), applied after Qwen3's per-head norms, if any."""

    table: Tensor  # float [positions, head_dim]: the cosines of each pair, then the sines
    query_norm: Norm | None = None
    key_norm: Norm | None = None


class Head(Protocol):
    def __call__(self, x: Tensor, out: Tensor, columns: Ints | None = None) -> None:
        """Writes float32 logits. Given sorted `columns`, it may leave all others as they are."""


class Projection(Protocol):
    """It may keep the tensors that it is made from, and `load` then overwrites them."""

    @property
    def head(self) -> Head:
        """The same multiply, as an output head."""

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """[tokens, in] -> [tokens, out], added to `residual` in place if there is one."""

    def load(self, matrices: Sequence[Tensor], bias: Tensor | None) -> None:
        """Copies in new values, of any type and device. `matrices` are the weight's rows."""

    def release(self) -> None:
        """Frees the weight's memory. The projection must not run until the next `load`."""


class Attend(Protocol):
    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        """query [tokens, heads, dim], cache [2, kv_heads, slots, dim] -> [tokens, heads * dim]

        The query's first axis may be strided. The pass's own keys are already in the cache.
        """


@dataclass(frozen=True)
class Inputs:
    """A batch on the device, with its attention planned."""

    tokens: Tensor
    slots: Tensor
    keep: Tensor
    positions: Tensor
    attend: Attend


# A program is a list of these operations. They work on x, the hidden state of each token, and on
# y, the result of the operation before.


@dataclass(frozen=True)
class Project:
    """y = projection(x)"""

    projection: Projection


@dataclass(frozen=True)
class ProjectAgain:
    """y = projection(y)"""

    projection: Projection


@dataclass(frozen=True)
class StoreKV:
    """Writes y's keys and values to a layer of the cache, and leaves its queries in y."""

    layer: int
    rotary: Rotary | None = None
    is_cross: bool = False  # whether the slots are those of cross-attention's inputs


@dataclass(frozen=True)
class Attention:
    """y = attention of the queries y over a layer of the KV cache"""

    layer: int
    scoring: Scoring
    is_cross: bool = False


@dataclass(frozen=True)
class KeepRows:
    """Drops the rows of x and y that need no logits. It follows a program's last attention."""


@dataclass(frozen=True)
class AddToHidden:
    """x += projection(y)"""

    projection: Projection


@dataclass(frozen=True)
class Transform:
    """x = function(x), for operations that have no kernel. y is not valid afterwards."""

    function: Callable[[Tensor], Tensor]


Op = Project | ProjectAgain | StoreKV | Attention | KeepRows | AddToHidden | Transform


class Program(Protocol):
    def __call__(
        self, x: Tensor, cache: Sequence[Tensor], inputs: Inputs, cross: Inputs | None = None
    ) -> Tensor:
        """Returns x after all the operations. The given `x` may be overwritten."""


class Kernels(Protocol):
    """The kernels that a backend provides for the forward pass."""

    description: str  # for the log
    activations: torch.dtype

    def projection(self, weights: Weights) -> Projection: ...

    def attention(self, host: AttentionMetadata[Ints], device: AttentionMetadata[Tensor]) -> Attend:
        """Plans one pass's attention, once for all layers."""

    def rotate_and_store(
        self, qkv: Tensor, positions: Tensor, slots: Tensor, cache: Tensor, rotary: Rotary | None
    ) -> Tensor:
        """Writes the keys and values of qkv [tokens, heads + 2 * kv_heads, dim] to the cache.

        Returns the queries. `qkv` may be overwritten.
        """

    def program(self, ops: Sequence[Op]) -> Program:
        """Combines `ops`, whose projections come from these kernels, into one callable."""


class Normalize(IntEnum):
    """How a row of logits is normalized before it is added to its beam's cumulative logprob."""

    NOTHING = 0
    ALL = 1  # log-softmax, over the row's support if it has one, then the mask
    LEGAL = 2  # the mask, then log-softmax; masked logits may hold anything, even NaN


@dataclass(frozen=True)
class Support:
    """For some rows, the only tokens that have a probability. Their other logits may hold anything.

    A row's legal tokens lie within its support. Rows may share a run of `tokens`.
    """

    starts: Ints  # [n] where the row's run of `tokens` starts, or -1 for the whole vocabulary
    stops: Ints  # [n]
    tokens: Ints  # int32, distinct within a run

    def of(self, rows: slice) -> "Support":
        return Support(self.starts[rows], self.stops[rows], self.tokens)


@dataclass(frozen=True)
class SelectionTable:
    """Rows of logits, in groups whose candidates compete with each other. All on the host.

    A row's legal tokens are a list, a bitmask, or the whole vocabulary if it has neither.
    Either all the rows of a group have lists, or none does.
    """

    rows: Ints  # [n] the row of the logits
    sums: Floats  # [n] float32
    normalize: Ints  # [n]
    mask_rows: Ints  # [n] the row of `masks`, or -1
    masks: Array  # uint32 [m, ceil(vocab / 32)]; token t is bit t % 32 of word t // 32
    list_starts: Ints  # [n] where the row's run of `lists` starts, or -1
    list_stops: Ints  # [n]
    lists: Ints  # int32 tokens, distinct within a run
    group_bounds: Ints  # [groups + 1] each group is a non-empty run of the n rows
    counts: Ints  # [groups] how many candidates each wants
    support: Support | None = None

    def listed(self) -> tuple[Ints, Ints]:
        """Returns the rows and tokens of all list entries, as two parallel arrays."""
        rows, places = expand(self.list_starts, self.list_stops)
        return rows, self.lists[places]


@dataclass(frozen=True)
class Selected:
    keys: Tensor  # each group's best `counts` candidates, best first, concatenated
    totals: Tensor  # [n] float32: the log-sum-exp subtracted from each row's logits, or 0


class Select(Protocol):
    def __call__(self, logits: Tensor, table: SelectionTable) -> Selected:
        """The beam-search kernel.

        A candidate is one int64 key that sorts as it ranks. The high half is its float32 sum,
        with the bits of a negative one flipped. The low half is the complement of
        `row within the group * vocab + token`, so ties go to the earlier row, then the lower
        token. A group with too few legal candidates ends in keys whose sum is -inf.
        """


NO_CANDIDATE = (0xFF800000 ^ 0x7FFFFFFF) - (1 << 32) << 32  # the least key with a sum of -inf


def decode_keys(keys: Ints) -> tuple[Floats, Ints]:
    """Returns each key's sum and its index within the group."""
    high = (keys >> 32).astype(np.int32)
    return (high ^ ((high >> 31) & 0x7FFFFFFF)).view(np.float32), ~keys & 0xFFFFFFFF

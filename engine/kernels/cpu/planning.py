"""How one pass's attention is shared out among the threads."""

import math

import numpy as np
import torch
from torch import Tensor

from ...arrays import Ints
from ..interface import AttentionMetadata, Scoring
from .attention import TILE_ROWS
from .executor import Executable
from .memory import Workspace
from .records import ATTEND, HEADS, MERGE_SPLITS, Fields

_LEAST_KEYS = 128  # the fewest keys in a split


class AttentionPlanner:
    """Plans one pass's attention. Programs read its `metadata`; calling it runs a single layer."""

    def __init__(
        self,
        host: AttentionMetadata[Ints],
        device: AttentionMetadata[Tensor],
        space: Workspace,
        executables: dict[tuple[Scoring, int], Executable],  # kept from pass to pass
    ) -> None:
        assert all(array.dtype == torch.int32 for array in vars(device).values())
        self._host, self._device, self._space, self._executables = host, device, space, executables
        self._plans: dict[tuple[int, int, int], Fields] = {}

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        x = query.clone(memory_format=torch.contiguous_format).flatten(1)
        rows, width = x.shape
        if (scoring, width) not in self._executables:
            instructions = attention_instructions(scoring, width)
            self._executables[scoring, width] = Executable(instructions, self._space)
        metadata = [self.metadata(width, cache)]
        self._executables[scoring, width].run({HEADS: x}, rows, 0, [cache], metadata)
        return x

    def metadata(self, query_width: int, cache: Tensor) -> Fields:
        _, kv_heads, _, dim = cache.shape
        if (shape := (query_width // dim, kv_heads, dim)) not in self._plans:
            self._plans[shape] = Fields(**vars(self._device)) | self._plan(*shape)
        return self._plans[shape]

    def _plan(self, heads: int, kv_heads: int, dim: int) -> Fields:
        bounds, threads = self._host.token_bounds, self._space.threads
        most_tokens = max(1, TILE_ROWS // (heads // kv_heads))
        tile_bounds = np.zeros(len(bounds), np.int32)
        (-((bounds[:-1] - bounds[1:]) // most_tokens)).cumsum(out=tile_bounds[1:])
        tiles, splits = int(tile_bounds[-1]), 1
        # With few tiles, long runs of keys are split so that every thread gets as much.
        if 0 < tiles * kv_heads < 4 * threads:
            even = threads // math.gcd(tiles * kv_heads, threads)
            splits = max(1, min(even, int(self._host.visible.max()) // _LEAST_KEYS))
        rows = int(bounds[-1]) * heads * splits if splits > 1 else 0
        partials = self._space.scratch("partials", rows, dim + 1)
        keys = int(self._host.visible.sum())
        return Fields(
            tile_bounds=tile_bounds, tiles=tiles, splits=splits, partials=partials, keys=keys
        )


def attention_instructions(scoring: Scoring, width: int) -> list[Fields]:
    attend = Fields(
        opcode=ATTEND, scale=scoring.scale, window=scoring.window, softcap=scoring.softcap
    )
    if scoring.bias is not None:
        attend |= Fields(bias=scoring.bias.float(), reach=scoring.bias.shape[1] // 2)
    in_place = Fields(source=HEADS, target=HEADS, source_width=width, target_width=width)
    return [attend | in_place, Fields(opcode=MERGE_SPLITS) | in_place]

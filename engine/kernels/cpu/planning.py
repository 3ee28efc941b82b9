"""How one pass's attention is shared out among the lanes and threads."""

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array, Ints, expand
from ..interface import Scoring, Sight
from .attention import QUERIES, Plan, Scores, attend
from .jit import LANES
from .memory import NONE, Workspace, as_array

_LEAST_QUERIES = 6  # With fewer for each key, most lanes would idle.
_LEAST_KEYS = 128  # in a split


class Attention:
    def __init__(self, sight: Sight[Ints], space: Workspace) -> None:
        self._sight, self._space = sight, space
        self._plans: dict[tuple[int, int, int], Plan] = {}

    def __call__(self, query: Tensor, cache: Tensor, scoring: Scoring) -> Tensor:
        queries, keys = query.contiguous().numpy(), as_array(cache)
        tokens, heads, dim = queries.shape
        out, plan = torch.empty(tokens, heads * dim), self.plan(heads, keys.shape[1], dim)
        attend(queries, keys, plan, scores(scoring), out.numpy(), self._space.threads)
        return out

    def plan(self, heads: int, kv_heads: int, dim: int) -> Plan:
        """Made at the first call, when the numbers of heads are known."""
        if (shape := (heads, kv_heads, dim)) not in self._plans:
            self._plans[shape] = self._plan(*shape)
        return self._plans[shape]

    def _plan(self, heads: int, kv_heads: int, dim: int) -> Plan:
        sight, sizes, threads = self._sight, np.diff(self._sight.token_bounds), self._space.threads
        bounds = sight.token_bounds.astype(np.int64) * (heads // kv_heads)
        is_tiled = np.diff(bounds) >= _LEAST_QUERIES
        counts = -(-np.diff(bounds) // QUERIES) * is_tiled
        segments, numbers = expand(np.zeros_like(counts), counts)
        firsts = bounds[segments] + numbers * QUERIES
        tiles = np.stack([firsts, np.minimum(firsts + QUERIES, bounds[segments + 1])], axis=1)

        columns: list[Array] = [sight.positions, sight.visible, sight.depth, sight.private_start]
        columns += [sight.shared_bounds[:-1].repeat(sizes), is_tiled.repeat(sizes)]
        table = np.stack(columns, axis=1, dtype=np.int64)
        # With few tasks, long runs of keys are split so that every thread gets as much.
        tasks, splits = len(firsts) * kv_heads, 1
        if 0 < tasks < 4 * threads:
            even = threads // np.gcd(tasks, threads)
            splits = max(1, min(even, int(sight.visible.max()) // _LEAST_KEYS))
        shape, padded = (len(table), heads, splits), -(-dim // LANES) * LANES
        mixed = self._space.scratch("mixed", len(table) * heads * splits * padded)
        sums = mixed.reshape(*shape, padded), np.empty((*shape, 2), np.float32)
        return table, sight.shared, sight.private, *sums, tiles


def scores(scoring: Scoring) -> Scores:
    bias = NONE if scoring.bias is None else scoring.bias.numpy()
    return float(scoring.scale), scoring.window, float(scoring.softcap), bias

"""The memory and threads that one model's CPU kernels work with."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from .threads import thread_count

_CHUNK_BYTES = 64 << 20
_LINE = 64


def as_array(tensor: Tensor) -> Array:
    """Returns a NumPy view of `tensor`. NumPy has no bfloat16, so that is viewed as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Workspace:
    def __init__(self, dtype: torch.dtype, weights: torch.dtype | None) -> None:
        """`dtype` is the KV cache's type. `weights` is None if oneDNN does the multiplies."""
        self.threads, self.dtype, self.weights = thread_count(), dtype, weights
        staged = torch.int16 if weights == torch.int8 else weights
        narrow = torch.bfloat16 if weights == torch.float32 else None
        # Empty arrays, which tell numba the types that it is to compile for.
        self.type_samples: list[Any] = [
            None if kind is None else as_array(torch.empty(0, dtype=kind))
            for kind in (dtype, weights, staged, narrow)
        ]
        self._chunk = _aligned(0)
        self._scratch: dict[str, Array] = {}

    def allocate(self, size: int) -> Array:
        """Returns whole cache lines of a large shared array, so that NumPy requests huge pages."""
        if size > len(self._chunk):
            self._chunk = _aligned(max(size, _CHUNK_BYTES))
        memory, self._chunk = self._chunk[:size], self._chunk[size:]
        return memory

    def release(self) -> None:
        """Frees the scratch memory. A shared array goes with the last piece cut from it."""
        self._chunk, self._scratch = _aligned(0), {}

    def scratch(self, use: str, rows: int, columns: int) -> Array:
        """Returns a float32 buffer that is valid until the next call with the same `use`.

        The memory is reused, since fresh pages are slow.
        """
        if (size := max(1, 4 * rows * columns)) > len(self._scratch.get(use, ())):
            self._scratch[use] = _aligned(2 ** math.ceil(math.log2(size)))
        return np.ndarray((rows, columns), np.float32, self._scratch[use])


def _aligned(size: int) -> Array:
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size]

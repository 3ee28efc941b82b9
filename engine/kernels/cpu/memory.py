"""The memory and threads that one model's CPU kernels work with."""

import math

import numpy as np
import torch
from torch import Tensor

from ...arrays import Array
from .threads import thread_count

NONE = np.empty((0, 0), np.float32)  # A kernel would be compiled again for None.

_CHUNK_BYTES = 64 << 20
_LINE = 64
_FLOAT32 = np.dtype(np.float32)


def as_array(tensor: Tensor) -> Array:
    """The same memory. NumPy has no bfloat16, so the kernels know it as uint16."""
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


class Workspace:
    def __init__(self) -> None:
        self.threads = thread_count()
        self._chunk = _aligned(0)
        self._scratch: dict[str, Array] = {}

    def keep(self, tensor: Tensor) -> Tensor:
        """A contiguous copy. Weights share large arrays, for which NumPy asks for huge pages."""
        size = -(-tensor.nbytes // _LINE) * _LINE
        if size > len(self._chunk):
            self._chunk = _aligned(max(size, _CHUNK_BYTES))
        memory, self._chunk = self._chunk[: tensor.nbytes], self._chunk[size:]
        return torch.from_numpy(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def scratch(self, use: str, count: int, dtype: np.dtype[np.generic] = _FLOAT32) -> Array:
        """Valid until the next call for that use. It is kept, since fresh pages are slow."""
        if (size := max(1, count * dtype.itemsize)) > len(self._scratch.get(use, ())):
            self._scratch[use] = _aligned(2 ** math.ceil(math.log2(size)))
        return np.ndarray(count, dtype, self._scratch[use])


def _aligned(size: int) -> Array:
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size]

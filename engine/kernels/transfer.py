"""Every copy between host and device. Arrays travel together, through pinned memory.

torch's allocator keeps a pinned block from reuse until the copy that reads it is done, so each
upload takes a fresh one and the host never waits.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array

ALIGNMENT = 16  # bytes. Triton compiles a kernel again for a pointer that is less aligned.


def upload(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Uploads the arrays in one asynchronous copy. On a CPU the tensors share their memory."""
    # NumPy calls a reversed array of one element contiguous, and torch refuses it.
    arrays = [np.ascontiguousarray(array) if len(array) > 1 else array.copy() for array in arrays]
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    return _split(_stage(arrays, device).to(device, non_blocking=True), tensors)


def upload_into(buffer: Tensor, array: Array) -> None:
    """Uploads `array` asynchronously to the start of a flat buffer that a CUDA graph reads."""
    staged = _stage([array], buffer.device).view(buffer.dtype)
    buffer[: len(staged)].copy_(staged, non_blocking=True)


class Download:
    """One copy to the host, queued after the work that makes `tensors` and before later work."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors, self._host = tensors, None
        if tensors and (device := tensors[0].device).type != "cpu":
            packed = _pack(tensors)
            self._host = torch.empty(len(packed), dtype=torch.uint8, pin_memory=packed.is_cuda)
            self._host.copy_(packed, non_blocking=True)
            self._arrived = torch.get_device_module(device).Event()
            self._arrived.record()

    def wait(self) -> list[Array]:
        if self._host is None:
            return [tensor.numpy() for tensor in self._tensors]
        self._arrived.synchronize()
        return [tensor.numpy() for tensor in _unpack(self._host, self._tensors)]


def download(tensors: Sequence[Tensor]) -> list[Array]:
    return Download(tensors).wait()


def _pack(tensors: Sequence[Tensor]) -> Tensor:
    flat = [t.contiguous().as_strided([t.numel()], [1]).view(torch.uint8) for t in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def _unpack(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = packed.split_with_sizes([tensor.nbytes for tensor in like])
    # The results outlive the step, and must not keep pinned memory with them.
    return [part.clone().view(t.dtype).view(t.shape) for part, t in zip(parts, like, strict=True)]


def _starts(parts: Sequence[Array | Tensor]) -> list[int]:
    return list(accumulate((-(-part.nbytes // ALIGNMENT) * ALIGNMENT for part in parts), initial=0))


def _stage(arrays: Sequence[Array], device: torch.device) -> Tensor:
    starts = _starts(arrays)
    staged = torch.empty(starts[-1], dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = staged.numpy()  # NumPy copies a small array several times faster than torch.
    for start, array in zip(starts, arrays, strict=False):
        memory[start : start + array.nbytes] = array.ravel().view(np.uint8)
    return staged


def _split(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [
        packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(_starts(like), like, strict=False)
    ]

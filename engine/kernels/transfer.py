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
    """One copy that the host does not wait for. On a CPU the tensors share the arrays' memory."""
    # NumPy calls a reversed array of one element contiguous, and torch refuses it.
    arrays = [np.ascontiguousarray(array) if len(array) > 1 else array.copy() for array in arrays]
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cpu":
        return tensors
    return _split(_stage(arrays, device).to(device, non_blocking=True), tensors)


def upload_into(buffer: Tensor, array: Array) -> None:
    """The same, to the start of a flat buffer that a CUDA graph reads."""
    staged = _stage([array], buffer.device).view(buffer.dtype)
    buffer[: len(staged)].copy_(staged, non_blocking=True)


def download(tensors: Sequence[Tensor]) -> list[Array]:
    """One copy, and the step's one wait for the device."""
    if tensors and tensors[0].device.type != "cpu":
        tensors = _fetch(tensors)
    return [tensor.numpy() for tensor in tensors]


def _fetch(tensors: Sequence[Tensor]) -> list[Tensor]:
    flat = [t.contiguous().as_strided([t.numel()], [1]).view(torch.uint8) for t in tensors]
    packed = torch.cat(flat)
    host = torch.empty(len(packed), dtype=torch.uint8, pin_memory=packed.is_cuda).copy_(packed)
    parts = host.split_with_sizes([len(part) for part in flat])
    # The results outlive the step, and must not keep pinned memory with them.
    return [
        part.clone().view(t.dtype).view(t.shape) for part, t in zip(parts, tensors, strict=True)
    ]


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

"""Every copy between host and device. Arrays travel together, through pinned memory."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, offsets

_ALIGNMENT = 16


def upload(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """One copy that the host does not wait for. On a CPU the tensors share the arrays' memory."""
    tensors = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
    if device.type == "cpu":
        return tensors
    return _split(_join(tensors, pinned=True).to(device, non_blocking=True), tensors)


def download(tensors: Sequence[Tensor]) -> list[Array]:
    """One copy, and the step's one wait for the device."""
    if tensors and tensors[0].device.type != "cpu":
        packed = _join(tensors, pinned=False)
        host = torch.empty_like(packed, device="cpu", pin_memory=True).copy_(packed)
        # The results outlive the step, and must not keep pinned memory with them.
        tensors = _split(host.clone(), tensors)
    return [tensor.numpy() for tensor in tensors]


def _starts(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(int, offsets([-(-t.nbytes // _ALIGNMENT) * _ALIGNMENT for t in tensors])))


def _join(tensors: Sequence[Tensor], pinned: bool) -> Tensor:
    size, device = _starts(tensors)[-1], tensors[0].device
    packed = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=pinned)
    for part, tensor in zip(_split(packed, tensors), tensors, strict=True):
        part.copy_(tensor)
    return packed


def _split(packed: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [
        packed[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for start, tensor in zip(_starts(like), like, strict=False)
    ]

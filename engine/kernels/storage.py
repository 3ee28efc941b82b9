"""Frees and refills a tensor's memory under all its views, which stay valid."""

from torch import Tensor


def release(tensor: Tensor) -> None:
    """Nothing may read the tensor until it is refilled. One that maps a file is left as it is."""
    storage = tensor.untyped_storage()
    if storage.resizable() and storage.nbytes() == tensor.nbytes:
        storage.resize_(0)


def refilled(tensor: Tensor) -> Tensor:
    """Returns the tensor, with memory again if it was released. Otherwise its address stays."""
    if not (storage := tensor.untyped_storage()).nbytes():
        storage.resize_(tensor.nbytes)
    return tensor

"""The packing that a GPU's copies go through, run here between two buffers on the host."""

import numpy as np
import torch

from hornbeam.engine.kernels import transfer

CPU = torch.device("cpu")
ARRAYS = [
    np.array([True, False, True]),
    np.arange(6, dtype=np.int64).reshape(2, 3).T,
    np.empty((0, 5), np.int32),
    np.array([1.5, -np.inf], np.float32),
    np.arange(1, dtype=np.int32)[::-1],
]


def assert_same(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one.numpy(), other, strict=True)


def test_arrays_of_any_dtype_and_layout_travel_up_together_and_stay_aligned():
    tensors = transfer._split(transfer._stage(ARRAYS, CPU), transfer.upload(ARRAYS, CPU))
    assert_same(tensors, ARRAYS)
    assert all(tensor.data_ptr() % 16 == 0 for tensor in tensors)


def test_tensors_of_any_dtype_and_layout_travel_down_together():
    grid = torch.arange(12).view(3, 4)
    tensors = [*transfer.upload(ARRAYS, CPU), grid[:, 1], grid[2:, 3], grid.T, grid[1, 1]]
    arrived = transfer._unpack(transfer._pack(tensors), tensors)
    assert_same(arrived, [tensor.numpy() for tensor in tensors])

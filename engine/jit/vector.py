"""An array that compiled code can grow, for state whose size is not known beforehand."""

from typing import Annotated, Any

import numpy as np
from numba.core import types

from .decorators import jit_helper
from .pointers import view

# A record's field: address, length and capacity. Zeros are an empty vector. `view` reads it as it
# does a `Ref`. Whoever owns the record calls `free`.
Vector = Annotated[Any, (np.int64, 3)]
_ADDRESS, LENGTH, _CAPACITY = range(3)

_reallocate = types.ExternalFunction("PyMem_RawRealloc", types.int64(types.int64, types.int64))
_free = types.ExternalFunction("PyMem_RawFree", types.void(types.int64))


@jit_helper
def append(vector: Vector, dtype: Any) -> int:
    """Adds an element whose value is undefined, and returns its index.

    The elements may move, so a view or an element that was taken before must not be used after.
    """
    length = int(vector[LENGTH])
    if length == vector[_CAPACITY]:
        capacity = 2 * length + 16
        address = _reallocate(vector[_ADDRESS], capacity * view(vector, dtype).itemsize)
        if not address:
            raise MemoryError
        vector[_ADDRESS], vector[_CAPACITY] = address, capacity
    vector[LENGTH] = length + 1
    return length


@jit_helper
def truncate(vector: Vector) -> None:
    """Removes all elements, and keeps their memory for the next ones."""
    vector[LENGTH] = 0


@jit_helper
def free(vector: Vector) -> None:
    _free(vector[_ADDRESS])
    vector[_ADDRESS] = vector[LENGTH] = vector[_CAPACITY] = 0

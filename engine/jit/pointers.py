"""Arrays by address. numba compiles slowly for long lists of arguments, so a record points at the
arrays that go with it, and compiled code makes arrays of them again.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..arrays import Array, Ints
from .decorators import compiled


def address_of(array: Array) -> int:
    """Reads the pointer that begins every NumPy array. `array.ctypes.data` is ten times slower."""
    assert array.flags.c_contiguous
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


def reference_to(array: Array) -> tuple[int, int]:
    """Returns the value of a `Ref` field. The caller keeps the array alive while that is used."""
    return address_of(array), len(array)


def _view(_: Any, ref: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pair = context.make_array(ref)(context, builder, values[0]).data
        address, length = (
            builder.load(builder.gep(pair, [context.get_constant(types.intp, at)])) for at in (0, 1)
        )
        return emit_array(context, builder, kind, address, [length])

    return kind(ref, dtype), emit


def _array_at(_: Any, address: Any, shape: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, len(shape), "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(cgutils.unpack_tuple(builder, values[1]), shape, strict=True)
        sizes = [context.cast(builder, size, type_, types.int64) for size, type_ in pairs]
        return emit_array(context, builder, kind, values[0], sizes)

    return kind(address, shape, dtype), emit


# In compiled code, `view(ref, dtype)` is the array behind a `Ref` field, and
# `array_at(address, shape, dtype)` the contiguous array at an address.
view: Callable[[Any, Any], Array] = intrinsic(_view)
array_at: Callable[[Any, Any, Any], Array] = intrinsic(_array_at)


def emit_array(context: Any, builder: Any, kind: Any, address: Any, sizes: list[Any]) -> Any:
    """Emits the LLVM code that builds a numba array of type `kind`, which owns no memory."""
    item_bytes = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    strides = [context.get_constant(types.intp, item_bytes)]
    for size in sizes[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array = context.make_array(kind)(context, builder)
    data = builder.inttoptr(address, array.data.type)
    context.populate_array(
        array, data=data, shape=sizes, strides=strides, itemsize=strides[-1], meminfo=None
    )
    return array._getvalue()


def join_arrays(refs: Ints) -> tuple[Ints, Ints]:
    """Concatenates the arrays of 32-bit values behind `refs` [n, 2].

    Returns the number of each element's array, and the elements as int32.
    """
    words = np.empty(refs[:, 1].sum(), np.int32)
    _copy_all(np.ascontiguousarray(refs), words)
    return np.arange(len(refs)).repeat(refs[:, 1]), words


@compiled
def _copy_all(refs: Ints, words: Ints) -> None:
    count = 0
    for at in range(len(refs)):
        for word in view(refs[at], np.int32):
            words[count] = word
            count += 1

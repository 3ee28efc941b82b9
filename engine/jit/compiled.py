"""numba for the search: typed records, and functions that work on arrays of them."""

import logging
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar, cast, get_type_hints

import numba
import numpy as np
from numba.core import types
from numba.extending import intrinsic

from ..arrays import Array, Floats, Ints

log = logging.getLogger(__name__)

F = TypeVar("F", bound=Callable[..., Any])

# The types of a record's fields.
Flag = Annotated[bool, np.bool_]
I8 = Annotated[int, np.int8]
I16 = Annotated[int, np.int16]
I32 = Annotated[int, np.int32]
I64 = Annotated[int, np.int64]
F32 = Annotated[float, np.float32]
F64 = Annotated[float, np.float64]
# The address and length of an array that lies outside the record. See `view`.
Ref = Annotated[Any, (np.int64, 2)]

NONE = -1  # in place of a node, slot or token

_FOLDERS = "cache", "catalog", "core", "drafts", "jit", "search"
_FILES = [
    file for name in _FOLDERS for file in sorted((Path(__file__).parents[1] / name).rglob("*.py"))
]
_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, _FILES)))


class Record:
    """Declares a structured dtype. It has no instances: annotate an array's element with it.

    Compiled code reads a field as `node.token`, and Python as `node["token"]`.
    """

    dtype: ClassVar[np.dtype[np.void]]

    def __init_subclass__(cls) -> None:
        hints = get_type_hints(cls, include_extras=True)
        del hints["dtype"]
        cls.dtype = np.dtype([(name, t.__metadata__[0]) for name, t in hints.items()], align=True)


def compiled(function: F) -> F:
    """A function that Python calls. It is cached on disk, and keeps the GIL: it ends too soon
    for another thread to gain anything.
    """
    return _compile(function, nogil=False)


def compiled_without_gil(function: F) -> F:
    """The same for a pass over a whole catalog, which the engine's thread must not wait for."""
    return _compile(function, nogil=True)


def _compile(function: F, nogil: bool) -> F:
    # numba notices a change only to the function's own file, and names the cache after it.
    function.__qualname__ += f"_{_CHECKSUM:08x}"
    dispatcher = numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, nogil=nogil)
    return cast(F, cached(dispatcher))


def cached(dispatcher: Any) -> Any:
    """Keeps its machine code on disk: beside the source, or else under the user's home."""
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # numba can write to neither.
        _warn_of_no_cache()
    return dispatcher


@cache
def _warn_of_no_cache() -> None:
    log.warning(
        "There is no writable folder for compiled kernels, so every start compiles them again. "
        "Set NUMBA_CACHE_DIR to one"
    )


def part(function: F) -> F:
    """A function that only compiled code calls. It cannot allocate, so it counts no references."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    dispatcher = numba.njit(function, error_model="numpy", **options)
    specialize = dispatcher.get_call_template

    def widened(arguments: Any, keywords: Any) -> Any:
        """Else numba compiles it again for each width of integer, and for each constant."""
        wide = [
            types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in arguments
        ]
        return specialize(tuple(wide), keywords)

    dispatcher.get_call_template = widened
    return cast(F, dispatcher)


def reference_to(array: Array) -> tuple[int, int]:
    """The value of a `Ref`. The caller keeps the array alive for as long as that is used."""
    assert array.flags.c_contiguous
    return array.ctypes.data, len(array)


def _view(_: Any, ref: Any, dtype: Any) -> Any:
    kind = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pair = context.make_array(ref)(context, builder, values[0]).data
        address, length = (
            builder.load(builder.gep(pair, [context.get_constant(types.intp, at)])) for at in (0, 1)
        )
        array = context.make_array(kind)(context, builder)
        size = context.get_abi_sizeof(context.get_data_type(kind.dtype))
        step = context.get_constant(types.intp, size)
        data = builder.inttoptr(address, array.data.type)
        context.populate_array(
            array, data=data, shape=[length], strides=[step], itemsize=step, meminfo=None
        )
        return array._getvalue()

    return kind(ref, dtype), emit


# `view(ref, dtype)` is the array behind a `Ref`, in compiled code.
view: Callable[[Any, Any], Array] = intrinsic(_view)


@part
def count_below(values: Array, value: int) -> int:
    """How many of the sorted `values` are less than `value`."""
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        if values[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@part
def contains(values: Array, value: int) -> bool:
    """Whether the sorted `values` hold `value`."""
    place = count_below(values, value)
    return bool(place < len(values) and values[place] == value)


@part
def sort_indices(order: Ints, keys: Floats, spare: Ints) -> None:
    """A stable merge sort of indices into `keys`. numba's own takes seconds to compile."""
    size = 1
    while size < len(order):
        for start in range(0, len(order), 2 * size):
            middle, stop = min(start + size, len(order)), min(start + 2 * size, len(order))
            left, right = start, middle
            for place in range(start, stop):
                if right == stop or (left < middle and keys[order[left]] <= keys[order[right]]):
                    spare[place] = order[left]
                    left += 1
                else:
                    spare[place] = order[right]
                    right += 1
        for place in range(len(order)):
            order[place] = spare[place]
        size *= 2

"""numba, typed, and a way to add single operations to it as LLVM code."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_jitable, register_model

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

LANES = 16  # LLVM splits a vector into as many registers as the CPU needs for it.
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)
_CHECKSUM = zlib.crc32(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


class _Vector(types.Type):  # type: ignore[misc]
    pass


VECTOR = _Vector("hornbeam_vector")
register_model(_Vector)(lambda known, kind: models.PrimitiveModel(known, kind, FLOATS))


def kernel(function: F) -> F:
    """Compiled at first use and cached on disk. Its `prange` loops run on all threads."""
    only_loops = dict.fromkeys(["comprehension", "reduction", "inplace_binop", "setitem"], False)
    only_loops |= {"numpy": False, "stencil": False, "fusion": False, "prange": True}
    return _cached(function, parallel=only_loops)


def caller(function: F) -> F:
    """Calls kernels in turn, and has no parallel loops of its own."""
    return _cached(function, parallel=False)


def _cached(function: F, parallel: object) -> F:
    # numba notices a change only to a kernel's own file, and names the cache after the function.
    function.__qualname__ += f"_{_CHECKSUM:08x}"
    options = {"parallel": parallel, "nogil": True, "cache": True, "error_model": "numpy"}
    return cast(F, numba.njit(function, **options))


def part(function: Callable[..., T]) -> Callable[..., T]:
    """A piece of a kernel. It cannot allocate, and so needs no reference counts."""
    options = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(
        Callable[..., T], numba.njit(function, error_model="numpy", forceinline=True, **options)
    )


@register_jitable  # type: ignore[untyped-decorator]
def scratch(rows: int, columns: int, dtype: Any) -> Any:
    """numba aligns arrays to half a cache line, where every other vector would lie across two."""
    memory = np.empty(rows * columns + 64, dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // memory.itemsize
    return memory[skip : skip + rows * columns].reshape(rows, columns)


@dataclass(frozen=True)
class Operand:
    """An argument of a primitive, while that is being compiled."""

    context: Any
    builder: Any
    type: Any
    value: Any

    def integer(self, bits: int = 64) -> Any:
        return self.context.cast(self.builder, self.value, self.type, getattr(types, f"int{bits}"))

    def floats(self) -> Any:
        """A vector as it is; a scalar in every lane."""
        if self.type == VECTOR:
            return self.value
        return splat(
            self.builder, self.context.cast(self.builder, self.value, self.type, types.float32)
        )

    def array(self) -> Any:
        return self.context.make_array(self.type)(self.context, self.builder, self.value)

    def address(self, index: "Operand") -> Any:
        """Of an array's element, unchecked."""
        array = self.array()
        kinds, values = [index.type], [index.value]
        if isinstance(index.type, types.BaseTuple):
            kinds, values = list(index.type), cgutils.unpack_tuple(self.builder, index.value)
        places = [
            Operand(self.context, self.builder, kind, value).integer()
            for kind, value in zip(kinds, values, strict=True)
        ]
        return cgutils.get_item_pointer(self.context, self.builder, self.type, array, places)


def primitive(
    result: Any, operator: Any = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *operands)` callable in kernels, or the meaning of a vector operator."""

    def define(emit: Callable[..., Any]) -> Callable[..., Any]:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = operator or emit

            def generic(self, arguments: Any, _: Any) -> Any:
                return (
                    None if operator and VECTOR not in arguments else signature(result, *arguments)
                )

        def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
            pairs = zip(call.args, values, strict=True)
            value = emit(builder, *(Operand(context, builder, *pair) for pair in pairs))
            return context.get_dummy_value() if result == types.void else value

        infer_global(operator or emit, types.Function(Typing))
        if operator:
            for kinds in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
                lower_builtin(operator, *kinds)(lower)
        else:
            lower_builtin(emit, types.VarArg(types.Any))(lower)
        return emit

    return define


def call(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    """Calls one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(empty, scalar, ir.IntType(32)(0)), [0] * LANES)


def shuffle(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def constant(value: float) -> Any:
    return (WORDS if isinstance(value, int) else FLOATS)([value] * LANES)


def fetch(builder: Any, address: Any) -> None:
    """Asks for a cache line, which may lie outside any array."""
    word, byte = ir.IntType(32), builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "prefetch.p0", ir.VoidType(), byte, word(0), word(2), word(1))

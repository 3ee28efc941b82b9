"""A vector type for numba, and a way to add single operations to it as LLVM code."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from ...jit.pointers import emit_array

LANES = 16  # LLVM splits a vector into as many registers as the CPU needs for it.
ANY = 1 << 30  # the length of an array whose indices are known to be in range
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(32), LANES)


class _Vector(types.Type):  # type: ignore[misc]
    pass


VECTOR = _Vector("hornbeam_vector")
register_model(_Vector)(lambda known, kind: models.PrimitiveModel(known, kind, FLOATS))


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
        """Returns the operand as a float vector. A scalar is broadcast to every lane."""
        if self.type == VECTOR:
            return self.value
        return splat(
            self.builder, self.context.cast(self.builder, self.value, self.type, types.float32)
        )

    def array(self) -> Any:
        return self.context.make_array(self.type)(self.context, self.builder, self.value)

    def address(self, index: "Operand") -> Any:
        """Returns a pointer to the array's element at `index`, without a bounds check."""
        return self._pointer(self._places(index), boundscheck=False)

    def vector_address(self, index: "Operand", count: "Operand | None") -> Any:
        """Like `address`. Under NUMBA_BOUNDSCHECK, it checks the first `count` lanes from there."""
        if self.context.enable_boundscheck:
            builder, places, lanes = self.builder, self._places(index), ir.IntType(64)(LANES)
            if count is not None:
                is_fewer = builder.icmp_signed("<", count.integer(), lanes)
                lanes = builder.select(is_fewer, count.integer(), lanes)
            with builder.if_then(builder.icmp_signed(">", lanes, lanes.type(0))):
                last = builder.add(places[-1], builder.sub(lanes, lanes.type(1)))
                self._pointer(places, boundscheck=True)
                self._pointer([*places[:-1], last], boundscheck=True)
        return self.address(index)

    def _pointer(self, places: list[Any], boundscheck: bool) -> Any:
        return cgutils.get_item_pointer(
            self.context, self.builder, self.type, self.array(), places, boundscheck=boundscheck
        )

    def _places(self, index: "Operand") -> list[Any]:
        kinds, values = [index.type], [index.value]
        if isinstance(index.type, types.BaseTuple):
            kinds, values = list(index.type), cgutils.unpack_tuple(self.builder, index.value)
        return [
            Operand(self.context, self.builder, kind, value).integer()
            for kind, value in zip(kinds, values, strict=True)
        ]


def primitive(
    result: Any, operator: Any = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Makes `emit(builder, *operands)` callable in kernels, or overloads a vector `operator`."""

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


@primitive(types.int32[::1])
def int32s(builder: Any, address: Operand) -> Any:
    """Short for `array_at(address, (ANY,), np.int32)`."""
    return emit_array(
        address.context, builder, types.int32[::1], address.value, [ir.IntType(64)(ANY)]
    )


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
    """Prefetches a cache line. The address may lie outside any array."""
    word, byte = ir.IntType(32), builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "prefetch.p0", ir.VoidType(), byte, word(0), word(2), word(1))

"""Vectors of 16 floats for numba, whose own vectoriser gives up on kernels like these.

Arrays may hold float32, bfloat16 (as uint16) or, for `store`, int16. A scalar may stand for any
vector. A set of lanes is an integer with a bit for each.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from .primitives import (
    FLOATS,
    LANES,
    VECTOR,
    WORDS,
    Operand,
    call,
    constant,
    fetch,
    primitive,
    splat,
)

Vector = Any
_LANE_SET = ir.VectorType(ir.IntType(1), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)


def _define_operator(symbol: Any, instruction: str) -> None:
    @primitive(VECTOR, symbol)
    def emit(builder: Any, left: Operand, right: Operand) -> Any:
        return getattr(builder, instruction)(left.floats(), right.floats(), flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


@primitive(VECTOR)
def full(builder: Any, scalar: Operand) -> Any:
    return scalar.floats()


@primitive(VECTOR)
def load(builder: Any, array: Operand, index: Operand, count: Operand | None = None) -> Any:
    """Loads a vector at `index` along the last axis. Lanes from `count` on are 0, and not read."""
    kind = FLOATS if array.type.dtype == types.float32 else _HALVES
    address = builder.bitcast(array.vector_address(index, count), kind.as_pointer())
    if count is None:
        raw = builder.load(address, align=1)
    else:
        slot = cgutils.alloca_once(builder, kind)
        with builder.if_else(_is_whole(builder, count), likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=1), slot)
            with partial:
                rest = ir.IntType(32)(1), _first(builder, count), kind(None)
                builder.store(
                    call(builder, f"masked.load.{_name_of(kind)}", kind, address, *rest), slot
                )
        raw = builder.load(slot)
    if kind is FLOATS:
        return raw
    return builder.bitcast(builder.shl(builder.zext(raw, WORDS), constant(16)), FLOATS)


@primitive(types.void)
def store(
    builder: Any, array: Operand, index: Operand, vector: Operand, count: Operand | None = None
) -> None:
    raw = vector.floats()
    if array.type.dtype == types.uint16:
        raw = builder.trunc(builder.lshr(_rounded(builder, raw), constant(16)), _HALVES)
    elif array.type.dtype == types.int16:
        raw = builder.trunc(
            builder.fptosi(call(builder, "rint.v16f32", FLOATS, raw), WORDS), _HALVES
        )
    address = builder.bitcast(array.vector_address(index, count), raw.type.as_pointer())
    if count is None:
        builder.store(raw, address, align=1)
        return
    with builder.if_else(_is_whole(builder, count), likely=True) as (whole, partial):
        with whole:
            builder.store(raw, address, align=1)
        with partial:
            rest = ir.IntType(32)(1), _first(builder, count)
            call(builder, f"masked.store.{_name_of(raw.type)}", ir.VoidType(), raw, address, *rest)


@primitive(types.void)
def store_two_rows(
    builder: Any, array: Operand, index: Operand, first: Operand, second: Operand
) -> None:
    """Stores an even row and the next in `tile`'s layout, which interleaves bfloat16 rows."""
    row, column = cgutils.unpack_tuple(builder, index.value)

    def write(vector: Any, row: Any, column: Any) -> None:
        place = cgutils.pack_array(builder, [row, column])
        address = array.address(
            Operand(index.context, builder, types.UniTuple(types.intp, 2), place)
        )
        builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=1)

    if array.type.dtype == types.float32:
        write(first.floats(), row, column)
        write(second.floats(), builder.add(row, row.type(1)), column)
        return
    low = builder.lshr(_rounded(builder, first.floats()), constant(16))
    high = builder.and_(_rounded(builder, second.floats()), constant(-1 << 16))
    write(builder.or_(low, high), builder.lshr(row, row.type(1)), builder.add(column, column))


@primitive(types.void)
def transpose(builder: Any, source: Operand, at: Operand, target: Operand, to: Operand) -> None:
    """Transposes a square of 8 x 8 words. A word is one float32 or two bfloat16."""
    kind = ir.VectorType(ir.FloatType(), 8)

    def row(array: Operand, corner: Operand, number: int) -> Any:
        start = builder.bitcast(array.address(corner), ir.IntType(8).as_pointer())
        stride = builder.extract_value(array.array().strides, 0)
        place = builder.gep(start, [builder.mul(stride, stride.type(number))])
        return builder.bitcast(place, kind.as_pointer())

    rows = [builder.load(row(source, at, number), align=1) for number in range(8)]
    # Each round swaps the off-diagonal blocks of a size, between rows that are that far apart.
    for size in 4, 2, 1:
        upper = [lane + 8 - size if lane & size else lane for lane in range(8)]
        lower = [lane + 8 if lane & size else lane + size for lane in range(8)]
        for top in (number for number in range(8) if not number & size):
            pair = rows[top], rows[top + size]
            rows[top], rows[top + size] = (
                builder.shuffle_vector(*pair, ir.VectorType(ir.IntType(32), 8)(lanes))
                for lanes in (upper, lower)
            )
    for number, values in enumerate(rows):
        builder.store(values, row(target, to, number), align=1)


@primitive(types.void)
def prefetch(builder: Any, array: Operand, index: Operand) -> None:
    fetch(builder, array.address(index))


@primitive(VECTOR)
def maximum(builder: Any, left: Operand, right: Operand) -> Any:
    """Returns the maximum of each lane, or `right` where either is NaN."""
    a, b = left.floats(), right.floats()
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@primitive(types.int64)
def at_least(builder: Any, left: Operand, right: Operand) -> Any:
    """Returns a bitmask of the lanes where `left >= right`."""
    lanes = builder.fcmp_ordered(">=", left.floats(), right.floats())
    return builder.zext(builder.bitcast(lanes, ir.IntType(LANES)), ir.IntType(64))


@primitive(VECTOR)
def where(builder: Any, lanes: Operand, inside: Operand, outside: Operand) -> Any:
    chosen = builder.bitcast(lanes.integer(LANES), _LANE_SET)
    return builder.select(chosen, inside.floats(), outside.floats())


@primitive(types.float32)
def lane(builder: Any, vector: Operand, number: Operand) -> Any:
    return builder.extract_element(vector.floats(), number.integer(32))


@primitive(types.float32)
def total(builder: Any, vector: Operand) -> Any:
    kind = ir.FloatType()
    name = "vector.reduce.fadd.v16f32"
    return call(builder, name, kind, kind(-0.0), vector.floats(), fastmath=["reassoc"])


@primitive(types.float32)
def greatest(builder: Any, vector: Operand) -> Any:
    name = "vector.reduce.fmax.v16f32"
    return call(builder, name, ir.FloatType(), vector.floats(), fastmath=["nnan"])


@primitive(VECTOR)
def exp(builder: Any, vector: Operand) -> Any:
    """Approximates exp for values up to 88, to a relative error of 2e-7. Below -87 it is 0."""

    def fma(*terms: Any) -> Any:
        return call(builder, "fmuladd.v16f32", FLOATS, *terms)

    # x = n ln 2 + r. Adding 1.5 * 2**23 rounds n, and leaves it in the low bits.
    x, shift = vector.floats(), constant(1.5 * 2**23)
    shifted = fma(x, constant(1 / math.log(2)), shift)
    n = builder.fsub(shifted, shift)
    r = fma(n, constant(0.6875 - math.log(2)), fma(n, constant(-0.6875), x))
    series = constant(1 / math.factorial(6))
    for power in reversed(range(6)):
        series = fma(series, r, constant(1 / math.factorial(power)))
    exponent = builder.shl(
        builder.add(builder.bitcast(shifted, WORDS), constant(127)), constant(23)
    )
    result = builder.fmul(series, builder.bitcast(exponent, FLOATS))
    return builder.select(builder.fcmp_ordered("<", x, constant(-87.0)), constant(0.0), result)


def _rounded(builder: Any, floats: Any) -> Any:
    """Rounds floats to 32-bit words whose high halves are the nearest bfloat16."""
    return builder.add(builder.bitcast(floats, WORDS), constant(0x8000))


def _is_whole(builder: Any, count: Operand) -> Any:
    return builder.icmp_signed(">=", count.integer(), ir.IntType(64)(LANES))


def _first(builder: Any, count: Operand) -> Any:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), splat(builder, count.integer(32)))


def _name_of(kind: Any) -> str:
    return "v16f32.p0" if kind == FLOATS else "v16i16.p0"

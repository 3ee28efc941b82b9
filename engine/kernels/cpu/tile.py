"""The innermost loop of every multiply: a tile of sums that stays in registers.

Operands are read in words of 32 bits: one float32, or two neighbours along the depth in bfloat16
or int16, which one instruction multiplies and adds. int8 weights are widened to the latter.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from .jit import FLOATS, LANES, WORDS, Operand, call, constant, fetch, primitive, shuffle, splat

_WORD, _BYTE = ir.IntType(32), ir.IntType(8)


def has_feature(name: str) -> bool:
    """Of the CPU that numba compiles for."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def tiler(shapes: Sequence[tuple[int, int]], vectors: int, prefetches: bool) -> Callable[..., Any]:
    """A primitive for tiles of these (rows, vectors) shapes. It computes

        sums[first + r, :] = sum over k < depth of x[at + r * across + k * along] * w[start + k, :]

    where rows of `sums` and `w` are `vectors` wide and strides count words. Meanwhile it asks
    for the memory from `ahead` bytes past `start` on, `pace` bytes further for each vector of
    `w`.
    """

    @primitive(types.void)
    def tile(builder: Any, shape: Operand, *operands: Operand) -> None:
        end = builder.append_basic_block()
        switch = builder.switch(shape.integer(), end)
        for number, (rows, used) in enumerate(shapes):
            block = builder.append_basic_block()
            switch.add_case(number, block)
            builder.position_at_end(block)
            emit(builder, rows, used, *operands)
            builder.branch(end)
        builder.position_at_end(end)

    def emit(builder: Any, rows: int, used: int, *operands: Operand) -> None:
        sums, first, x, at, across, along, w, start, depth, *hint = operands
        multiply_add = _MULTIPLY_ADD[x.type.dtype]
        kind = ir.VectorType(_BYTE, 2 * LANES) if w.type.dtype == types.int8 else WORDS
        words = builder.bitcast(x.address(at), _WORD.as_pointer())
        weights = builder.bitcast(w.address(start), kind.as_pointer())

        def offset(address: Any, *products: tuple[Any, int | Any]) -> Any:
            for left, right in products:
                right = left.type(right) if isinstance(right, int) else right
                address = builder.gep(address, [builder.mul(left, right)])
            return address

        one = ir.IntType(64)(1)
        totals = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows * used)]
        with cgutils.for_range(builder, depth.integer()) as loop:
            k = loop.index
            row = [
                builder.load(offset(weights, (k, vectors), (one, v)), align=1) for v in range(used)
            ]
            for v in range(used if prefetches else 0):
                ahead, pace = (operand.integer() for operand in hint)
                base = builder.bitcast(weights, _BYTE.as_pointer())
                fetch(builder, offset(base, (ahead, 1), (builder.mul(k, pace), used), (pace, v)))
            for r in range(rows):
                word = builder.load(
                    offset(words, (across.integer(), r), (k, along.integer())), align=1
                )
                for v in range(used):
                    total = totals[r * used + v]
                    new = multiply_add(builder, builder.load(total), splat(builder, word), row[v])
                    builder.store(new, total)
        out = builder.bitcast(sums.address(first), FLOATS.as_pointer())
        for place, total in enumerate(totals):
            value = builder.load(total)
            if x.type.dtype == types.int16:
                value = builder.sitofp(builder.bitcast(value, WORDS), FLOATS)
            builder.store(
                value, offset(out, (one, place // used * vectors + place % used)), align=1
            )

    return tile


def _float32(builder: Any, total: Any, x: Any, w: Any) -> Any:
    x, w = builder.bitcast(x, FLOATS), builder.bitcast(w, FLOATS)
    return call(builder, "fmuladd.v16f32", FLOATS, x, w, total)


def _bfloat16(builder: Any, total: Any, x: Any, w: Any) -> Any:
    if has_feature("avx512bf16"):
        return call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, w, x)
    total = _float32(builder, total, *(builder.shl(words, constant(16)) for words in (x, w)))
    return _float32(builder, total, *(builder.and_(words, constant(-1 << 16)) for words in (x, w)))


def _int16(builder: Any, total: Any, x: Any, w: Any) -> Any:
    """LLVM knows this pattern as one instruction."""
    halves, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    products = builder.mul(builder.sext(builder.bitcast(x, halves), wide), builder.sext(w, wide))
    pairs = builder.add(*(shuffle(builder, products, [*range(n, 2 * LANES, 2)]) for n in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(total, WORDS), pairs), FLOATS)


_MULTIPLY_ADD = {types.float32: _float32, types.uint16: _bfloat16, types.int16: _int16}

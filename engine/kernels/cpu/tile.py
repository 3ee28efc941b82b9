"""The innermost loop of every multiply: a tile of sums that stays in registers.

Operands are read in words of 32 bits: one float32, or two neighbours along the depth in bfloat16
or int16, which one instruction multiplies and adds. int8 weights are widened to the latter.

float32 rows may also meet *narrow* weights: bfloat16, of which a shift makes the same float32.
"""

import math
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.core.registry import cpu_target

from .primitives import (
    FLOATS,
    LANES,
    WORDS,
    Operand,
    call,
    constant,
    fetch,
    primitive,
    shuffle,
    splat,
)

_BYTE, _WORD, _INDEX = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def has_feature(name: str) -> bool:
    """Whether the CPU that numba compiles for has this feature."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


HAS_AVX512 = has_feature("avx512f")  # Its registers hold 32 vectors; other CPUs' hold 8.
ROWS = 6 if HAS_AVX512 else 5  # rows in a tile: as many as fit in the registers


def tiler(shapes: Sequence[tuple[int, int]]) -> Callable[..., Any]:
    """Builds a primitive `tile(shape, sums, x, top, w, left, depth)` for (rows, vectors) `shapes`.

    It sets the top left corner of `sums` to that of `x[top:] @ w[:depth, left:]`. Three optional
    arguments follow: `ahead`, `prefetch_rate` and `stretch`. Prefetching starts `ahead` bytes into
    `w`, and advances `prefetch_rate` bytes for each vector of `w` that is read. If a tile runs in
    pieces, they take turns after each `stretch` of the depth. Narrow weights need a fourth: a
    matrix that gets their float32 values.
    """

    @primitive(types.void)
    def tile(builder: Any, shape: Operand, *operands: Operand) -> None:
        end = builder.append_basic_block()
        switch = builder.switch(shape.integer(), end)
        for number, (rows, vectors) in enumerate(shapes):
            block = builder.append_basic_block()
            switch.add_case(number, block)
            builder.position_at_end(block)
            _emit(builder, rows, vectors, *operands)
            builder.branch(end)
        builder.position_at_end(end)

    return tile


def _emit(builder: Any, rows: int, vectors: int, *operands: Operand) -> None:
    sums, x, top, w, left, words, *hint = operands
    kind = ir.VectorType(_BYTE, 2 * LANES) if w.type.dtype == types.int8 else WORDS
    if widens := (x.type.dtype, w.type.dtype) == (types.float32, types.uint16):
        kind = ir.VectorType(ir.IntType(16), LANES)

    def at(matrix: Operand, kind: Any, row: Any, column: Any) -> Any:
        """The address of the `column`th value of this kind in a row."""
        array = matrix.array()
        down = builder.mul(builder.extract_value(array.strides, 0), row)
        corner = builder.gep(array.data, [left.integer()]) if matrix is w else array.data
        start = builder.gep(builder.bitcast(corner, _BYTE.as_pointer()), [down])
        return builder.gep(builder.bitcast(start, kind.as_pointer()), [column])

    def weights_at(k: Any, v: int) -> Any:
        read = builder.load(at(w, kind, k, _INDEX(v)), align=1)
        if widens:
            read = builder.shl(builder.zext(read, WORDS), constant(16))
            builder.store(read, at(hint[3], WORDS, k, _INDEX(v)), align=1)
        return read

    def sweep(rs: range, vs: range, start: Any, stop: Any) -> None:
        """Adds this stretch of the depth to a piece of the tile, which waits in `sums` between."""
        places = {(r, v): at(sums, FLOATS, _INDEX(r), _INDEX(v)) for r, v in product(rs, vs)}
        totals = {place: cgutils.alloca_once_value(builder, FLOATS(None)) for place in places}
        with builder.if_then(cgutils.is_not_null(builder, start)):
            for place, address in places.items():
                builder.store(builder.load(address, align=1), totals[place])
        with cgutils.for_range(builder, stop, start) as loop:
            k = loop.index
            weights = {v: weights_at(k, v) for v in vs}
            for v in vs[:: 1 + widens] if hint and not rs.start else ():
                ahead, prefetch_rate = hint[0].integer(), hint[1].integer()
                # The vectors read so far: in earlier stretches, earlier pieces and this piece.
                counts = (start, vectors), (builder.sub(stop, start), vs.start)
                read = _INDEX(v - vs.start)
                for steps, width in *counts, (builder.sub(k, start), len(vs)):
                    read = builder.add(read, builder.mul(steps, _INDEX(width)))
                offset = builder.add(ahead, builder.mul(read, prefetch_rate))
                fetch(builder, at(w, _BYTE, _INDEX(0), offset))
            for r in rs:
                place = builder.add(top.integer(), _INDEX(r)), k
                word = splat(builder, builder.load(at(x, _WORD, *place), align=1))
                for v in vs:
                    terms = builder.load(totals[r, v]), word, weights[v]
                    builder.store(_MULTIPLY_ADD[x.type.dtype](builder, *terms), totals[r, v])
            body = builder.block
        if not HAS_AVX512:  # Unrolled, the loop needs more registers than there are.
            body.terminator.set_metadata("llvm.loop", _not_unrolled(builder.module))
        for place, address in places.items():
            builder.store(builder.load(totals[place]), address, align=1)

    depth = words.integer()
    if len(pieces := _pieces(rows, vectors)) == 1 or not hint:
        for piece in pieces:
            sweep(*piece, _INDEX(0), depth)
    else:
        stretch = hint[2].integer()
        with cgutils.for_range_slice(builder, _INDEX(0), depth, stretch) as (start, _):
            end = builder.add(start, stretch)
            stop = builder.select(builder.icmp_signed("<", end, depth), end, depth)
            for piece in pieces:
                sweep(*piece, start, stop)
    for r, v in product(range(rows), range(vectors)) if x.type.dtype == types.int16 else ():
        integers = builder.load(at(sums, WORDS, _INDEX(r), _INDEX(v)), align=1)
        floats = builder.sitofp(integers, FLOATS)
        builder.store(floats, at(sums, FLOATS, _INDEX(r), _INDEX(v)), align=1)


def _not_unrolled(module: Any) -> Any:
    """Returns a loop's metadata. LLVM wants such a node to begin with itself."""
    rule = module.add_metadata(["llvm.loop.unroll.disable"])
    node = ir.MDValue(module, [], name=str(len(module.metadata)))
    node.operands = node, rule
    return node


def _pieces(rows: int, vectors: int) -> list[tuple[range, range]]:
    """Splits a tile into pieces whose sums fit in the registers. AVX-512 needs only one piece."""
    room = 24 if HAS_AVX512 else 5
    height = math.ceil(rows / math.ceil(rows / room))
    width = math.ceil(vectors / math.ceil(vectors / (room // height)))
    return [
        (range(rows)[r : r + height], range(vectors)[v : v + width])
        for r in range(0, rows, height)
        for v in range(0, vectors, width)
    ]


def _float32(builder: Any, total: Any, x: Any, w: Any) -> Any:
    x, w = builder.bitcast(x, FLOATS), builder.bitcast(w, FLOATS)
    return call(builder, "fmuladd.v16f32", FLOATS, x, w, total)


def _bfloat16(builder: Any, total: Any, x: Any, w: Any) -> Any:
    if has_feature("avx512bf16"):
        return call(builder, "x86.avx512bf16.dpbf16ps.512", FLOATS, total, w, x)
    total = _float32(builder, total, *(builder.shl(words, constant(16)) for words in (x, w)))
    return _float32(builder, total, *(builder.and_(words, constant(-1 << 16)) for words in (x, w)))


def _int16(builder: Any, total: Any, x: Any, w: Any) -> Any:
    """Multiplies int16 pairs and adds them to `total`. LLVM fuses this into one instruction."""
    halves, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    products = builder.mul(builder.sext(builder.bitcast(x, halves), wide), builder.sext(w, wide))
    pairs = builder.add(*(shuffle(builder, products, [*range(n, 2 * LANES, 2)]) for n in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(total, WORDS), pairs), FLOATS)


_MULTIPLY_ADD = {types.float32: _float32, types.uint16: _bfloat16, types.int16: _int16}

"""Counters that a kernel's threads share."""

import sys
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from .primitives import Operand, primitive

_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


@primitive(types.int64)
def increment(builder: Any, counters: Operand, index: Operand) -> Any:
    """Atomically adds 1 to a counter and returns its previous value."""
    return builder.atomic_rmw("add", counters.address(index), ir.IntType(64)(1), "acq_rel")


@primitive(types.void)
def wait_for(builder: Any, counters: Operand, index: Operand, count: Operand) -> None:
    """Spins until the counter reaches `count`, yielding the core to any thread that wants it."""
    check, pause, end = (builder.append_basic_block() for _ in range(3))
    builder.branch(check)
    builder.position_at_end(check)
    reached = builder.load_atomic(counters.address(index), "acquire", 8)
    builder.cbranch(builder.icmp_signed(">=", reached, count.integer()), end, pause)
    builder.position_at_end(pause)
    kind = ir.FunctionType(ir.IntType(32), [])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, _YIELD), [])
    builder.branch(check)
    builder.position_at_end(end)

"""Kernels run on torch's threads: numba and torch both use OpenMP, and one team of the same size.

macOS is the exception: torch brings its own OpenMP there, and loading a second can crash numba.

GNU's OpenMP ends the threads that a smaller team leaves out, and must start them again later. So a
call either stays on its own thread or wakes the whole team, of which some may get no task.
"""

import ctypes
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import callconv, cgutils, types
from numba.extending import intrinsic

from ...errors import LoadError
from ...jit.compiler import translate
from ..host import allowed_cores, usable_cores

log = logging.getLogger(__name__)

LEAST_WORK = 1 << 20  # multiply-adds for a thread: about 20 µs, or several times a hand-over

_SHARES_OPENMP = sys.platform != "darwin"
numba.config.THREADING_LAYER_PRIORITY = (
    ["omp", "tbb", "workqueue"] if _SHARES_OPENMP else ["tbb", "workqueue", "omp"]
)
_SOFT_PAUSE = 1  # OpenMP keeps its settings.
_own = threading.local()  # numba and OpenMP keep their settings for each calling thread
_INTEGER, _POINTER = ir.IntType(64), cgutils.voidptr_t


def choose_threads(wanted: int | None) -> int:
    """Checks `--threads`, or finds its default. torch's number counts only physical cores."""
    # Threads wait for each other by spinning, so two on one core would crawl.
    most = min(allowed_cores(), numba.config.NUMBA_NUM_THREADS)
    default: int = min(torch.get_num_threads(), usable_cores(), most)
    if wanted and wanted > most:
        cause = "this process's cores" if most == allowed_cores() else "NUMBA_NUM_THREADS"
        raise LoadError(f"--threads must be at most {most}, the limit set by {cause}.")
    return wanted or default


def use_threads(count: int) -> None:
    """Starts the calling thread's team."""
    _own.count = count
    numba.set_num_threads(count)
    torch.set_num_threads(count)  # As it starts, numba changes OpenMP's default.
    torch.get_num_threads()  # This fixes the number here, whatever another thread sets later.
    if _SHARES_OPENMP and numba.threading_layer() != "omp":
        log.warning("numba finds no OpenMP, which makes it slow. On Debian, install libgomp1.")


def end_team() -> None:
    """Ends the calling thread's helpers. Its next kernel starts them again.

    While its teams have more threads than there are cores, GNU's OpenMP lets none of them spin
    between kernels. So even a sleeping team makes a small model train half again as slowly.
    """
    with suppress(OSError, AttributeError):  # This process has another OpenMP, or none.
        ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).omp_pause_resource_all(_SOFT_PAUSE)


def restore_default_threads() -> None:
    """torch gives a new thread the number that was set last, anywhere. This sets the caller's."""
    torch.set_num_threads(torch.get_num_threads())


def thread_count() -> int:
    """Returns the size of the calling thread's team, and starts one if need be."""
    if not hasattr(_own, "count"):
        use_threads(choose_threads(None))
    return int(_own.count)


def threads_for(work: int, most: int) -> int:
    """Returns how many threads get enough to do from so many multiply-adds."""
    return max(1, min(most, work // LEAST_WORK))


def _on_threads(_: Any, function: Any, threads: Any, arguments: Any) -> Any:
    """Does what numba's `prange` does, which would compile the function three times over."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        helper = translate(function.typing_key, (types.int64, *arguments))
        context.add_linking_libs([helper.library])
        shared = cgutils.alloca_once_value(builder, values[2])
        failure = cgutils.alloca_once_value(builder, _POINTER(None))
        task = _emit_task(context, builder.module, helper, arguments, shared.type)

        def listed(*items: Any) -> Any:
            array = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, items))
            return builder.bitcast(array, _POINTER)

        # numba steps through two "arrays": the thread's number is an address in the first.
        count = context.cast(builder, values[1], threads, types.int64)
        starts = listed(_POINTER(None), builder.bitcast(failure, _POINTER))
        loop = [starts, listed(count), listed(_INTEGER(1), _INTEGER(0))]
        loop.append(builder.bitcast(shared, _POINTER))
        with builder.if_else(builder.icmp_signed("==", count, _INTEGER(1))) as (alone, together):
            with alone:
                builder.call(task, loop)
            with together:
                team = _call(builder, "get_num_threads", _INTEGER)
                sizes = _INTEGER(0), _INTEGER(2), team
                entry = builder.bitcast(task, _POINTER)
                _call(builder, "numba_parallel_for", ir.VoidType(), entry, *loop, *sizes)
        with builder.if_then(cgutils.is_not_null(builder, builder.load(failure)), likely=False):
            raised = builder.bitcast(builder.load(failure), callconv.excinfo_ptr_t)
            status = SimpleNamespace(code=callconv.RETCODE_USEREXC, excinfoptr=raised)
            context.call_conv.return_status_propagate(builder, status)

    return types.void(function, threads, arguments), emit


# In compiled code, `on_threads(helper, threads, (a, b))` calls `helper(thread, a, b)` for each
# thread's number, and waits for all. `thread_count` must have been called.
on_threads: Callable[[Callable[..., None], int, tuple[Any, ...]], None] = intrinsic(_on_threads)


def _emit_task(context: Any, module: Any, helper: Any, arguments: Any, shared_type: Any) -> Any:
    """Emits the function that numba's threads call, each for a run of numbers."""
    task = ir.Function(module, ir.FunctionType(ir.VoidType(), [_POINTER] * 4), "task")
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    starts, counts, _, shared = task.args
    starts = builder.bitcast(starts, _POINTER.as_pointer())
    first, failure = (builder.load(builder.gep(starts, [_INTEGER(at)])) for at in (0, 1))
    count = builder.load(builder.bitcast(counts, _INTEGER.as_pointer()))
    values = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(shared, shared_type)))
    with cgutils.for_range(builder, count) as loop:
        pairs = zip(values, arguments, helper.signature.args[1:], strict=True)
        given = [builder.add(builder.ptrtoint(first, _INTEGER), loop.index)]
        given += [context.cast(builder, *pair) for pair in pairs]
        call = context.call_internal_no_propagate
        status, _ = call(builder, helper.fndesc, helper.signature, given)
        with builder.if_then(status.is_error, likely=False):
            raised = status.excinfoptr
            builder.store(raised, builder.bitcast(failure, raised.type.as_pointer()))
    builder.ret_void()
    return task


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)

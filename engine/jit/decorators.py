"""The decorators that compile a function with numba, and the cache of their machine code."""

import inspect
import logging
import re
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import types

log = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (.*)", re.MULTILINE)
# A helper cannot allocate arrays, so it counts no references, and Python cannot call it.
_HELPER = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_AUTOMATIC_LOOPS = "comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"


def compiled(function: F) -> F:
    """Compiles a function that Python calls. It keeps the GIL, since it returns too soon for
    another thread to gain anything.
    """
    return _cached(function, no_cfunc_wrapper=True)


def compiled_without_gil(function: F) -> F:
    """Compiles a long loop, as over a whole catalog, which other threads must not wait for."""
    return _cached(function, no_cfunc_wrapper=True, nogil=True)


def kernel(function: F) -> F:
    """Compiles a function whose `prange` loops run on all threads."""
    parallel = dict.fromkeys([*_AUTOMATIC_LOOPS, "fusion"], False) | {"prange": True}
    return _cached(function, parallel=parallel, nogil=True)


def jit_helper(function: F) -> F:
    """Compiles a function that only compiled code calls. Its integer arguments are int64."""
    dispatcher = numba.njit(function, error_model="numpy", **_HELPER)
    specialize = dispatcher.get_call_template

    def widened(arguments: Any, keywords: Any) -> Any:
        """Without this, numba compiles it again for each integer width and for each constant."""
        wide = [
            types.int64 if isinstance(a, types.Integer) else types.unliteral(a) for a in arguments
        ]
        return specialize(tuple(wide), keywords)

    dispatcher.get_call_template = widened
    return cast(F, dispatcher)


def jit_inline(function: Callable[..., T]) -> Callable[..., T]:
    """Compiles a helper into each kernel that calls it, so that its values stay in registers."""
    dispatcher = numba.njit(function, error_model="numpy", forceinline=True, **_HELPER)
    return cast(Callable[..., T], dispatcher)


def compile_for(function: Any, *arguments: object) -> None:
    """Compiles a function for arguments of these types, without running it."""
    function.compile(tuple(map(numba.typeof, arguments)))


def _cached(function: F, **options: Any) -> F:
    """Keeps the machine code on disk: beside the source, or else under the user's home."""
    # numba names the cache after the function, and notices a change only to its own file. It
    # would also load unchecked code when NUMBA_BOUNDSCHECK asks for checks.
    checksum = zlib.crc32(b"".join(map(_source, sorted(_imports(Path(inspect.getfile(function)))))))
    function.__qualname__ += f"_{checksum:08x}" + "_checked" * bool(numba.config.BOUNDSCHECK)
    dispatcher = numba.njit(function, error_model="numpy", **options)
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # numba can write to neither folder.
        _warn_of_no_cache()
    return cast(F, dispatcher)


@cache
def _imports(file: Path) -> frozenset[Path]:
    """Returns `file` and all of the engine's files that it imports, directly or not."""
    found = {file}
    for dots, module, names in _RELATIVE_IMPORT.findall(_source(file).decode()):
        target = file.parents[len(dots) - 1].joinpath(*module.split("."))
        if target.is_dir():  # from package import module, module
            for name in names.split(", "):
                found |= _imports(target / f"{name.split()[0]}.py")
        else:
            found |= _imports(target.with_suffix(".py"))
    return frozenset(found)


@cache
def _source(file: Path) -> bytes:
    return file.read_bytes()


@cache
def _warn_of_no_cache() -> None:
    log.warning(
        "There is no writable folder for compiled kernels, so every start compiles them again. "
        "Set NUMBA_CACHE_DIR to one"
    )

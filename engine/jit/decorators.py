"""The decorators that compile a function with numba, and the cache of their machine code."""

import inspect
import logging
import pickle
import re
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import IndexDataCacheFile

from .compiler import WholeProgram, define_helper
from .progress import expect

log = logging.getLogger(__name__)

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_RELATIVE_IMPORT = re.compile(r"^from (\.+)([\w.]*) import (.*)", re.MULTILINE)


def compiled(function: F) -> F:
    """Compiles a function that Python calls. It keeps the GIL, since it returns too soon for
    another thread to gain anything.
    """
    return _cached(function, nogil=False)


def compiled_without_gil(function: F) -> F:
    """Compiles a kernel or a long loop, which other threads must not wait for."""
    return _cached(function, nogil=True)


def jit_helper(function: F) -> F:
    """Marks a function that compiled code calls. Its integer arguments are int64."""
    define_helper(function, is_inline=False)
    return function


def jit_inline(function: Callable[..., T]) -> Callable[..., T]:
    """Marks a helper that is copied into each caller, so that its values stay in registers."""
    define_helper(function, is_inline=True)
    return function


def compile_for(function: Any, *arguments: object) -> None:
    """Compiles a function for arguments of these types, without running it."""
    function.compile(tuple(map(numba.typeof, arguments)))


def _cached(function: F, nogil: bool) -> F:
    """Keeps the machine code on disk: beside the source, or else under the user's home."""
    # numba names the cache after the function, and notices a change only to its own file. It
    # would also load unchecked code when NUMBA_BOUNDSCHECK asks for checks.
    checksum = zlib.crc32(b"".join(map(_source, sorted(_imports(Path(inspect.getfile(function)))))))
    function.__qualname__ += f"_{checksum:08x}" + "_checked" * bool(numba.config.BOUNDSCHECK)
    expect(function)
    dispatcher = numba.njit(
        function,
        nogil=nogil,
        error_model="numpy",
        no_cfunc_wrapper=True,
        pipeline_class=WholeProgram,
    )
    try:
        dispatcher.enable_caching()
    except RuntimeError:  # numba can write to neither folder.
        _warn_of_no_cache()
    else:  # numba has no setting for the class that reads the files.
        dispatcher._cache._cache_file.__class__ = _CacheFiles
    return cast(F, dispatcher)


class _CacheFiles(IndexDataCacheFile):  # type: ignore[misc]
    """One function's index and machine code. A power cut can leave such a file empty or cut short.
    It then counts as missing, so numba compiles the function and writes the file again.
    """

    def _load_index(self) -> Any:
        with suppress(EOFError, pickle.UnpicklingError):
            return super()._load_index()
        return {}

    def _load_data(self, name: str) -> Any:
        with suppress(EOFError, pickle.UnpicklingError):
            return super()._load_data(name)
        return None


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

"""Imports the engine, and keeps what that makes away from the garbage collector.

torch and transformers bring about a million objects. Walking them takes seconds: while they are
imported, at every full collection afterwards, and again at exit.
"""

import atexit
import gc
import os
import sys
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..engine.engine import Engine


@cache
def import_engine() -> type["Engine"]:
    atexit.register(_hide_leak_report)  # The first to be registered is the last to run.
    if "OMP_WAIT_POLICY" not in os.environ:
        # GNU's OpenMP would spin for milliseconds after each kernel, on a core that HTTP needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
    gc.disable()
    try:
        from ..engine.engine import Engine
    finally:
        gc.freeze()
        gc.enable()
    return Engine


def _hide_leak_report() -> None:
    """Frozen objects are never freed. Triton would list its own as leaks, once Python has ended."""
    if "triton" in sys.modules and sys.__stderr__:
        sys.__stderr__.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.__stderr__.fileno())

"""numba's loops run on torch's threads: both use OpenMP, and one team of the same size.

macOS is the exception: torch brings its own OpenMP there, and loading a second can crash numba.
"""

import logging
import sys
import threading

import numba
import torch

log = logging.getLogger(__name__)

_SHARES_OPENMP = sys.platform != "darwin"
numba.config.THREADING_LAYER_PRIORITY = (
    ["omp", "tbb", "workqueue"] if _SHARES_OPENMP else ["tbb", "workqueue", "omp"]
)
_own = threading.local()  # numba and OpenMP keep their settings for each calling thread


def thread_count() -> int:
    if not hasattr(_own, "count"):
        wanted = torch.get_num_threads()
        numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(wanted)  # As it starts, numba changes OpenMP's default.
        _own.count = numba.get_num_threads()
        if _SHARES_OPENMP and numba.threading_layer() != "omp":
            log.warning("numba finds no OpenMP, which makes it slow. On Debian, install libgomp1.")
    return int(_own.count)

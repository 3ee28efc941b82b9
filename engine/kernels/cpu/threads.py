"""numba's loops run on torch's threads: both use OpenMP, and one team of the same size."""

import logging
import threading

import numba
import torch

log = logging.getLogger(__name__)

numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_own = threading.local()  # numba and OpenMP keep their settings for each calling thread


def thread_count() -> int:
    if not hasattr(_own, "count"):
        wanted = torch.get_num_threads()
        numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(wanted)  # As it starts, numba changes OpenMP's default.
        _own.count = numba.get_num_threads()
        if numba.threading_layer() != "omp":
            log.warning("numba finds no OpenMP, which makes it slow. On Debian, install libgomp1.")
    return int(_own.count)

"""The host's share of the GPU workloads, timed on a CPU.

A GPU would take over the forward pass, the head and the selection kernel. All other CPU time
stays with the host, whatever the model is, so a toy model with a real vocabulary will do.

Beyond hooks on those three, this uses only the public interface. To time another version of
Hornbeam, put that on PYTHONPATH.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from transformers import LlamaConfig

from hornbeam.engine.kernels import devices
from hornbeam.engine.model.loaded import Model

from ..library import Library, load_library
from ..method import Load, Run, Timing
from ..models import random_ids, save_random_model
from ..table import Row, Table
from .constraints import processor

# Requests, prompt tokens, width, new tokens.
_WORKLOADS = (1, 1000, 256, 3), (1, 1000, 1024, 3), (32, 2465, 50, 5)
CASES = {"x".join(map(str, sizes)): sizes for sizes in _WORKLOADS}
_ENTRIES, _FIRST_CODE = 1_000_000, 150_000
_MODEL = LlamaConfig(
    vocab_size=151_936,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    max_position_embeddings=4096,
    eos_token_id=0,
)

_random = np.random.default_rng(0)


class HostClock:
    """The CPU time of Python's threads, less what they spend in the device's functions.

    The kernels' worker threads are not Python's, so they never count.
    """

    def __init__(self) -> None:
        self._on_device = 0.0

    def read(self) -> float:
        clocks = [time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate()]
        return sum(map(time.clock_gettime, clocks)) - self._on_device

    def excluding(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            # If one such function calls another, the outer one's time replaces the inner one's.
            before, start = self._on_device, time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self._on_device = before + time.thread_time() - start

        return timed


def host(run: Run) -> Iterator[Table]:
    cases = run.chosen(CASES)
    model, entries, rows = save_random_model("host", _MODEL), run.sized(_ENTRIES), []
    with _hooked() as clock, load_library(model) as library:
        for levels in {CASES[case][3] for case in cases}:
            ids = random_ids(entries, levels, _FIRST_CODE)
            library.engine.catalogs.put(f"levels-{levels}", ids.tolist())
        for case in cases:
            *sizes, tokens = CASES[case]
            requests, length, width = map(run.sized, sizes)
            draw = partial(_draw, requests, length, width, tokens)
            [timing] = run.race(draw, {"host": partial(_time, library, clock)}).values()
            row: Row = {"Workload": f"{requests} x {length} x {width} x {tokens}"}
            rows.append(row | {"Host, ms": 1000 * timing.seconds, "Passes": timing.passes})
    method = (
        "Requests x prompt x width x new tokens. Thread time outside the forward pass, the head "
        f"and the selection kernel, from submitting to the results, with {_MODEL.vocab_size:,} "
        f"tokens and a catalog of {entries:,} ids."
    )
    yield Table("The host's share of the GPU workloads", method, rows)


@contextmanager
def _hooked() -> Iterator[HostClock]:
    from hornbeam.engine import Engine  # noqa: F401 (It imports the modules that are patched.)

    clock, select_kernel = HostClock(), devices.select_kernel
    with ExitStack() as stack:
        for name in "forward", "project":
            stack.enter_context(patch.object(Model, name, clock.excluding(getattr(Model, name))))

        def timed_kernel(*args: Any, **kwargs: Any) -> Any:
            return clock.excluding(select_kernel(*args, **kwargs))

        for name, module in list(sys.modules.items()):
            if name.startswith("hornbeam.") and vars(module).get("select_kernel") is select_kernel:
                stack.enter_context(patch.object(module, "select_kernel", timed_kernel))
        yield clock


def _draw(requests: int, length: int, width: int, tokens: int) -> Load:
    return Load(_random.integers(1, _FIRST_CODE, (requests, length)).tolist(), width, tokens)


def _time(library: Library, clock: HostClock, load: Load) -> Timing:
    fields = processor("catalog", name=f"levels-{load.tokens}", end="none")
    requests = [{"prompt": prompt, "beam_width": load.width} | fields for prompt in load.prompts]
    passes, start = library.engine.stats().forward_passes, clock.read()
    _, results = library.generate(requests)
    seconds = clock.read() - start
    load.check([output.token_ids for result in results for output in result.outputs])
    return Timing(seconds, library.engine.stats().forward_passes - passes)

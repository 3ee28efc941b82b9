"""What a command costs before and after its one request."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from resource import RUSAGE_CHILDREN, getrusage

from ..method import Run, Timing
from ..server import HORNBEAM
from ..table import Table

_MODEL, _PROMPT, _WORDS = "distilbert/distilgpt2", "The sky is", ("blue", "cheese")
_RANK = [HORNBEAM, "rank", _MODEL, _PROMPT, "--device=cpu"]
_RANK += [f"--candidates={word}" for word in _WORDS]
_SCRIPT = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({_MODEL!r})
model = AutoModelForCausalLM.from_pretrained({_MODEL!r})
for word in {_WORDS}:
    ids = tokenizer({_PROMPT!r} + " " + word, return_tensors="pt").input_ids
    with torch.no_grad():
        print(model(ids).logits[0, -2].log_softmax(-1)[ids[0, -1]])
"""


def start_up(run: Run) -> Iterator[Table]:
    script = [sys.executable, "-c", _SCRIPT]
    with tempfile.TemporaryDirectory() as folder:
        _time(script, folder)  # It downloads the model.
        before = _cpu_seconds()
        first = _time(_RANK, folder).seconds
        row = {"First, s": first, "Its CPU time, s": _cpu_seconds() - before}
        commands = {"Later, s": _RANK, "transformers, s": script}
        timings = run.race(lambda: folder, {n: partial(_time, c) for n, c in commands.items()})
    row |= {name: timing.seconds for name, timing in timings.items()}
    row["Later over transformers"] = row["Later, s"] / row["transformers, s"]
    method = (
        f"`hornbeam rank` of two words with {_MODEL}: with no compiled code on disk, and later. "
        "A script scores the same in transformers."
    )
    yield Table("Start-up", method, [row])


def _time(command: list[str], compiled: str) -> Timing:
    start, variables = time.perf_counter(), os.environ | {"NUMBA_CACHE_DIR": compiled}
    subprocess.run(command, env=variables, capture_output=True, check=True)
    return Timing(time.perf_counter() - start)


def _cpu_seconds() -> float:
    usage = getrusage(RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime

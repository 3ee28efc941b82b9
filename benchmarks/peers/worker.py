"""`python -m benchmarks.peers.worker NAME MODEL DTYPE` times one library on each line of stdin.

A library is a module with a `LABEL`, and `load(model, dtype)`, which returns a function from a
`Load` to its beams.
"""

import json
import os
import sys
import time
from importlib import import_module

from ..method import Load


def main(name: str, model: str, dtype: str) -> None:
    # Libraries print, from C++ too, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", OPENVINO_TELEMETRY_OPTOUT="1")
    library = import_module(f".{name}", __package__)
    search = library.load(model, dtype)
    search(Load([list(range(10, 18))], 2, 2))  # A slow peer's first round may be its only one.
    print(json.dumps({"label": f"{library.LABEL}, {dtype}"}), file=replies)
    for line in sys.stdin:
        load = Load(**json.loads(line))
        start = time.perf_counter()
        beams = search(load)
        seconds = time.perf_counter() - start
        if beams is not None:  # The floor has none.
            load.check(beams)
        print(json.dumps({"seconds": seconds}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])

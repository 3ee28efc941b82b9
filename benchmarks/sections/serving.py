"""What prefix reuse saves, and what streaming costs."""

from collections.abc import Iterator
from functools import partial

from ..method import Run
from ..server import NO_REUSE, serve
from ..table import Row, Table
from ..text import Prompts
from .speed import WORKLOADS


def prefix(run: Run) -> Iterator[Table]:
    length = run.sized(1024)
    draw = partial(Prompts(run.model).load, 1, length, 1, 1)
    with serve(run.model) as server:
        first, again = run.race(draw, {"first": server.time, "again": server.time}).values()
    row: Row = {
        "First time, ms": 1000 * first.seconds,
        "Repeated, ms": 1000 * again.seconds,
        "Times sooner": first.seconds / again.seconds,
        "At least": 10,
    }
    yield Table("Prefix reuse", f"Time to the first token after a prompt of {length}.", [row])


def streaming(run: Run) -> Iterator[Table]:
    prompts = Prompts(run.model)
    shapes = {"greedy": (1, 32, 1, 64), "single": WORKLOADS["single"], "batch": WORKLOADS["batch"]}
    rows: list[Row] = []
    with serve(run.model, NO_REUSE) as server:
        entrants = {"whole": server.time, "streamed": partial(server.time, stream=True)}
        for name, sizes in shapes.items():
            shape = [run.sized(size) for size in sizes]
            whole, streamed = run.race(partial(prompts.load, *shape), entrants).values()
            rows.append(
                {
                    "Workload": f"{name}: {' x '.join(map(str, shape))}",
                    "Whole, s": whole.seconds,
                    "Streamed, s": streamed.seconds,
                    "Ratio": streamed.seconds / whole.seconds,
                    "At most": 1.05,
                }
            )
    yield Table("Streaming", "Requests x prompt x width x new tokens.", rows)

"""How everything is timed: in turns, on the same fresh input, and by the median."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

Input = TypeVar("Input")
T = TypeVar("T")

_PAUSE = 0.25  # OpenMP threads spin for up to 0.2 s after their work, on the next one's cores.


@dataclass(frozen=True)
class Timing:
    seconds: float
    passes: float = 0  # Hornbeam's forward passes
    is_final: bool = False  # too slow to repeat


@dataclass(frozen=True)
class Run:
    """What the command line chose."""

    model: str
    rounds: int = 5
    peers: Sequence[str] = ()
    patience: float = math.inf
    shrink: int = 1
    only: Sequence[str] = ()
    purchases: Sequence[Path] = ()

    def chosen(self, cases: Iterable[str]) -> list[str]:
        return [case for case in cases if case in self.only or not self.only]

    def sized(self, size: int) -> int:
        return max(size // self.shrink, min(size, 2))

    def race(
        self, draw: Callable[[], Input], entrants: Mapping[str, Callable[[Input], Timing]]
    ) -> dict[str, Timing]:
        """The entrants take turns, so that the machine's noise falls on all of them alike."""

        def play(names: Sequence[str]) -> dict[str, Timing]:
            given, timings = draw(), {}
            for name in names:
                time.sleep(_PAUSE)
                timings[name] = entrants[name](given)
            return timings

        warm_up = play(list(entrants))
        quick = [name for name, timing in warm_up.items() if not timing.is_final]
        rounds = [play(quick) for _ in range(self.rounds)]
        return warm_up | {
            name: Timing(
                median(timings[name].seconds for timings in rounds),
                median(timings[name].passes for timings in rounds),
            )
            for name in quick
        }


@dataclass(frozen=True)
class Load:
    """Requests that are sent at once. Every beam is exactly `tokens` long."""

    prompts: list[list[int]]
    width: int
    tokens: int
    outputs: int | None = None  # beams to return for each request, if not all
    batch_size: int | None = None  # requests that a peer takes at a time, if not all
    catalog: str | None = None  # a JSON file of the legal outputs' tokens, if the peer takes one
    samples: bool = False  # whether transformers draws `width` samples, in place of beams

    def batches(self) -> list[list[list[int]]]:
        size = self.batch_size or len(self.prompts)
        return [self.prompts[start : start + size] for start in range(0, len(self.prompts), size)]

    def check(self, beams: Sequence[Sequence[object]]) -> None:
        """A time counts only if the work was done."""
        lengths = [len(beam) for beam in beams]
        if lengths != [self.tokens] * (len(self.prompts) * (self.outputs or self.width)):
            raise RuntimeError(f"Asked for beams of {self.tokens} tokens, and got {lengths}.")


def in_thread(work: Callable[[], T]) -> T:
    """OpenMP's workers end with the thread that started them. Left alive, they would slow an
    engine in this process.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()

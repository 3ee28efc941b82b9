"""Hornbeam in this process, through its public interface and without HTTP."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hornbeam.engine import Engine, Options, Params, Result

from .server import Json


class Library:
    def __init__(self, engine: Engine, loop: asyncio.Runner) -> None:
        self.engine, self._loop = engine, loop

    def generate(self, requests: Sequence[Json]) -> tuple[float, list[Result]]:
        """Submits all at once. A request has the fields of `POST /generate`."""

        async def one(prompt: list[int], **fields: object) -> Result:
            return await self.engine.generate(prompt, Params(**fields))

        async def every() -> None:
            nonlocal seconds
            start = time.perf_counter()
            results.extend(await asyncio.gather(*(one(**request) for request in requests)))
            seconds = time.perf_counter() - start

        # The task returns nothing: `Runner.run` would spend time on the `repr` of its result.
        seconds, results = 0.0, []
        self._loop.run(every())
        return seconds, results


@contextmanager
def load_library(model: str, **options: object) -> Iterator[Library]:
    with (
        Engine(model, Options(device="cpu", dtype="float32", **options)) as engine,
        asyncio.Runner() as loop,
    ):
        yield Library(engine, loop)

"""Threads for work that must stay off the event loop. Light work never waits behind heavy work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

from .. import limits

T = TypeVar("T")


class Lane:
    """A pool of threads with a queue before it."""

    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"hornbeam-{name}")

    async def run(self, work: Callable[[], T]) -> T:
        """Cancelling it drops the work, unless that has begun."""
        # Cancelled work stays in the pool's queue, and must not keep a request alive from there.
        held = [work]
        try:
            running = self._pool.submit(copy_context().run, lambda: held.pop()())
            return await asyncio.wrap_future(running)
        finally:
            held.clear()


# Results have lanes of their own, so that they wait behind no new request.
LIGHT_INPUT = Lane("input", 4)  # reads, tokenizes and prepares
HEAVY_READING = Lane("heavy-read", 2)  # parses and tokenizes large bodies
HEAVY_PREPARING = Lane("heavy-prepare", 2)
COMPILING = Lane("compile", limits.GRAMMAR_COMPILERS)  # waits for the grammar compilers
LIGHT_OUTPUT = Lane("output", 4)  # builds results, and writes responses a piece at a time
HEAVY_OUTPUT = Lane("heavy-output", 2)


def by_size(size: int, light: Lane, heavy: Lane) -> Lane:
    return light if size <= limits.LIGHT_WORK else heavy

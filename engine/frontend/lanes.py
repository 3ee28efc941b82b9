"""Threads for work that must stay off the event loop. Light work never waits behind heavy work."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


class Lane:
    """So many threads, and a queue before them."""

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


class Lanes:
    """Two lanes for one kind of work, which goes to one or the other by its size."""

    def __init__(self, name: str, most_light: int) -> None:
        self._light, self._heavy = Lane(name, 4), Lane(f"heavy-{name}", 2)
        self._most_light = most_light

    async def run(self, work: Callable[[], T], size: int) -> T:
        return await (self._light if size <= self._most_light else self._heavy).run(work)

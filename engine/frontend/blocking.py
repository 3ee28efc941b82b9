"""Many requests at once, and waiting for them without an event loop of one's own."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

CONCURRENCY = 256  # open requests: enough to keep the engine's passes full


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int
) -> None:
    """Begins the items in order, `concurrency` at a time. The first error cancels the rest."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    tasks = [asyncio.create_task(take_turns()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine on another thread, since this one may be inside a loop, as in a notebook.

    An interrupt cancels it.
    """
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """Returns the loop of all blocking calls. A forked process has lost its parent's thread."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # The call that raised it gets it too.
                loop.run_forever()

    threading.Thread(target=run, name="hornbeam-calls", daemon=True).start()
    return loop

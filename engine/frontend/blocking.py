"""Many requests at once, and waiting for them without an event loop of one's own."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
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
    loop, ended = asyncio.new_event_loop(), threading.Event()
    task = loop.create_task(coroutine)

    def run() -> None:
        loop.run_until_complete(asyncio.wait([task]))
        ended.set()

    thread = threading.Thread(target=run, name="hornbeam-call", daemon=True)
    thread.start()
    try:
        ended.wait()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
    return task.result()

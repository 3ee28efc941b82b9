"""Many requests at once, and waiting for them without an event loop of one's own."""

import asyncio
import os
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from ..errors import HornbeamError
from ..params import AnyPrompt, History, Params, nth_seed

if TYPE_CHECKING:
    from .job import Job

T = TypeVar("T")

CONCURRENCY = 256  # open requests: enough to keep the engine's passes full
_TOGETHER = 32  # prompts


def concurrency_of(max_queue: int | None) -> int:
    return min(CONCURRENCY, max_queue or CONCURRENCY)


def answer_each(
    submit: Callable[..., Awaitable[Sequence["Job[T]"]]],
    requests: Sequence[tuple[AnyPrompt, Any]],
    receive: Callable[[int, T | HornbeamError], None],
    concurrency: int,
) -> None:
    """Blocks until `receive` has had each request's index with its result or its error.

    If that raises, the rest are cancelled. Requests that share a seed each derive their own.
    """
    # Requests with the same params go in groups, which share one intake.
    kinds = {(id(params), isinstance(prompt, History)) for prompt, params in requests}
    size = min(_TOGETHER, concurrency) if len(kinds) == 1 else 1
    seeded = list(_earlier_uses_of_seeds(params for _, params in requests))

    async def answer(indices: range) -> None:
        params = requests[indices[0]][1]
        if uses := seeded[indices[0]]:  # The intake counts on from there for the rest of a group.
            params = replace(params, seed=nth_seed(params.seed, uses))
        try:
            jobs = await submit([requests[at][0] for at in indices], params, apart=True)
        except HornbeamError as error:
            if len(indices) == 1:
                return receive(indices[0], error)
            # Submitted apart, they show which of them is to blame.
            return await for_each((range(at, at + 1) for at in indices), answer, len(indices))
        try:
            for at, job in zip(indices, jobs, strict=True):
                receive(at, await _outcome(job))
        finally:
            for job in jobs:
                job.cancel()

    groups = [range(at, min(at + size, len(requests))) for at in range(0, len(requests), size)]
    if groups:
        wait_for(for_each(groups, answer, min(len(groups), concurrency // size)))


def _earlier_uses_of_seeds(each: Iterable[object]) -> Iterator[int]:
    uses = Counter[int]()
    for params in each:
        if isinstance(params, Params) and params.seed is not None:
            yield uses[params.seed]
            uses[params.seed] += 1
        else:
            yield 0


async def _outcome(job: "Job[T]") -> T | HornbeamError:
    try:
        return await job.result()
    except HornbeamError as error:
        return error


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

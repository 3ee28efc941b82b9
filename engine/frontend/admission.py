"""Who may wait, and in which thread and within what memory a request is prepared."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from .. import limits
from ..errors import QueueFull, Unavailable
from ..inputs.builder import Checkpoint
from .budget import ByteBudget, Lease
from .cost import Cost
from .lanes import COMPILING, HEAVY_PREPARING, LIGHT_INPUT, by_size

T = TypeVar("T")


class Admission:
    def __init__(
        self, max_queue: int | None, queued: Callable[[], int], check_engine: Callable[[], None]
    ) -> None:
        """`queued()` counts the prepared requests that wait. `check_engine` raises once the
        engine has stopped.
        """
        self._max_queue, self._queued, self._check_engine = max_queue, queued, check_engine
        self._unprepared, self._lock = 0, threading.Lock()
        self.tables = ByteBudget(limits.TABLE_BYTES)

    @property
    def waiting(self) -> int:
        return self._unprepared + self._queued()

    def check_room(self, count: int) -> None:
        self._check_engine()
        if self._max_queue is not None and self.waiting + count > self._max_queue:
            raise QueueFull(f"The queue is full ({self._max_queue} waiting). Try again shortly.")

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places in the queue for requests that are not prepared yet."""
        with self._lock:
            self.check_room(count)
            self._unprepared += count
        try:
            yield
        finally:
            with self._lock:
                self._unprepared -= count

    async def prepare(
        self,
        prepare: Callable[[Checkpoint], T],
        cost: Cost,
        count: int,
        finish: Callable[[T], Awaitable[None]] | None = None,
    ) -> tuple[T, Lease | None]:
        """Prepares `count` requests, which keep their places until `finish` is done with them too.
        The caller releases the lease when they have all ended.
        """
        if not (cost.work or finish):
            self.check_room(count)
            return prepare(self._check_engine), None
        with self.places(count):
            lease = await self.tables.take(cost.memory) if cost.memory else None
            try:
                if cost.work:
                    prepared = await self.in_lane(prepare, cost)
                else:
                    prepared = prepare(self._check_engine)
                if finish:
                    await finish(prepared)
                return prepared, lease
            except BaseException:
                if lease:
                    lease.release()
                raise

    async def in_lane(self, prepare: Callable[[Checkpoint], T], cost: Cost) -> T:
        is_wanted = True

        def checkpoint() -> None:
            self._check_engine()
            if not is_wanted:
                raise Unavailable("The request was cancelled.")

        work = partial(prepare, checkpoint)
        try:
            if cost.compiles:
                return await COMPILING.run(work)
            return await by_size(cost.work, LIGHT_INPUT, HEAVY_PREPARING).run(work)
        finally:
            is_wanted = False

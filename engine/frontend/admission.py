"""Who may wait, and in which thread and within what memory a request is prepared."""

import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from .. import limits
from ..core.request import Request
from ..errors import QueueFull, Unavailable
from ..inputs.builder import Checkpoint
from ..inputs.cost import Cost, bytes_to_reserve
from ..meter import Meter, Overdrawn
from .budget import ByteBudget, Lease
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
        self._tables = ByteBudget(limits.TABLE_BYTES)
        self._searches = ByteBudget(limits.SEARCH_BYTES)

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
        prepare: Callable[[Checkpoint], list[Request]],
        cost: Cost,
        count: int,
        finish: Callable[[list[Request]], Awaitable[None]] | None = None,
    ) -> tuple[list[Request], list[Lease]]:
        """Prepares `count` requests, which keep their places until `finish` is done with them too,
        and there is memory for their searches. The caller releases the leases once they have ended.
        """
        requests, leases = None, list[Lease]()
        with self.places(count):
            try:
                while requests is None:
                    if cost.tables or cost.columns:
                        leases.append(await self._tables.take(cost.tables + cost.columns))
                    meter = cost.meter()
                    try:
                        requests = await self.in_lane(partial(_metered, meter, prepare), cost)
                    except Overdrawn:
                        cost = cost.raised_to(meter)
                    if leases:  # It keeps only what it has turned out to hold.
                        leases[-1].shrink(0 if requests is None else cost.tables + meter.held)
                if finish:
                    await finish(requests)
                if size := bytes_to_reserve(requests):
                    leases.append(await self._searches.take(size))
            except BaseException:
                for lease in leases:
                    lease.release()
                raise
        return requests, leases

    async def in_lane(self, prepare: Callable[[Checkpoint], T], cost: Cost) -> T:
        if not cost.work:
            return prepare(self._check_engine)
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


def _metered(meter: Meter, prepare: Callable[[Checkpoint], T], checkpoint: Checkpoint) -> T:
    return meter.run(partial(prepare, checkpoint))

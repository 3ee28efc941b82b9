"""What a large request body holds while it is served: memory, and a place in the queue."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from starlette.types import Scope

from ..engine.frontend.budget import ByteBudget, Lease

if TYPE_CHECKING:
    from ..engine.frontend.admission import Admission

SMALL_BODY = 32 << 10  # bytes; parsing this many takes about as long as a hop to a thread
MEDIUM_BODY = 1 << 20
_WORST_GROWTH = 32  # the most bytes of Python objects per byte of JSON, as in [[],[],...]


class Arrival:
    """An HTTP request's arrival time, and what it must give up at its end."""

    def __init__(self) -> None:
        self.time = time.monotonic()
        self.lease: Lease | None = None
        self.on_end: Callable[[], None] | None = None  # is called however the request ends
        self._place: ExitStack | None = None

    @staticmethod
    def of(scope: Scope) -> "Arrival":
        arrival: Arrival = scope["hornbeam.arrival"]
        return arrival

    def join_queue(self, admission: "Admission") -> None:
        """Holds a queue place until the body is parsed. Then the engine counts the request."""
        self._place = ExitStack()
        self._place.enter_context(admission.places(1))

    def leave_queue(self) -> None:
        if self._place:
            self._place.close()

    def release(self) -> None:
        self.leave_queue()
        if self.lease:
            self.lease.release()
        if self.on_end:
            self.on_end()
        self.on_end = None  # An idle connection keeps its last request's scope.


class BodyMemory:
    """Medium bodies, large ones and uploads have separate budgets, so none blocks another kind."""

    def __init__(self) -> None:
        self._medium, self._large = ByteBudget(256 << 20), ByteBudget(384 << 20)
        self._uploads = ByteBudget(384 << 20)

    async def reserve(self, size: int, is_upload: bool) -> Lease:
        """Waits for and reserves the most memory that a body of this size can take once parsed."""
        large = self._uploads if is_upload else self._large
        return await (self._medium if size <= MEDIUM_BODY else large).take(size * _WORST_GROWTH)


def parsed_size(body: bytearray) -> int:
    """Estimates how many bytes the body and its parsed values take together."""
    containers, values = body.count(b"[") + body.count(b"{"), body.count(b",") + body.count(b":")
    return 4 * len(body) + 96 * containers + 64 * values

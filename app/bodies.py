"""What a large request body holds while it is served: memory, and a place in the queue."""

import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from starlette.types import Scope

from ..engine.frontend.budget import ByteBudget, Lease

if TYPE_CHECKING:
    from ..engine.frontend.admission import Admission

SMALL_BODY = 32 << 10  # bytes, which are read in about the time that a hop to a thread takes
MEDIUM_BODY = 1 << 20
_WORST_GROWTH = 32  # from bytes of JSON to Python's objects, as in [[],[],...]


class Arrival:
    """An HTTP request, from its first byte. One with a small body holds nothing."""

    def __init__(self) -> None:
        self.time = time.monotonic()
        self.lease: Lease | None = None
        self._place: ExitStack | None = None

    @staticmethod
    def of(scope: Scope) -> "Arrival":
        arrival: Arrival = scope["hornbeam.arrival"]
        return arrival

    def join_queue(self, admission: "Admission") -> None:
        """Until the body is parsed. From then on the engine counts the request itself."""
        self._place = ExitStack()
        self._place.enter_context(admission.places(1))

    def leave_queue(self) -> None:
        if self._place:
            self._place.close()

    def release(self) -> None:
        self.leave_queue()
        if self.lease:
            self.lease.release()


class BodyMemory:
    """Bodies of different kinds have a budget each, so that none waits behind far larger ones."""

    def __init__(self) -> None:
        self._medium, self._large = ByteBudget(256 << 20), ByteBudget(384 << 20)
        self._uploads = ByteBudget(384 << 20)

    async def reserve(self, size: int, is_upload: bool) -> Lease:
        """Waits for room for whatever a body of this size may turn out to hold."""
        large = self._uploads if is_upload else self._large
        return await (self._medium if size <= MEDIUM_BODY else large).take(size * _WORST_GROWTH)


def parsed_size(body: bytearray) -> int:
    """About how many bytes the body and its parsed values take together."""
    containers, values = body.count(b"[") + body.count(b"{"), body.count(b",") + body.count(b":")
    return 4 * len(body) + 96 * containers + 64 * values

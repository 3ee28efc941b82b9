"""Wakes an event loop from another thread, once for any number of calls."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

_own = threading.local()


class Alarm:
    """`call_soon_threadsafe` writes to a socket and gives up the GIL, at every call. A step may
    finish hundreds of requests, so only the first of them does that here.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._is_ringing = loop, False
        self._calls: deque[Callable[[], None]] = deque()

    @staticmethod
    def of_running_loop() -> "Alarm":
        loop = asyncio.get_running_loop()
        alarm: Alarm | None = _own.alarm() if hasattr(_own, "alarm") else None
        if alarm is None or alarm._loop is not loop:
            # Only its jobs keep it. Calls that a closed loop never made would keep their engine.
            _own.alarm = weakref.ref(alarm := Alarm(loop))
        return alarm

    def ring(self, call: Callable[[], None]) -> None:
        """Has the loop make this call soon, unless it has closed."""
        self._calls.append(call)
        if not self._is_ringing:
            self._is_ringing = True
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._is_ringing = False  # First, so that a call which comes too late rings again.
        while self._calls:
            self._calls.popleft()()

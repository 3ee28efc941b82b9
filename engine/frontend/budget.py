"""A semaphore that counts bytes."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class ByteBudget:
    """Serves in order of arrival. It belongs to no event loop, and any thread may give back."""

    def __init__(self, total: int) -> None:
        self._total = self._free = total
        self._waiting: deque[Lease] = deque()
        self._lock = threading.RLock()

    async def take(self, amount: int) -> "Lease":
        """Waits until there is room. What exceeds the whole budget waits for all of it."""
        lease = Lease(self, min(amount, self._total))
        with self._lock:
            self._waiting.append(lease)
            self._grant()
        try:
            await asyncio.wrap_future(lease.granted)
        except BaseException:
            lease.release()
            raise
        return lease

    def shrink(self, lease: "Lease", amount: int) -> None:
        with self._lock:
            amount = min(amount, lease.amount)
            if lease in self._waiting:
                self._waiting.remove(lease)
            else:
                self._free += lease.amount - amount
            lease.amount = amount
            self._grant()

    def _grant(self) -> None:
        while self._waiting and self._waiting[0].amount <= self._free:
            lease = self._waiting.popleft()
            self._free -= lease.amount
            if lease.granted.set_running_or_notify_cancel():  # If not, `take` will release it.
                lease.granted.set_result(None)


class Lease:
    def __init__(self, budget: ByteBudget, amount: int) -> None:
        self._budget, self.amount = budget, amount
        self.granted: Future[None] = Future()

    def shrink(self, amount: int) -> None:
        """Gives back what it holds beyond `amount`."""
        self._budget.shrink(self, amount)

    def release(self) -> None:
        """Gives everything back. Calling it again does nothing."""
        self.shrink(0)

    def __enter__(self) -> None:
        return

    def __exit__(self, *_: object) -> None:
        self.release()

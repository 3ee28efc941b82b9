"""A submitted request, as its caller on the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Generic, Protocol, TypeVar

from .errors import HornbeamError
from .model.vocabulary import Vocabulary
from .report import Report
from .request import Request, Update
from .results import Progress, Result
from .search.search import Snapshot
from .streaming import Settler

R = TypeVar("R", covariant=True)


class _Reports(Protocol[R]):
    @property
    def is_small(self) -> bool: ...

    def result(self) -> R: ...


class Job(Generic[R]):
    """A submitted request. Whoever stops waiting for it must `cancel` it."""

    def __init__(self, request: Request, report: _Reports[R], withdraw: Callable[[], None]) -> None:
        self._request, self._report = request, report
        self.prompt_tokens = len(request.prompt)
        self._withdraw = withdraw
        self._loop = asyncio.get_running_loop()
        self._changed, self._ended = asyncio.Event(), asyncio.Event()
        # Each snapshot replaces the last, so a slow reader skips some and nothing piles up.
        self._snapshot: Snapshot | None = None
        self._end: Update | None = None  # Kept apart: another thread may end a job in mid-step.

    async def result(self) -> R:
        """Waits for the end. Cancelling the wait cancels the request."""
        try:
            while isinstance(await self._next(), Snapshot):
                pass
            report = self._report
            return report.result() if report.is_small else await asyncio.to_thread(report.result)
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Frees the request's work. Does nothing once it has ended."""
        self._withdraw()

    async def _next(self) -> Update | None:
        if not self._end:
            await self._changed.wait()
            self._changed.clear()
        if isinstance(self._end, HornbeamError):
            raise self._end
        return self._end or self._snapshot

    def post(self, update: Update) -> None:
        """Callable from any thread."""
        if isinstance(update, Snapshot):
            self._snapshot = update
            if self._changed.is_set():  # The reader has yet to look, and will find this one.
                return
        else:
            self._end = self._end or update
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._changed.set()
        if self._end:
            self._ended.set()


class GenerationJob(Job[Result]):
    def __init__(
        self, request: Request, vocabulary: Vocabulary, withdraw: Callable[[], None]
    ) -> None:
        super().__init__(request, Report(request, vocabulary), withdraw)
        self._vocabulary = vocabulary

    async def events(
        self, interval: Callable[[], float] = lambda: 0
    ) -> AsyncIterator[Progress | Result]:
        """Progress until all the text is out, then the result.

        Steps that come within `interval()` seconds are reported together. The end never waits.
        """
        settler = Settler(self._request, self._vocabulary)
        self._request.streams = True
        try:
            while isinstance(update := await self._next(), Snapshot):
                for progress in settler.advance(update):
                    yield progress
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval()):
                        await self._ended.wait()
            result = await self.result()
            for progress in settler.finish(result):
                yield progress
            yield result
        finally:
            self.cancel()

"""A submitted request, as its caller on the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

from ..core.request import Request, Update
from ..errors import HornbeamError
from ..outputs.base import Report
from ..outputs.generation import GenerationReport
from ..outputs.streaming import StreamDetokenizer
from ..params import Params
from ..results import Progress, Result
from ..search.base import BeamSnapshot
from .alarm import Alarm
from .lanes import HEAVY_OUTPUT, LIGHT_OUTPUT, by_size

R = TypeVar("R", covariant=True)
T = TypeVar("T")

_SMALL = 4096  # values: a hop to another thread would cost about as much as reporting these
_BYTES_OF_A_VALUE = 64
_BATCH = 64  # samples, whose progress is worked out at once


class Job(Generic[R]):
    """A submitted request. Whoever stops waiting for it must `cancel` it."""

    def __init__(
        self, request: Request, report: Report[R], withdraw: Callable[[Request], None]
    ) -> None:
        self._request, self._report, self._withdraw = request, report, withdraw
        self.prompt_tokens = len(request.prompt)
        # The most values that the ids and attributes of its result count for.
        self.entry_values = request.footprint.entries // _BYTES_OF_A_VALUE
        self.on_end: Callable[[], None] | None = None  # may be called again, and from any thread
        self._alarm = Alarm.of_running_loop()
        self._changed, self._ended = asyncio.Event(), asyncio.Event()
        # Each snapshot replaces the last, so a slow reader skips some and nothing piles up.
        self._snapshot: BeamSnapshot | None = None
        self._end: Update | None = None  # Kept apart: another thread may end a job in mid-step.

    @property
    def prompt_token_ids(self) -> list[int]:
        return list(self._request.prompt.tolist())

    async def result(self) -> R:
        """Waits for the end. Cancelling the wait cancels the request."""
        try:
            while isinstance(await self._next(), BeamSnapshot):
                pass
            return await _build(self._report.result, self._report.size + self.entry_values)
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Frees the request's work. Does nothing once it has ended."""
        self._withdraw(self._request)

    def post(self, update: Update) -> None:
        """Hands the job an update, from any thread."""
        if isinstance(update, BeamSnapshot):
            self._snapshot = update
            if self._changed.is_set():  # The reader has yet to look, and will find this one.
                return
        else:
            self._end = self._end or update
            if self.on_end:
                self.on_end()
        self._alarm.ring(self._wake)

    async def _next(self) -> Update | None:
        if not self._end:
            await self._changed.wait()
            self._changed.clear()
        if isinstance(self._end, HornbeamError):
            raise self._end
        return self._end or self._snapshot

    def _wake(self) -> None:
        self._changed.set()
        if self._end:
            self._ended.set()


class GenerationJob(Job[Result]):
    _report: GenerationReport

    @property
    def params(self) -> Params:
        """The request's parameters, filled in from the checkpoint's generation config."""
        return self._report.search.params

    async def events(
        self, interval: Callable[[], float] = lambda: 0
    ) -> AsyncIterator[Progress | Result]:
        """Yields progress until all the text is out, then the result.

        Steps that come within `interval()` seconds are reported together. The end never waits.
        """
        try:
            async for batch in self.batches(interval):
                for event in batch if isinstance(batch, list) else [batch]:
                    yield event
        finally:
            self.cancel()

    async def batches(
        self, interval: Callable[[], float]
    ) -> AsyncIterator[list[Progress] | Result]:
        """Like `events`, but yields the progress of several samples together."""
        detokenizer, params = StreamDetokenizer(self._report), self.params
        # Each sample is settled by itself, which takes about as long as 256 values do.
        overhead = 0 if params.uses_beams else 256 * params.output_count

        def size_of(steps: int) -> int:
            tokens = params.max_rows * steps
            return overhead + self._report.size_of(tokens, with_prompt=not detokenizer.has_begun)

        self._request.streams = True
        try:
            while isinstance(update := await self._next(), BeamSnapshot):
                size = size_of(detokenizer.unsettled)
                async for batch in self._in_batches(detokenizer.advance(update), size):
                    yield batch
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval()):
                        await self._ended.wait()
            result = await self.result()
            async for batch in self._in_batches(detokenizer.finish(result), size_of(0)):
                yield batch
            yield result
        finally:
            self.cancel()

    async def _in_batches(
        self, progress: Iterator[Progress], size: int
    ) -> AsyncIterator[list[Progress]]:
        def take() -> list[Progress]:
            return list(islice(progress, _BATCH))

        while batch := await _build(take, size):
            yield batch
            if len(batch) < _BATCH:
                return


def job_for(request: Request, report: Report[Any], withdraw: Callable[[Request], None]) -> Job[Any]:
    """Only a generation can be streamed."""
    kind = GenerationJob if isinstance(report, GenerationReport) else Job
    return kind(request, report, withdraw)


async def _build(work: Callable[[], T], size: int) -> T:
    return work() if size <= _SMALL else await by_size(size, LIGHT_OUTPUT, HEAVY_OUTPUT).run(work)

"""A submitted request, as its caller on the event loop sees it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Generic, Protocol, TypeVar

from ..core.request import Request, Update
from ..errors import HornbeamError
from ..outputs.lazy import LazyReport
from ..outputs.report import Report
from ..outputs.streaming import StreamDetokenizer
from ..params import Params
from ..results import Progress, Result
from ..search.base import BeamSnapshot
from .lanes import Lanes

R = TypeVar("R", covariant=True)

_lanes = Lanes("report", most_light=1 << 16)  # values, which take about 50 ms to report
_SMALL_UPDATE = 4096  # values: a hop to another thread would cost about as much as these
_BATCH = 64  # samples, whose progress is worked out at once


class _Reports(Protocol[R]):
    @property
    def is_small(self) -> bool: ...

    def result(self) -> R: ...


class Job(Generic[R]):
    """A submitted request. Whoever stops waiting for it must `cancel` it."""

    def __init__(
        self,
        request: Request,
        report: _Reports[R],
        withdraw: Callable[[Request], None],
        values: int = 0,
    ) -> None:
        """`values` is about how many the result will hold."""
        self._request, self._report, self._values = request, report, values
        self._withdraw = withdraw
        self.prompt_tokens = len(request.prompt)
        self.on_end: Callable[[], None] | None = None  # may be called again, and from any thread
        self._loop = asyncio.get_running_loop()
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
            if self._report.is_small:
                return self._report.result()
            return await _lanes.run(self._report.result, self._result_size())
        finally:
            self.cancel()

    def cancel(self) -> None:
        """Frees the request's work. Does nothing once it has ended."""
        self._withdraw(self._request)

    def post(self, update: Update) -> None:
        """Callable from any thread."""
        if isinstance(update, BeamSnapshot):
            self._snapshot = update
            if self._changed.is_set():  # The reader has yet to look, and will find this one.
                return
        else:
            self._end = self._end or update
            if self.on_end:
                self.on_end()
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(self._wake)

    def _result_size(self) -> int:
        return self._values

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
    _report: Report

    @property
    def params(self) -> Params:
        """The request's own, filled in from the checkpoint's generation config."""
        return self._report.search.params

    async def events(
        self, interval: Callable[[], float] = lambda: 0
    ) -> AsyncIterator[Progress | Result]:
        """Progress until all the text is out, then the result.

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
        """The same, with the progress of several samples together."""
        detokenizer, params = StreamDetokenizer(self._report), self.params
        # Each sample is settled by itself, which takes about as long as 256 values do.
        overhead = 0 if params.uses_beams else 256 * params.output_count
        self._request.streams = True
        try:
            while isinstance(update := await self._next(), BeamSnapshot):
                size = overhead + self._size(
                    detokenizer.unsettled, with_prompt=not detokenizer.has_begun
                )
                async for batch in self._in_batches(detokenizer.advance(update), size):
                    yield batch
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval()):
                        await self._ended.wait()
            result = await self.result()
            size = overhead + self._size(0, with_prompt=not detokenizer.has_begun)
            async for batch in self._in_batches(detokenizer.finish(result), size):
                yield batch
            yield result
        finally:
            self.cancel()

    async def _in_batches(
        self, progress: Iterator[Progress], size: int
    ) -> AsyncIterator[list[Progress]]:
        def take() -> list[Progress]:
            return list(islice(progress, _BATCH))

        while batch := take() if size <= _SMALL_UPDATE else await _lanes.run(take, size):
            yield batch
            if len(batch) < _BATCH:
                return

    def _result_size(self) -> int:
        return self._size(self._report.search.length, with_prompt=True)

    def _size(self, steps: int, with_prompt: bool) -> int:
        """About how many values it takes to report so many steps."""
        params = self.params
        tokens, prompt = params.max_rows * steps, self.prompt_tokens * with_prompt
        size = tokens * (1 + 16 * params.trace)
        if not isinstance(self._report, LazyReport):
            size += 0 if params.logprobs is None else 4 * tokens * (1 + params.logprobs)
            scored = params.prompt_logprobs
            size += 0 if scored is None else 4 * prompt * (1 + scored)
        return size

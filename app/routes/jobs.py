"""The engine's work for one HTTP request. It never outlives the request or its deadline."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fastapi import Request

from ...engine.errors import InvalidRequest, Unavailable
from ...engine.frontend.budget import Lease
from ...engine.params import AnyPrompt, Params, RankParams
from ...engine.results import Progress, RankResult, Result
from ..bodies import Arrival
from ..middleware.keys import tenant_of
from ..service import Service
from ..wire.generate import response_size

if TYPE_CHECKING:
    from ...engine.frontend.job import GenerationJob

Update = list[Progress] | Result


class Jobs:
    """One job for each prompt. If one fails, the request does."""

    def __init__(self, request: Request) -> None:
        """Routes make this themselves: FastAPI's dependencies would cost a fifth of a request."""
        service: Service = request.app.state.service
        arrival = Arrival.of(request.scope)
        self.service, release = service, service.release
        self.engine, self.model_version = release.engine, release.version
        self._settings, self._metrics = service.settings, service.metrics
        self._arrived, self._tenant = arrival.time, tenant_of(request.scope)
        self._jobs: list[GenerationJob] = []
        self._timed_out = False
        self._held: list[Lease] = []  # Their memory counts until the response has been sent.
        self.entry_values = 0  # the most that ids and attributes add to the response's size
        # A timer, not a scope: it frees the work even while a slow reader holds up the stream.
        seconds, loop = service.time_left(arrival.time), asyncio.get_running_loop()
        self._timer = None if seconds is None else loop.call_later(seconds, self._time_out)
        arrival.on_end = self.cancel

    @property
    def params(self) -> Params:
        """The parameters as the engine runs them."""
        return self._jobs[0].params

    @property
    def prompt_tokens(self) -> int:
        return sum(job.prompt_tokens for job in self._jobs)

    @property
    def prompt_ids(self) -> list[list[int]]:
        return [job.prompt_token_ids for job in self._jobs]

    async def submit(self, prompts: Sequence[AnyPrompt], params: Params) -> None:
        if len(prompts) > (room := self._settings.max_queue):
            raise InvalidRequest(f"The queue holds {room} prompts (--max-queue).", "prompt")
        async with self.service.time_limit(self._arrived):
            self._jobs = await self.engine.submit_all(
                prompts, params, self._arrived, lazy=True, tenant=self._tenant, held=self._held
            )
        self.entry_values = sum(job.entry_values for job in self._jobs)
        if self._timed_out:  # The timer has found no jobs to cancel.
            raise self.service.timed_out()

    async def rank(self, prompt: AnyPrompt, params: RankParams) -> RankResult:
        """A ranking has no stream, so it ends with this call, however that ends."""
        async with self.service.time_limit(self._arrived):
            [job] = await self.engine.submit_all(
                [prompt], params, self._arrived, tenant=self._tenant, held=self._held
            )
            self.entry_values = job.entry_values
            result = await job.result()
        self._metrics.observe_ranking(result)
        return result

    async def results(self) -> list[Result]:
        with self._deadline():
            waits = [job.result() for job in self._jobs]
            results = await asyncio.gather(*waits) if len(waits) > 1 else [await waits[0]]
        for result in results:
            self._metrics.observe(self.params, result.timing)
        return results

    async def events(self) -> AsyncIterator[tuple[int, Update]]:
        """Yields each job's events as they come, with the number of its prompt."""
        streams = [job.batches(self._interval) for job in self._jobs]
        with self._deadline():
            async for prompt, event in _merge(streams):
                if isinstance(event, Result):
                    self._metrics.observe(self.params, event.timing)
                yield prompt, event

    def size_of(self, results: Sequence[Result]) -> int:
        """Estimates how many JSON values the response to these results holds."""
        return response_size(self.params, results) + self.entry_values

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()
        for job in self._jobs:
            job.cancel()
        for lease in self._held:
            lease.release()

    def _interval(self) -> float:
        """Updates take the GIL from the engine, so a busy server sends each stream fewer."""
        own = len(self._jobs) * (1 if self.params.uses_beams else self.params.output_count)
        streams = own + self.service.open_requests - 1
        return self._settings.stream_interval * min(max(1, streams / 2), 10)

    def _time_out(self) -> None:
        self._timed_out = True
        self.cancel()

    @contextmanager
    def _deadline(self) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            if not self._timed_out:
                raise
            raise self.service.timed_out() from error


async def _merge(streams: list[AsyncIterator[Update]]) -> AsyncIterator[tuple[int, Update]]:
    if len(streams) == 1:  # the usual case, which needs no task for each event
        async for only in streams[0]:
            yield 0, only
        return

    def pull(number: int) -> "asyncio.Future[Update]":
        return asyncio.ensure_future(anext(streams[number]))

    pending = {pull(number): number for number in range(len(streams))}
    try:
        while pending:
            done, _ = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                number, event = pending.pop(task), task.result()
                yield number, event
                if not isinstance(event, Result):
                    pending[pull(number)] = number
                await asyncio.sleep(0)  # Hundreds may be ready, and sending need not wait.
    finally:
        for task in pending:
            task.cancel()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())  # seen

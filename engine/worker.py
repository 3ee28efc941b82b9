"""The one async door to the engine, and the thread behind it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from .catalog.store import Catalogs
from .core import Core
from .errors import HornbeamError, QueueFull, Unavailable
from .intake import Intake, is_small
from .model.vocabulary import Vocabulary
from .options import Options
from .params import Params, Prompt
from .processors.registry import Registry
from .report import Report
from .request import Request, Snapshot, Update
from .results import Progress, Result, Stats
from .streaming import Settler

log = logging.getLogger(__name__)


class Job:
    """A submitted request. Whoever stops waiting for it must `cancel` it."""

    def __init__(
        self, request: Request, vocabulary: Vocabulary, withdraw: Callable[[], None]
    ) -> None:
        self._request, self._vocabulary = request, vocabulary
        self.prompt_tokens = len(request.prompt)
        self._withdraw = withdraw
        self._loop = asyncio.get_running_loop()
        self._changed, self._ended = asyncio.Event(), asyncio.Event()
        # Each snapshot replaces the last, so a slow reader skips some and nothing piles up.
        self._snapshot: Snapshot | None = None
        self._end: Update | None = None  # Kept apart: another thread may end a job in mid-step.

    async def result(self) -> Result:
        """Waits for the end. Cancelling the wait cancels the request."""
        try:
            while isinstance(await self._next(), Snapshot):
                pass
            report = Report(self._request, self._vocabulary)
            return report.result() if report.is_small else await asyncio.to_thread(report.result)
        finally:
            self.cancel()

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

    def _post(self, update: Update) -> None:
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


class Engine:
    """One model on one device. Loading blocks; every request after that is asynchronous.

    >>> with Engine("distilbert/distilgpt2") as engine:
    ...     result = await engine.generate("The capital of France is", Params(beam_width=4))
    """

    def __init__(self, model: str, options: Options | None = None) -> None:
        self.options = options or Options()
        self.processors = Registry(self.options.plugins)
        self.on_step: Callable[[int], None] | None = None  # is told each pass's logit rows
        self._jobs: dict[Request, Job] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure: Unavailable | None = None
        self._step_began: float | None = None

        # The model loads on the thread that will run it: OpenMP keeps a pool for each thread,
        # and a second pool would make the first one sleep between kernels.
        loaded: Future[Core] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(model, loaded), name="hornbeam-engine", daemon=True
        )
        self._thread.start()
        core = self._core = loaded.result()
        self.info = core.model.info
        self.vocabulary = core.model.vocabulary
        self.catalogs = Catalogs(self.vocabulary, self.options.max_catalog_bytes)
        self._intake = Intake(
            core.model, core.slots, core.draft_model, self.processors, self.catalogs, self.options
        )

    async def generate(self, prompt: Prompt, params: Params | None = None) -> Result:
        return await (await self.submit(prompt, params)).result()

    async def stream(
        self, prompt: Prompt, params: Params | None = None
    ) -> AsyncIterator[Progress | Result]:
        job = await self.submit(prompt, params)
        try:
            async for event in job.events():
                yield event
        finally:
            job.cancel()

    async def submit(self, prompt: Prompt, params: Params | None = None) -> Job:
        """Checks and queues; tokenizes and compiles off the loop. Bad requests raise here."""
        self._check_room()
        params = params or Params()
        if is_small(prompt, params):
            request = self._intake.prepare(prompt, params)
        else:
            request = await asyncio.to_thread(self._intake.prepare, prompt, params)
            self._check_room()
        job = self._jobs[request] = Job(request, self.vocabulary, partial(self._withdraw, request))
        self._inbox.put(partial(self._core.scheduler.add, request))
        if self._failure:  # It came too late for the check above to see.
            job._post(self._failure)
        return job

    def stats(self) -> Stats:
        stats = self._core.scheduler.stats
        return replace(stats, requests_waiting=max(0, len(self._jobs) - stats.requests_running))

    def check_health(self, patience: float) -> str | None:
        """Why the engine cannot serve, if it cannot.

        A step that has run for more than `patience` seconds counts as hung, for good: every
        open request gets an error, so that nobody waits for a thread that will not return.
        """
        began = self._step_began
        if began is not None and time.monotonic() - began > patience:
            self._fail(f"The engine hangs: one step has run for more than {patience:g} s.")
        return self._failure.message if self._failure else None

    def close(self) -> None:
        """Stops after the current step. Open requests get an error."""
        healthy = self._failure is None
        self._fail("The engine has been shut down.")
        self._inbox.put(None)
        if healthy:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_room(self) -> None:
        if self._failure:
            raise Unavailable(self._failure.message)
        limit = self.options.max_queue
        if limit is not None and self.stats().requests_waiting >= limit:
            raise QueueFull(f"The queue is full ({limit} waiting). Try again shortly.")

    def _withdraw(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            job._post(Unavailable("The request was cancelled."))
            self._inbox.put(partial(self._core.scheduler.remove, request))

    def _fail(self, message: str) -> None:
        self._failure = self._failure or Unavailable(message)
        for job in self._jobs.copy().values():
            job._post(self._failure)

    def _run(self, model: str, loaded: Future[Core]) -> None:
        try:
            core = Core.load(model, self.options)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(core)
        try:
            while self._read_inbox(core):
                self._step(core)
        except BaseException:
            log.exception("The engine's thread died")
            self._fail("The engine's thread died; the server's log has the cause.")

    def _read_inbox(self, core: Core) -> bool:
        """Sleeps while there is nothing to do. False means stop."""
        while core.scheduler.idle or not self._inbox.empty():
            if (command := self._inbox.get()) is None:
                return False
            command()
        return True

    def _step(self, core: Core) -> None:
        self._step_began = time.monotonic()
        updates = core.step()
        self._step_began = None
        if self.on_step and core.last_rows:
            self.on_step(core.last_rows)
        for request, update in updates:
            look_up = self._jobs.get if isinstance(update, Snapshot) else self._jobs.pop
            if job := look_up(request, None):
                job._post(update)

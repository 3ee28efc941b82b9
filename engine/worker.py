"""The one async door to the engine, and the thread behind it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from .catalog.store import Catalogs
from .core import Core
from .errors import QueueFull, Unavailable
from .intake import Intake, are_few_ids, is_small, is_small_prompt
from .job import GenerationJob, Job
from .options import Options
from .params import Params, Prompt, RankParams
from .processors.registry import Registry
from .rank.intake import RankIntake
from .request import Request
from .results import Progress, RankResult, Result, Stats
from .search.search import Snapshot

log = logging.getLogger(__name__)


T = TypeVar("T")


class Engine:
    """One model on one device. Loading blocks; every request after that is asynchronous.

    >>> with Engine("distilbert/distilgpt2") as engine:
    ...     result = await engine.generate("The capital of France is", Params(beam_width=4))
    """

    def __init__(self, model: str, options: Options | None = None) -> None:
        self.options = options or Options()
        self.processors = Registry(self.options.plugins)
        self.on_step: Callable[[int], None] | None = None  # is told each pass's logit rows
        self._jobs: dict[Request, Job[Any]] = {}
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
        try:
            self.catalogs = Catalogs.open(self.vocabulary, self.options)
        except BaseException:
            self._inbox.put(None)
            raise
        self._intake = Intake(
            core.model, core.slots, core.draft_model, self.processors, self.catalogs, self.options
        )
        self._rank_intake = RankIntake(core.model, core.slots, self.catalogs, self.options)

    async def generate(self, prompt: Prompt, params: Params | None = None) -> Result:
        return await (await self.submit(prompt, params)).result()

    async def rank(self, prompt: Prompt, params: RankParams) -> RankResult:
        return await (await self.submit_rank(prompt, params)).result()

    async def stream(
        self, prompt: Prompt, params: Params | None = None
    ) -> AsyncIterator[Progress | Result]:
        job = await self.submit(prompt, params)
        try:
            async for event in job.events():
                yield event
        finally:
            job.cancel()

    async def submit(self, prompt: Prompt, params: Params | None = None) -> GenerationJob:
        """Checks and queues; tokenizes and compiles off the loop. Bad requests raise here."""
        params = params or Params()
        prepare = partial(self._intake.prepare, prompt, params)
        request = await self._prepared(prepare, is_small(prompt, params))
        job = GenerationJob(request, self.vocabulary, partial(self._withdraw, request))
        self._enqueue(request, job)
        return job

    async def submit_rank(self, prompt: Prompt, params: RankParams) -> Job[RankResult]:
        """The same, for a ranking."""
        small = (
            is_small_prompt(prompt) and are_few_ids(params.include) and are_few_ids(params.exclude)
        )
        prepare = partial(self._rank_intake.prepare, prompt, params)
        request, report = await self._prepared(
            prepare, small and self._rank_intake.is_ready_for(params)
        )
        job = Job(request, report, partial(self._withdraw, request))
        self._enqueue(request, job)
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
        self.catalogs.close()
        if healthy:
            self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _prepared(self, prepare: Callable[[], T], is_small: bool) -> T:
        self._check_room()
        if is_small:
            return prepare()
        prepared = await asyncio.to_thread(prepare)
        self._check_room()
        return prepared

    def _enqueue(self, request: Request, job: Job[Any]) -> None:
        self._jobs[request] = job
        self._inbox.put(partial(self._core.scheduler.add, request))
        if self._failure:  # It came too late for `_check_room` to see.
            job.post(self._failure)

    def _check_room(self) -> None:
        if self._failure:
            raise Unavailable(self._failure.message)
        limit = self.options.max_queue
        if limit is not None and self.stats().requests_waiting >= limit:
            raise QueueFull(f"The queue is full ({limit} waiting). Try again shortly.")

    def _withdraw(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            job.post(Unavailable("The request was cancelled."))
            self._inbox.put(partial(self._core.scheduler.remove, request))

    def _fail(self, message: str) -> None:
        self._failure = self._failure or Unavailable(message)
        for job in self._jobs.copy().values():
            job.post(self._failure)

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
                job.post(update)

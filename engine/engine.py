"""The one door to the engine, and the thread behind it."""

import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self, overload

from .catalog.store import Catalogs
from .core.request import Request
from .core.step import Core
from .errors import Unavailable
from .frontend.admission import Admission
from .frontend.baselines import Baselines
from .frontend.blocking import wait_for
from .frontend.budget import Lease
from .frontend.calls import call_for_each, checked_params, plain_prompt
from .frontend.cost import cost_of
from .frontend.job import GenerationJob, Job, job_for
from .inputs.builder import Resources
from .inputs.defaults import with_defaults
from .inputs.intake import Intake
from .kernels.cpu.threads import choose_threads, restore_default_threads, use_threads
from .options import Options
from .outputs.report import report_on
from .params import AnyPrompt, Params, RankParams
from .processors.registry import Registry
from .recommender import Recommender
from .results import Progress, RankResult, Result, Stats
from .search.base import BeamSnapshot

log = logging.getLogger(__name__)


class Engine:
    """One model on one device. Loading blocks, and so do the `_sync` and `_many` methods.

    >>> with Engine("distilbert/distilgpt2") as engine:
    ...     result = engine.generate_sync("The capital of France is", Params(beam_width=4))
    ...     result = await engine.generate("The capital of France is", Params(beam_width=4))
    """

    def __init__(self, model: str, options: Options | None = None) -> None:
        self.options = options or Options()
        self.processors = Registry(self.options.plugins)
        self._recommender = Recommender.read(model)
        self.on_step: Callable[[int], None] | None = None  # is told each pass's logit rows
        self._jobs: dict[Request, Job[Any]] = {}
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._failure: Unavailable | None = None
        self._step_began: float | None = None
        self.admission = Admission(self.options.max_queue, self._queued, self._check_alive)

        # The model loads on the thread that will run it: OpenMP keeps a pool for each thread,
        # and a second pool would make the first one sleep between kernels.
        loaded: Future[Core] = Future()
        run = partial(self._run, model, choose_threads(self.options.threads), loaded)
        self._thread = threading.Thread(target=run, name="hornbeam-engine", daemon=True)
        self._thread.start()
        try:
            core = self._core = loaded.result()
        finally:
            restore_default_threads()
        self.info = core.model.info
        self.vocabulary = core.model.vocabulary
        recommender = self._recommender or Recommender()
        with ExitStack() as on_failure:
            on_failure.callback(self._inbox.put, None)
            self.catalogs = Catalogs.open(self.vocabulary, self.options, recommender.codebooks)
            on_failure.callback(self.catalogs.close)
            if self._recommender:
                self.catalogs.preload_items(model)
            on_failure.pop_all()
        resources = Resources.of(core, self.processors, self.catalogs, self.options)
        self._intake = Intake(resources, recommender)
        self._baselines = Baselines(self._intake, self.admission, self._start)

    async def generate(self, prompt: AnyPrompt, params: Params | None = None) -> Result:
        return await (await self.submit(prompt, params)).result()

    async def rank(self, prompt: AnyPrompt, params: RankParams) -> RankResult:
        [job] = await self.submit_all([plain_prompt(prompt)], checked_params(params, RankParams))
        return await job.result()

    def generate_sync(self, prompt: AnyPrompt, params: Params | None = None) -> Result:
        return wait_for(self.generate(prompt, params))

    def rank_sync(self, prompt: AnyPrompt, params: RankParams) -> RankResult:
        return wait_for(self.rank(prompt, params))

    def generate_many(
        self, prompts: Iterable[AnyPrompt], params: Params | Iterable[Params] | None = None
    ) -> list[Result]:
        """Returns results in the prompts' order. Give one `Params`, or one for each."""
        params = Params() if params is None else params
        limit = self.options.max_queue
        return call_for_each(self.submit_all, prompts, params, Params, self.info, limit)

    def rank_many(
        self, prompts: Iterable[AnyPrompt], params: RankParams | Iterable[RankParams]
    ) -> list[RankResult]:
        """Returns results in the prompts' order. Give one `RankParams`, or one for each."""
        limit = self.options.max_queue
        return call_for_each(self.submit_all, prompts, params, RankParams, self.info, limit)

    async def stream(
        self, prompt: AnyPrompt, params: Params | None = None
    ) -> AsyncIterator[Progress | Result]:
        job = await self.submit(prompt, params)
        try:
            async for event in job.events():
                yield event
        finally:
            job.cancel()

    async def submit(self, prompt: AnyPrompt, params: Params | None = None) -> GenerationJob:
        """Checks and queues; tokenizes and compiles off the loop. Bad requests raise here."""
        params = Params() if params is None else checked_params(params, Params)
        return (await self.submit_all([plain_prompt(prompt)], params))[0]

    @overload
    async def submit_all(
        self,
        prompts: Sequence[AnyPrompt],
        params: Params,
        arrived: float | None = None,
        lazy: bool = False,
        tenant: str = "",
    ) -> list[GenerationJob]: ...

    @overload
    async def submit_all(
        self,
        prompts: Sequence[AnyPrompt],
        params: RankParams,
        arrived: float | None = None,
        *,
        tenant: str = "",
    ) -> list[Job[RankResult]]: ...

    async def submit_all(
        self,
        prompts: Sequence[AnyPrompt],
        params: Params | RankParams,
        arrived: float | None = None,
        lazy: bool = False,
        tenant: str = "",
    ) -> list[Any]:
        """Queues a job for each prompt, or none at all. Every request enters here.

        Timings count from `arrived`, by the monotonic clock. Only requests of the same `tenant`
        share cached prompts. `lazy` is as in `report_on`.
        """
        arrived = arrived or time.monotonic()
        if self._recommender:
            params = with_defaults(params, prompts, self._recommender)
        prepare = partial(self._intake.prepare, prompts, params, tenant)
        cost = cost_of(prompts, params, self.vocabulary, self.catalogs, self._intake.histories)
        finish = None
        if isinstance(params, RankParams) and params.baseline:
            finish = partial(self._baselines.attach, params, tenant)
        requests, lease = await self.admission.prepare(prepare, cost, len(prompts), finish)
        jobs = [self._job(request, lazy) for request in requests]
        if lease:
            _release_after(jobs, lease)
        for request, job in zip(requests, jobs, strict=True):
            self._enqueue(request, job, arrived)
        return jobs

    def stats(self) -> Stats:
        waiting, baselines = self.admission.waiting, self._baselines.nbytes
        stats = self._core.scheduler.stats
        return replace(stats, requests_waiting=waiting, baseline_bytes=baselines)

    def check_health(self, patience: float) -> str | None:
        """Returns why the engine cannot serve, or None if it can.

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

    def _job(self, request: Request, lazy: bool = False) -> Job[Any]:
        return job_for(request, report_on(request, self.vocabulary, lazy), self._withdraw)

    def _start(self, request: Request) -> Job[Any]:
        self._enqueue(request, job := self._job(request), time.monotonic())
        return job

    def _enqueue(self, request: Request, job: Job[Any], arrived: float) -> None:
        request.submitted = arrived
        self._jobs[request] = job
        self._inbox.put(partial(self._core.scheduler.add, request))
        if self._failure:  # It came too late for `_check_alive` to see.
            job.post(self._failure)

    def _queued(self) -> int:
        jobs = len(self._jobs) - len(self._baselines.rankings)
        return max(0, jobs - self._core.scheduler.stats.requests_running)

    def _check_alive(self) -> None:
        if self._failure:
            raise Unavailable(self._failure.message)

    def _withdraw(self, request: Request) -> None:
        if job := self._jobs.pop(request, None):
            job.post(Unavailable("The request was cancelled."))
            self._inbox.put(partial(self._core.scheduler.remove, request))

    def _fail(self, message: str) -> None:
        self._failure = self._failure or Unavailable(message)
        for job in self._jobs.copy().values():
            job.post(self._failure)

    def _run(self, model: str, threads: int, loaded: Future[Core]) -> None:
        try:
            use_threads(threads)
            core = Core.load(model, self.options)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(core)
        try:
            while self._read_inbox(core):
                self._step(core)
                if core.failure:
                    self._fail(core.failure)
                    return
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
            look_up = self._jobs.get if isinstance(update, BeamSnapshot) else self._jobs.pop
            if job := look_up(request, None):
                job.post(update)


def _release_after(jobs: Sequence[Job[Any]], lease: Lease) -> None:
    running = set(range(len(jobs)))

    def end(number: int) -> None:
        running.discard(number)
        if not running:
            lease.release()

    for number, job in enumerate(jobs):
        job.on_end = partial(end, number)

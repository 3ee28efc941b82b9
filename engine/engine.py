"""The one door to the engine."""

import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self, overload

from torch import Tensor, nn

from .catalog.store import Catalogs
from .core.request import Request
from .core.step import Core
from .errors import Unavailable
from .frontend.admission import Admission
from .frontend.baselines import Baselines
from .frontend.blocking import wait_for
from .frontend.budget import Lease
from .frontend.calls import call_for_each, checked_params, checked_setup, plain_prompt
from .frontend.job import GenerationJob, Job, job_for
from .frontend.thread import EngineThread
from .inputs.builder import Resources
from .inputs.cost import cost_of
from .inputs.defaults import with_defaults
from .inputs.intake import Intake
from .options import Options
from .outputs.report import report_on
from .params import AnyPrompt, Params, RankParams
from .processors.registry import Registry
from .recommender import Recommender
from .release import Release
from .results import Progress, RankResult, Result, Stats


class Engine:
    """One model on one device. Loading blocks, and so do the `_sync` and `_many` methods.

    >>> with Engine("distilbert/distilgpt2") as engine:
    ...     result = engine.generate_sync("The capital of France is", Params(beam_width=4))
    ...     result = await engine.generate("The capital of France is", Params(beam_width=4))
    """

    def __init__(
        self,
        model: str | nn.Module | Release,
        options: Options | None = None,
        *,
        tokenizer: Any = None,
    ) -> None:
        """`model` is a Hub name, a folder, or a transformers or peft module, which is copied.

        Hornbeam's commands give a `Release` instead, and then open the catalogs themselves.
        """
        self.options = checked_setup(model, options, tokenizer)
        self.processors = Registry(self.options.plugins)
        source: str | nn.Module
        if isinstance(model, nn.Module):
            source, release = model, None
        else:
            release = model if isinstance(model, Release) else Release(str(model), self.options)
            source = release.model
        self._recommender = release.recommender if release else None
        load = partial(Core.load, source, self.options, tokenizer)
        thread = self._thread = EngineThread(load, self.options.threads, has_trainer=not release)
        self.admission = Admission(self.options.max_queue, self._queued, thread.check_alive)
        self.info, self.vocabulary = thread.core.model.info, thread.core.model.vocabulary
        recommender = self._recommender or Recommender()
        with ExitStack() as on_failure:
            on_failure.callback(thread.stop)
            if release and (release is model or self.options.catalog_dir is not None):
                release.identify(thread.core.model.files)
            self.catalogs = Catalogs(
                self.vocabulary, self.options.max_catalog_bytes, recommender.codebooks, release
            )
            if release is not model:
                self.catalogs.open(self.options)
            on_failure.pop_all()
        resources = Resources.of(thread.core, self.processors, self.catalogs, self.options)
        self._intake = Intake(resources, recommender)
        self._baselines = Baselines(self._intake, self.admission, self._start)
        # It is held to queue requests or a change of weights, which so come in one order.
        self._queuing = threading.Lock()

    @property
    def on_step(self) -> Callable[[int], None] | None:
        """A function that is told each pass's logit rows."""
        return self._thread.on_step

    @on_step.setter
    def on_step(self, report: Callable[[int], None] | None) -> None:
        self._thread.on_step = report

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
        apart: bool = False,
        held: list[Lease] | None = None,
    ) -> list[GenerationJob]: ...

    @overload
    async def submit_all(
        self,
        prompts: Sequence[AnyPrompt],
        params: RankParams,
        arrived: float | None = None,
        *,
        tenant: str = "",
        apart: bool = False,
        held: list[Lease] | None = None,
    ) -> list[Job[RankResult]]: ...

    async def submit_all(
        self,
        prompts: Sequence[AnyPrompt],
        params: Params | RankParams,
        arrived: float | None = None,
        lazy: bool = False,
        tenant: str = "",
        apart: bool = False,
        held: list[Lease] | None = None,
    ) -> list[Any]:
        """Queues a job for each prompt, or none at all. Every request enters here.

        Timings count from `arrived`, by the monotonic clock. Only requests of the same `tenant`
        share cached prompts. `lazy` is as in `report_on`. The limits on a response's size apply
        to all the prompts together, unless they are answered `apart`. Their memory counts until
        their searches end, or else until the caller releases what is added to `held`.
        """
        arrived = arrived or time.monotonic()
        if self._recommender:
            params = with_defaults(params, prompts, self._recommender)
        prepare = partial(self._intake.prepare, prompts, params, tenant, apart)
        is_quick = partial(self._intake.histories.is_quick, params=params, catalogs=self.catalogs)
        cost = cost_of(prompts, params, self.vocabulary, is_quick)
        finish = None
        if isinstance(params, RankParams) and params.baseline:
            finish = partial(self._baselines.attach, params, tenant)
        while True:
            version = self._baselines.version
            requests, leases = await self.admission.prepare(prepare, cost, len(prompts), finish)
            jobs = [self._job(request, lazy) for request in requests]
            with self._queuing:
                if not finish or version == self._baselines.version:
                    if held is not None:
                        held += leases
                    elif leases:
                        _release_after(jobs, leases)
                    for request, job in zip(requests, jobs, strict=True):
                        request.submitted = arrived
                        self._thread.enqueue(request, job)
                    return jobs
            for lease in leases:  # The weights changed under its baseline, so it begins again.
                lease.release()

    def update_weights(self, weights: nn.Module | Mapping[str, Tensor]) -> None:
        """Copies in the weights of a module or state dict, once the open requests have ended.

        Weights that do not fit the model are refused before anything changes.
        """
        state = self._thread.core.model.source.replace(weights)
        self._change_weights(partial(self._thread.lifecycle.update, state))

    @contextmanager
    def asleep(self) -> Iterator[None]:
        """Frees the cache and the weights for the length of a block, and refuses requests.

        At its end, the weights are read again from where they last came, as they are then.
        """
        try:
            self._change_weights(self._thread.lifecycle.sleep)
            yield
        finally:
            if not self._thread.failure:
                self._change_weights(self._thread.lifecycle.wake)

    def stats(self) -> Stats:
        waiting, baselines = self.admission.waiting, self._baselines.nbytes
        stats = self._thread.core.scheduler.stats
        stats = replace(stats, requests_waiting=waiting, baseline_bytes=baselines)
        stats.catalog_stale_seconds = self.catalogs.versions.watcher.stale_seconds
        return stats

    def check_health(self, patience: float) -> str | None:
        """Returns why the engine cannot serve, or None if it can.

        A step that has run for more than `patience` seconds counts as hung, for good: every
        open request gets an error, so that nobody waits for a thread that will not return.
        """
        try:
            self._thread.check_progress(patience)
        except Unavailable as error:
            return error.message
        return None

    def close(self) -> None:
        """Stops after the current step. Open requests get an error."""
        wait = self._thread.stop()
        self.catalogs.close()
        wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _change_weights(self, change: Callable[[], None]) -> None:
        with self._queuing:
            done = self._thread.between_requests(change)
            self._baselines.forget()
        done.result()

    def _job(self, request: Request, lazy: bool = False) -> Job[Any]:
        return job_for(request, report_on(request, self.vocabulary, lazy), self._thread.withdraw)

    def _start(self, request: Request) -> Job[Any]:
        request.submitted = time.monotonic()
        self._thread.enqueue(request, job := self._job(request))
        return job

    def _queued(self) -> int:
        jobs = len(self._thread.jobs) - len(self._baselines.rankings)
        return max(0, jobs - self._thread.core.scheduler.stats.requests_running)


def _release_after(jobs: Sequence[Job[Any]], leases: Sequence[Lease]) -> None:
    running = set(range(len(jobs)))

    def end(number: int) -> None:
        running.discard(number)
        for lease in () if running else leases:
            lease.release()

    for number, job in enumerate(jobs):
        job.on_end = partial(end, number)

"""The engine's own thread, which loads the model and then takes steps. Others send it commands."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from ..core.lifecycle import Lifecycle
from ..core.request import Request
from ..core.step import Core
from ..errors import Unavailable
from ..kernels.cpu.threads import choose_threads, end_team, restore_default_threads, use_threads
from ..search.base import BeamSnapshot
from .job import Job

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.01


class EngineThread:
    def __init__(self, load: Callable[[], Core], threads: int | None, has_trainer: bool) -> None:
        """Blocks until the model has loaded."""
        self.on_step: Callable[[int], None] | None = None  # is told each pass's logit rows
        self.jobs: dict[Request, Job[Any]] = {}
        self.failure: Unavailable | None = None
        self._changes: set[Future[None]] = set()
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._step_began: float | None = None
        self._has_trainer, self._process = has_trainer, os.getpid()

        # The model loads on the thread that will run it: OpenMP keeps a pool for each thread,
        # and a second pool would make the first one sleep between kernels.
        loaded: Future[None] = Future()
        run = partial(self._run, load, choose_threads(threads), loaded)
        self._thread = threading.Thread(target=run, name="hornbeam-engine", daemon=True)
        self._thread.start()
        try:
            loaded.result()
        finally:
            restore_default_threads()

    def enqueue(self, request: Request, job: Job[Any]) -> None:
        self.jobs[request] = job
        self._inbox.put(partial(self._add, request))
        if self.failure:  # It came too late for `check_alive` to see.
            job.post(self.failure)

    def withdraw(self, request: Request) -> None:
        if job := self.jobs.pop(request, None):
            job.post(Unavailable("The request was cancelled."))
            self._inbox.put(partial(self.core.scheduler.remove, request))

    def between_requests(self, change: Callable[[], None]) -> Future[None]:
        """Makes a change after all earlier requests have ended, and before any later one begins."""
        self._has_trainer = True
        self._changes.add(done := Future[None]())
        self._inbox.put(partial(self._change, change, done))
        self.check_alive()
        return done

    def check_alive(self) -> None:
        if os.getpid() != self._process:
            raise Unavailable("A forked process has lost the engine's thread. Make a new Engine.")
        if self.failure:
            raise Unavailable(self.failure.message)

    def check_progress(self, patience: float) -> None:
        began = self._step_began
        if began is not None and time.monotonic() - began > patience:
            self._fail(f"The engine hangs: one step has run for more than {patience:g} s.")
        self.check_alive()

    def stop(self) -> Callable[[], None]:
        """Returns a function that waits for the current step, unless that may never end."""
        wait = (lambda: None) if self.failure else self._thread.join
        self._fail("The engine has been shut down.")
        self._inbox.put(None)
        return wait

    def _fail(self, message: str) -> None:
        self.failure = self.failure or Unavailable(message)
        for job in self.jobs.copy().values():
            job.post(self.failure)
        for done in self._changes.copy():
            self._settle(done, self.failure)

    def _settle(self, done: Future[None], error: BaseException | None) -> None:
        with suppress(KeyError):  # Another thread has settled it.
            self._changes.remove(done)
            if error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _run(self, load: Callable[[], Core], threads: int, loaded: Future[None]) -> None:
        try:
            use_threads(threads)
            self.core = load()
            self.lifecycle = Lifecycle(self.core)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            while not self.failure:
                if not (self.core.scheduler.idle or self._inbox.qsize()):
                    self._step()
                elif command := self._next_command():
                    command()
        except BaseException:
            log.exception("The engine's thread died")
            self._fail("The engine's thread died; the server's log has the cause.")
        self.core.model.source.forget()
        with suppress(Exception):  # The device may be lost.
            self.lifecycle.sleep()  # A closed engine may stay reachable, but holds little then.

    def _next_command(self) -> Callable[[], None] | None:
        """Sleeps while there is nothing to do, and then leaves the cores to any trainer."""
        if self._has_trainer:
            with suppress(queue.Empty):
                return self._inbox.get(timeout=_IDLE_SECONDS)
            end_team()
        return self._inbox.get()

    def _add(self, request: Request) -> None:
        if not (refusal := self.lifecycle.refusal):
            self.core.scheduler.add(request)
        elif job := self.jobs.pop(request, None):
            job.post(Unavailable(refusal))

    def _change(self, change: Callable[[], None], done: Future[None]) -> None:
        scheduler = self.core.scheduler
        while not (scheduler.idle or self.failure):
            self._step()
            # The commands that cancel requests wait in the inbox, behind this one.
            for request in scheduler.requests():
                if request not in self.jobs:
                    scheduler.remove(request)
        try:
            self.check_alive()
            change()
        except Exception as error:
            self._settle(done, error)
        else:
            self._settle(done, None)

    def _step(self) -> None:
        core, self._step_began = self.core, time.monotonic()
        updates = core.step()
        self._step_began = None
        if self.on_step and core.last_rows:
            self.on_step(core.last_rows)
        for request, update in updates:
            look_up = self.jobs.get if isinstance(update, BeamSnapshot) else self.jobs.pop
            if job := look_up(request, None):
                job.post(update)
        if core.failure:
            self._fail(core.failure)

"""An engine's life in a server: loading, serving, reloading, draining."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, TypeVar

from ..engine.errors import Unavailable, nearest, quote
from .errors import TimedOut, UnknownModel
from .loading import Loaded
from .metrics import Metrics
from .releases import Releases
from .settings import Settings

if TYPE_CHECKING:
    from ..engine.catalog.store import Catalogs
    from ..engine.engine import Engine

T = TypeVar("T")


class Service:
    """Everything that the routes share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self.open_requests = 0
        self.tasks: set[asyncio.Task[object]] = set()  # of the requests that can still be stopped
        self.releases = Releases(settings, self.metrics)
        self.reloading = threading.Lock()

    def load(self) -> None:
        """Blocks while the engine loads. Meanwhile `/health` passes and model routes answer 503."""
        self.releases.load()

    def reload(self) -> Loaded:
        """Blocks until the files have been read again, and the new release serves."""
        with self.reloading:
            _ = self.release
            self.releases.swap(new := self.releases.stage(), self.tasks.copy)
            return new

    def close(self) -> None:
        """Blocks until the engine's current step ends. Open requests get an error."""
        self.releases.close()

    def stop_requests(self) -> None:
        """Ends every open request with an error, whatever it is waiting for."""
        while self.tasks:
            self.tasks.pop().cancel()

    def time_left(self, arrived: float) -> float | None:
        """Returns the seconds left of `--request-timeout`, if set. `arrived` is monotonic time."""
        seconds = self.settings.request_timeout
        return seconds and arrived + seconds - time.monotonic()

    @asynccontextmanager
    async def time_limit(self, arrived: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.time_left(arrived)):
                yield
        except TimeoutError as error:
            raise self.timed_out() from error

    def timed_out(self) -> TimedOut:
        seconds = self.settings.request_timeout
        return TimedOut(f"The request ran past --request-timeout ({seconds:g} s).")

    @property
    def release(self) -> Loaded:
        """The release for a new request. Raises `Unavailable` while loading or draining."""
        if self.draining:
            raise Unavailable("The server is shutting down.")
        if (release := self.releases.current) is None:
            raise Unavailable("The model is still loading. Wait for /ready.")
        return release

    @property
    def engine(self) -> "Engine":
        return self.release.engine

    def failure(self) -> str | None:
        """Returns why the engine has failed for good, or None if it has not."""
        release = self.releases.current
        problem = release.engine.check_health(self.settings.step_timeout) if release else None
        return problem if release is self.releases.current else None  # A reload has closed it.

    def model_name(self, asked: str | None) -> str:
        """Returns the model name for responses. Raises if `asked` is not a served name."""
        names = self.settings.model_names
        if asked is not None and asked not in names:
            raise UnknownModel(f"Unknown model {quote(asked)}. {nearest(asked, names)}", "model")
        return names[0]

    def change_catalogs(self, change: Callable[["Catalogs"], T]) -> T:
        """Blocks. A change that a reload overtakes is made on the new release instead."""
        while True:
            engine = self.engine
            try:
                return change(engine.catalogs)
            except Unavailable:
                if self.engine is engine:
                    raise

"""An engine's life in a server: loading, serving, draining."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from ..engine.errors import Unavailable, nearest, quote
from .errors import TimedOut, UnknownModel
from .loading import load_engine
from .metrics import Metrics
from .settings import Settings

if TYPE_CHECKING:
    from ..engine.catalog.entries.forms import Entries
    from ..engine.catalog.store import CatalogInfo
    from ..engine.engine import Engine


class Service:
    """Everything that the routes share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self.open_requests = 0
        self.tasks: set[asyncio.Task[object]] = set()  # of the requests that can still be stopped
        self._engine: Engine | None = None

    def load(self) -> None:
        """Blocks while the engine loads. Meanwhile `/health` passes and model routes answer 503."""
        engine = load_engine(self.settings)
        engine.on_step = self.metrics.batch_rows.observe
        self.metrics.watch(engine.stats)
        self._engine = engine

    def close(self) -> None:
        """Blocks until the engine's current step ends. Open requests get an error."""
        if self._engine:
            self._engine.close()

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
    def engine(self) -> "Engine":
        """The engine for a new request. Raises `Unavailable` while loading or draining."""
        if self.draining:
            raise Unavailable("The server is shutting down.")
        if self._engine is None:
            raise Unavailable("The model is still loading. Wait for /ready.")
        return self._engine

    def failure(self) -> str | None:
        """Returns why the engine has failed for good, or None if it has not."""
        return self._engine.check_health(self.settings.step_timeout) if self._engine else None

    def model_name(self, asked: str | None) -> str:
        """Returns the model name for responses. Raises if `asked` is not a served name."""
        names = self.settings.model_names
        if asked is not None and asked not in names:
            raise UnknownModel(f"Unknown model {quote(asked)}. {nearest(asked, names)}", "model")
        return names[0]

    # Catalogs change only through these three, so that replicas can pass a change on. All block.

    def put_catalog(
        self,
        name: str,
        entries: "Entries",
        prefixes: Sequence[str] | None,
        skip_unspellable: bool = False,
    ) -> "CatalogInfo":
        return self.engine.catalogs.put(name, entries, prefixes, skip_unspellable=skip_unspellable)

    def patch_catalog(
        self, name: str, upsert: "Entries", delete: Sequence[object], **skipping: bool
    ) -> "CatalogInfo":
        return self.engine.catalogs.patch(name, upsert, delete, **skipping)

    def delete_catalog(self, name: str) -> None:
        self.engine.catalogs.delete(name)

"""The release that a server serves, and how the next one takes its place."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from ..engine.errors import HornbeamError, Unavailable
from ..engine.kernels.host import give_back_memory
from ..engine.options import Options
from ..engine.results import Stats
from .errors import ReloadFailed
from .loading import Loaded, load_release
from .metrics import COUNTERS, Metrics
from .settings import Settings

if TYPE_CHECKING:
    from ..engine.catalog.store import Catalogs

log = logging.getLogger(__name__)

_DRAIN_POLL_SECONDS = 0.05
_LOAD = ("requests_running", "requests_waiting")


class Releases:
    """Its methods block. Any thread may call them."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self.current: Loaded | None = None
        self._draining: list[Loaded] = []  # earlier releases, whose last requests still run
        self._past = Stats()  # the counters of those that are gone
        self._lock, self._is_closed = threading.Lock(), False

    def load(self, open_catalogs: Callable[["Catalogs", Options], None] | None = None) -> None:
        self._serve(load_release(self._settings, open_catalogs))
        self._metrics.watch(self.stats, lambda: self._serving().version)

    def stage(self) -> Loaded:
        """Loads the next release beside the current one, and changes nothing."""
        old = self._serving().engine
        began = old.catalogs.versions.current()

        def open_catalogs(catalogs: "Catalogs", _: Options) -> None:
            catalogs.versions.prepare_to_succeed(old.catalogs.versions, began)

        with self._explaining():
            return load_release(self._settings, open_catalogs, beside=old)

    def swap(self, new: Loaded, open_requests: Callable[[], Set[object]]) -> None:
        """Serves a staged release. The old one is closed once the requests now open have ended."""
        old = self._serving()
        try:
            with self._explaining():
                versions = new.engine.catalogs.versions
                versions.succeed(old.engine.catalogs.versions, lambda: self._serve(new))
        except BaseException:
            new.engine.close()
            raise
        retiring, its_requests = [old], open_requests()  # The thread must be able to let go of it.

        def retire() -> None:
            self._retire(retiring.pop(), its_requests, open_requests)
            gc.collect()
            give_back_memory()

        threading.Thread(target=retire, daemon=True).start()

    def stats(self) -> Stats:
        """Counters go on from one release to the next."""
        with self._lock:
            stats, earlier = self._serving().engine.stats(), self._past
            for release in self._draining:
                earlier = _added(earlier, release.engine.stats(), (*COUNTERS, *_LOAD))
            return _added(stats, earlier, (*COUNTERS, *_LOAD))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for release in filter(None, [self.current, *self._draining]):
            release.engine.close()

    def _serving(self) -> Loaded:
        assert self.current
        return self.current

    def _serve(self, new: Loaded) -> None:
        new.engine.on_step = self._metrics.batch_rows.observe
        with self._lock:
            if self._is_closed and self.current:
                raise Unavailable("The server is shutting down.")
            self._draining += filter(None, [self.current])
            self.current = new
        log.info("Serving model_version %s", new.version)
        for info in new.engine.catalogs.list():
            log.info("Catalog %s: %d entries, at version %d", info.name, info.entries, info.version)

    def _retire(self, old: Loaded, its: Set[object], now: Callable[[], Set[object]]) -> None:
        while not (its.isdisjoint(now()) or old.engine.check_health(self._settings.step_timeout)):
            time.sleep(_DRAIN_POLL_SECONDS)
        old.engine.close()
        with self._lock:
            self._draining.remove(old)
            self._past = _added(self._past, old.engine.stats(), tuple(COUNTERS))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_expected = isinstance(error, HornbeamError)
            cause = str(error) if is_expected else f"{type(error).__name__}: {error}"
            message = f"The reload failed, and {self._serving().version} still serves. {cause}"
            log.error("%s", message, exc_info=not is_expected)
            self._metrics.failed_reloads.inc()
            raise ReloadFailed(message) from None


def _added(stats: Stats, more: Stats, names: tuple[str, ...]) -> Stats:
    return replace(stats, **{name: getattr(stats, name) + getattr(more, name) for name in names})

"""The current version of each catalog, and how a new one takes its place.

A change is stored before it is served. It names the `LogHead` that it was made for, so if another
process commits first, the change is made again on top of the new head.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from operator import call
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from ...errors import LoadError, StorageError, Unavailable
from ..build import Builder
from ..catalog import Catalog
from ..entries.delta import Delta
from .base import NOTHING, LogHead, Outdated, Role, Storage
from .version import CatalogVersion

if TYPE_CHECKING:
    from .archive import Archive

log = logging.getLogger(__name__)

T = TypeVar("T")
Runner = Callable[[Callable[[], Any]], Any]

_FOLLOW_SECONDS = 0.5  # between polls for what other processes have written
_RETRY_SECONDS = 5  # after a failure to follow or to merge
_QUICK_MERGE = 50_000  # Up to this many entries merge too quickly for a request to notice.


class VersionStore:
    """Holds each catalog's current version.

    Readers take no lock. Without a storage, catalogs are only in memory.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder, self._stopped = builder, builder.stopped
        self._archive: Archive | None = None
        self._current: dict[str, CatalogVersion] = {}
        self._changing = threading.Lock()
        self._merger: threading.Thread | None = None
        self.is_read_only = False

    def get(self, name: str) -> Catalog | None:
        current = self._current.get(name)
        return current.catalog if current else None

    def catalogs(self) -> dict[str, Catalog]:
        return {
            name: current.catalog
            for name, current in self._current.copy().items()
            if current.catalog
        }

    def has_stored(self, name: str) -> bool:
        """Whether the storage holds a catalog of this name, or a record of its deletion."""
        return (
            self._archive is not None and self._current.get(name, CatalogVersion()).head != NOTHING
        )

    # The storage

    def open_folder(self, path: str | PathLike[str], role: Role) -> None:
        from .folder import Folder

        folder = Folder(path, role)
        self.open(folder, role)
        if role != "follower":
            folder.sweep()

    def open(self, storage: Storage, role: Role) -> None:
        """Loads what is stored. Nothing is written unless all of that can be read."""
        from .archive import Archive

        self.is_read_only = role == "follower"
        try:
            self._archive = Archive(storage, self._builder)
            self.refresh()
            for name, current in self._current.copy().items():
                if self.has_stored(name) and not (current.is_stored or self.is_read_only):
                    self._store_again(name, current)
        except BaseException:
            storage.close()
            raise
        if role != "owner":
            threading.Thread(target=self._follow, name="hornbeam-follow", daemon=True).start()

    def refresh(self) -> None:
        """Loads what other processes have written. An unreadable catalog holds up no other."""
        assert self._archive
        failure: LoadError | None = None
        for name in sorted({*self._archive.storage.names(), *self._current.copy()}):
            try:
                with self._changing:
                    self._catch_up(name)
            except LoadError as error:
                failure = failure or error
        if failure:
            raise failure

    def close(self) -> None:
        self._stopped.set()
        with self._changing:  # A change that is being committed ends first; no other begins.
            if self._archive:
                self._archive.storage.close()

    # Changes

    def preload(self, name: str, catalog: Catalog) -> None:
        catalog.version = 1
        catalog.prepare()
        with self._changing:
            if not self.has_stored(name):
                self._current[name] = CatalogVersion(catalog, is_stored=False)

    def replace(self, name: str, catalog: Catalog) -> None:
        def change(old: CatalogVersion) -> None:
            self._commit(name, old, CatalogVersion(catalog, _starting(snapshot, old.version + 1)))

        with self._snapshot(name, catalog) as snapshot:
            self._change(name, change)

    def patch(self, name: str, apply: Callable[[], tuple[Catalog, Delta]]) -> Catalog:
        """Commits the patched catalog that `apply` returns. It may call `apply` several times."""

        def change(old: CatalogVersion) -> Catalog:
            (catalog, delta), version = apply(), old.version + 1
            if old.is_stored:
                head = old.head._replace(version=version)
                self._commit(name, old, CatalogVersion(catalog, head, (*old.log, delta)), delta)
            else:
                catalog = catalog.merged()
                with self._snapshot(name, catalog) as snapshot:
                    self._commit(name, old, CatalogVersion(catalog, _starting(snapshot, version)))
            if self._current[name].needs_merge and not (self._merger and self._merger.is_alive()):
                self._merger = threading.Thread(
                    target=self._merge_or_wait, args=[name], name="hornbeam-merge", daemon=True
                )
                self._merger.start()
            return catalog

        return self._change(name, change)

    def delete(self, name: str, check: Callable[[], object]) -> None:
        """Deletes a catalog. `check` raises if there is nothing to delete.

        The version number is kept, so that it goes on rising if the name is used again.
        """

        def change(old: CatalogVersion) -> None:
            check()
            self._commit(name, old, CatalogVersion(None, _starting(None, old.version + 1)))

        self._change(name, change)

    def merge(self, name: str) -> None:
        """Folds a catalog's patches into a new snapshot. Requests and patches go on meanwhile."""
        start = self._current.get(name, CatalogVersion())
        if not start.catalog or not start.log:
            return
        run: Runner = _when_idle if start.catalog.size > _QUICK_MERGE else call
        merged = run(start.catalog.merged)
        run(merged.prepare)

        def change(old: CatalogVersion) -> None:
            if old.head.continues(start.head):  # Skip it if replaced or merged meanwhile.
                later = old.log[len(start.log) :]
                catalog = merged.patched(Delta.combine(later)) if later else merged
                head = LogHead(snapshot, start.version, old.version)
                self._commit(name, old, CatalogVersion(catalog, head, later))

        with self._snapshot(name, merged, run) as snapshot:
            self._change(name, change)

    def _change(self, name: str, change: Callable[[CatalogVersion], T]) -> T:
        with self._changing:
            while True:
                self._builder.check_running()
                with suppress(Outdated):
                    return change(self._current.get(name, CatalogVersion()))
                try:
                    self._catch_up(name)
                except LoadError as error:
                    raise StorageError(error.message) from error

    def _commit(
        self, name: str, old: CatalogVersion, new: CatalogVersion, delta: Delta | None = None
    ) -> None:
        if new.catalog:
            new.catalog.version = new.head.version
        _prepare(old, new)
        if self._archive:
            self._archive.commit(name, old.head, new.head, delta)
        self._current[name] = new

    @contextmanager
    def _snapshot(self, name: str, catalog: Catalog, run: Runner = call) -> Iterator[str]:
        """Writes a new snapshot and yields its name. It is removed on exit unless committed."""
        snapshot = uuid4().hex
        self._builder.check_running()
        try:
            if self._archive:
                run(partial(self._archive.write, name, snapshot, catalog))
            yield snapshot
        finally:
            if self._archive:
                self._archive.storage.discard(name, snapshot)

    def _catch_up(self, name: str) -> None:
        assert self._archive
        old = self._current.get(name, CatalogVersion())
        if (new := self._archive.catch_up(name, old)) is not old:
            _prepare(old, new)
            self._current[name] = new

    def _store_again(self, name: str, current: CatalogVersion) -> None:
        """Stores a catalog rebuilt for a new tokenizer, to spare the next start that work."""
        assert current.catalog
        with self._snapshot(name, current.catalog) as snapshot, self._changing, suppress(Outdated):
            self._commit(
                name, current, CatalogVersion(current.catalog, _starting(snapshot, current.version))
            )

    # Threads

    def _follow(self) -> None:
        pause = _FOLLOW_SECONDS
        while not self._stopped.wait(pause):
            pause = _FOLLOW_SECONDS if self._succeeds(self.refresh, "follow") else _RETRY_SECONDS

    def _merge_or_wait(self, name: str) -> None:
        if not self._succeeds(lambda: self.merge(name), "merge"):
            self._stopped.wait(_RETRY_SECONDS)  # No other merge starts while this thread lives.

    def _succeeds(self, work: Callable[[], None], verb: str) -> bool:
        try:
            work()
        except Exception as error:
            if not self._stopped.is_set():
                is_expected = isinstance(error, LoadError | StorageError | Unavailable | OSError)
                message = "Cannot %s the catalogs, which serve as they were: %s"
                log.error(message, verb, error, exc_info=not is_expected)
            return False
        return True


def _when_idle(work: Callable[[], T]) -> T:
    """Runs `work` on a thread of the lowest priority.

    The engine's kernels use every core, so if one of their threads is preempted, all the others
    wait for it.
    """

    def run() -> T:
        if sys.platform == "linux":  # where priorities are per thread
            with suppress(OSError):  # A sandbox may forbid it.
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return work()

    with ThreadPoolExecutor(1, "hornbeam-merge") as thread:
        return thread.submit(run).result()


def _starting(snapshot: str | None, version: int) -> LogHead:
    return LogHead(snapshot, version, version)


def _prepare(old: CatalogVersion, new: CatalogVersion) -> None:
    """Does now what the first requests for the new version would otherwise wait for."""
    if new.catalog:
        new.catalog.prepare()
        if old.catalog and old.catalog.is_ready_to_rank:
            new.catalog.prepare_to_rank()

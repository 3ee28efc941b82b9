"""The current version of each catalog, and how a new one takes its place.

A change is stored before it is served. It names the `LogHead` that it was made for, so if another
process commits first, the change is made again on top of the new head.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from operator import call
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import uuid4

from ...errors import HornbeamError, LoadError, StorageError, Unavailable
from ..build import Builder
from ..catalog import Catalog
from ..entries.delta import Delta
from .adoption import Adoption, Policy
from .base import LogHead, OtherRelease, Outdated, Role, Storage
from .origin import Origin
from .version import CatalogVersion
from .watcher import Watcher

if TYPE_CHECKING:
    from .archive import Archive

log = logging.getLogger(__name__)

T = TypeVar("T")
Runner = Callable[[Callable[[], Any]], Any]

_RETRY_SECONDS = 5  # after a merge has failed
_QUICK_MERGE = 50_000  # Up to this many entries merge too quickly for a request to notice.
_UNUSED = CatalogVersion()


class VersionStore:
    """Holds each catalog's current version.

    Readers take no lock. Without a storage, catalogs are only in memory.
    """

    def __init__(self, builder: Builder, adoption: Adoption) -> None:
        self._builder, self._stopped, self._adoption = builder, builder.stopped, adoption
        self._archive: Archive | None = None
        self._role: Role = "owner"
        self._policy = Policy()
        self._is_in_charge = True  # of the storage, which it is not before or after its release
        self._current: dict[str, CatalogVersion] = {}
        self._changing = threading.Lock()
        self._merger: threading.Thread | None = None
        self.watcher = Watcher()

    @property
    def is_read_only(self) -> bool:
        return self._role == "follower"

    def get(self, name: str) -> Catalog | None:
        return self._current.get(name, _UNUSED).catalog

    def catalogs(self) -> dict[str, Catalog]:
        return {name: each.catalog for name, each in self.current().items() if each.catalog}

    def current(self) -> dict[str, CatalogVersion]:
        return self._current.copy()

    # Beginning and ending

    def open(self, storage: Storage | None, role: Role = "owner", may_move: bool = False) -> None:
        """Loads what is stored, and the release's files. Nothing is written unless all of that can
        be read. With `may_move`, catalogs of another release are carried over to this one.
        """
        try:
            self._use(storage, role)
            names, errors = storage.names() if storage else ([], [])
            if errors:
                raise errors[0]
            found = {name: self._read(name, _UNUSED) for name in names}
            found = dict.fromkeys(self._adoption.sources, _UNUSED) | found
            self._install(found, replace(self._policy, may_move=may_move))
        except BaseException:
            self.close()
            raise
        if storage:
            if not self.is_read_only:
                storage.sweep()
            self.watcher.start(self._look)

    def prepare_to_succeed(self, old: "VersionStore", began: Mapping[str, CatalogVersion]) -> None:
        """Does the slow part of `succeed`, while `old` still takes changes. `began` is what that
        held when the reload began. Nothing is written.
        """
        self._is_in_charge = False
        self._use(old._archive.storage if old._archive else None, old._role)
        self._adoption.follow(old._builder.vocabulary, began)
        for name, found in self._inherit(began).items():
            new = self._adoption.adopt(name, found, replace(self._policy, may_move=True))
            _prepare(began.get(name, _UNUSED), new)

    def succeed(self, old: "VersionStore", swap: Callable[[], None]) -> None:
        """Takes over from the last release, with every change that it has acknowledged. It calls
        `swap`, and from then on `old` refuses changes.
        """
        with old._changing:
            old._check_running()
            self._is_in_charge = True
            try:
                self._install(self._inherit(old.current()), replace(self._policy, may_move=True))
                swap()
            except BaseException:
                self._is_in_charge = False
                raise
            old._is_in_charge = False
        old.watcher.stop()
        if self._archive:
            self.watcher.start(self._look)

    def close(self) -> None:
        self._stopped.set()
        self.watcher.stop()
        with self._changing:  # A change that is being committed ends first; no other begins.
            if not self._is_in_charge:  # The collector never frees a server's first release.
                self._current = {}
            elif self._archive:
                self._archive.storage.close()

    def refresh(self) -> None:
        """Loads what other processes have written. An unreadable catalog holds up no other."""
        for error in self._look(skip=()).values():
            raise error

    # Changes

    def replace(self, name: str, catalog: Catalog) -> None:
        origin = self._adoption.origin(name)

        def change(old: CatalogVersion) -> None:
            head = _starting(snapshot, old.version + 1)
            self._commit(name, old, CatalogVersion(catalog, head, origin=origin))

        with self._snapshot(name, catalog, origin) as snapshot:
            self._change(name, change)

    def patch(self, name: str, apply: Callable[[], tuple[Catalog, Delta | None]]) -> Catalog:
        """Commits the catalog that `apply` returns, which it may call several times. Without a
        delta, that counts as an upload.
        """

        def change(old: CatalogVersion) -> Catalog:
            (catalog, delta), version = apply(), old.version + 1
            if delta and self._is_intact(name, old):
                head, log = old.head._replace(version=version), (*old.log, delta)
                self._commit(name, old, replace(old, catalog=catalog, head=head, log=log), delta)
            else:
                origin = old.origin if delta else self._adoption.origin(name)
                catalog = self._store(name, old, catalog, version, origin)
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
        start = self._current.get(name, _UNUSED)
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
                self._commit(name, old, replace(old, catalog=catalog, head=head, log=later))

        with self._snapshot(name, merged, start.origin, run) as snapshot:
            self._change(name, change)

    def _change(self, name: str, change: Callable[[CatalogVersion], T]) -> T:
        with self._changing:
            while True:
                self._check_running()
                with suppress(Outdated):
                    return change(self._current.get(name, _UNUSED))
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

    def _store(
        self, name: str, old: CatalogVersion, catalog: Catalog, version: int, origin: Origin
    ) -> Catalog:
        """Commits a whole catalog in the place of `old`."""
        with self._snapshot(name, catalog := catalog.merged(), origin) as snapshot:
            head = _starting(snapshot, version)
            self._commit(name, old, CatalogVersion(catalog, head, origin=origin))
        return catalog

    @contextmanager
    def _snapshot(
        self, name: str, catalog: Catalog, origin: Origin, run: Runner = call
    ) -> Iterator[str]:
        """Writes a new snapshot and yields its name. It is removed on exit unless committed."""
        snapshot = uuid4().hex
        self._check_running()
        try:
            if self._archive:
                run(partial(self._archive.write, name, snapshot, catalog, origin))
            yield snapshot
        finally:
            if self._archive:
                self._archive.storage.discard(name, snapshot)

    def _is_intact(self, name: str, current: CatalogVersion) -> bool:
        """Whether the storage holds this version, so that a patch can be appended to its log."""
        snapshot, archive = current.head.snapshot or "", self._archive
        return current.is_stored and (not archive or archive.storage.is_intact(name, snapshot))

    def _check_running(self) -> None:
        self._builder.check_running()
        if not self._is_in_charge:
            raise Unavailable("A reload has replaced this release.")

    def _merge_or_wait(self, name: str) -> None:
        try:
            self.merge(name)
        except Unavailable:
            return
        except Exception as error:
            message = "Cannot merge the catalog %s, which serves as it was: %s"
            log.error(message, name, error, exc_info=not isinstance(error, HornbeamError))
            self._stopped.wait(_RETRY_SECONDS)  # No other merge starts while this thread lives.

    # What others have made

    def _use(self, storage: Storage | None, role: Role) -> None:
        self._policy = Policy(may_write=role != "follower")
        self._role = role
        if storage:
            from .archive import Archive

            self._archive = Archive(storage, self._builder.vocabulary)
            self._policy = replace(self._policy, where=storage.where)

    def _read(self, name: str, known: CatalogVersion) -> CatalogVersion:
        return self._archive.read(name, known) if self._archive else known

    def _inherit(self, found: Mapping[str, CatalogVersion]) -> dict[str, CatalogVersion]:
        """Returns the last release's versions as this one sees them, and as new as is stored."""
        versions = {name: self._adoption.inherit(each) for name, each in found.items()}
        versions = dict.fromkeys(self._adoption.sources, _UNUSED) | versions
        if self._archive and self._role != "owner":
            for name in {*self._archive.storage.names()[0], *versions}:
                versions[name] = self._read(name, versions.get(name, _UNUSED))
        return versions

    def _install(self, found: dict[str, CatalogVersion], policy: Policy) -> None:
        """Adopts these versions, and stores those that this changes. All are written before any
        is committed, so that a full disk does not leave the storage between two releases.
        """
        self._adoption.check_files()
        while found:
            adopted = {name: self._adoption.adopt(name, found[name], policy) for name in found}
            self._adoption.check_files()
            with ExitStack() as written:
                for name, new in adopted.items():
                    if new.catalog and policy.may_write and new.needs_storing:
                        catalog = new.catalog.merged()
                        snapshot = written.enter_context(self._snapshot(name, catalog, new.origin))
                        head = _starting(snapshot, new.version)
                        adopted[name] = CatalogVersion(catalog, head, origin=new.origin)
                for name, new in adopted.items():
                    try:
                        if new.head != (old := found.pop(name)).head:
                            self._commit(name, old, new)
                    except Outdated:  # A partner came first.
                        found[name] = self._read(name, _UNUSED)
                    else:
                        _prepare(old, new)
                        self._current[name] = new
        self._adoption.finish()

    def _look(self, skip: Container[str]) -> dict[str, HornbeamError]:
        """Compares the storage with what is served. Returns what is amiss, by catalog."""
        assert self._archive
        storage, names = self._archive.storage, set(self.current())
        storage.check()
        errors: dict[str, HornbeamError] = {}
        if self._role != "owner":
            stored, unreadable = storage.names()
            names, errors = names.union(stored), {error.message: error for error in unreadable}
        for name in sorted(name for name in names if name not in skip):
            try:
                if self._role == "owner":
                    self._change(name, partial(self._mend, name))
                else:
                    with self._changing:
                        self._catch_up(name)
            except (LoadError, StorageError) as error:
                errors[name] = error
        return errors

    def _mend(self, name: str, current: CatalogVersion) -> None:
        if current.catalog and current.head.snapshot and not self._is_intact(name, current):
            self._store(name, current, current.catalog, current.version, current.origin)
            log.warning("Catalog %s: its snapshot was damaged, and has been stored again", name)

    def _catch_up(self, name: str) -> None:
        assert self._archive
        old = self._current.get(name, _UNUSED)
        if (new := self._archive.read(name, old)) is old:
            return
        if new.foreign or new.head.snapshot != old.head.snapshot:
            try:
                policy = replace(self._policy, is_loading=False)
                new = self._adoption.adopt(name, new, policy, serving=old.catalog)
            except OtherRelease as error:
                self._archive.refused[name] = new.head.snapshot, error.message
                raise
        _prepare(old, new)
        self._current[name] = new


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

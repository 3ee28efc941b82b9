"""`--catalog-dir`: a subfolder for each catalog, with its snapshot and an SQLite log.

docs/formats.md describes the format.
"""

import hashlib
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

import numpy as np

from ...errors import LoadError, StorageError, quote
from .base import NOTHING, Damaged, LogHead, Outdated, Role, unreadable
from .writer_lock import WriterLock

FORMAT = 1

_LOG, _SNAPSHOT, _CATALOG, _UNFINISHED = "log.sqlite", ".arrows", ".catalog", ".unfinished"
_BUSY_SECONDS = 30  # to wait for another process's transaction
_ABANDONED_SECONDS = 3600  # No partner is still writing a file that is this old.
_TABLES = f"""
    PRAGMA auto_vacuum = FULL;
    PRAGMA user_version = {FORMAT};
    CREATE TABLE head (name TEXT NOT NULL, snapshot TEXT, base INT NOT NULL, version INT NOT NULL);
    CREATE TABLE patches (version INTEGER PRIMARY KEY, patch BLOB NOT NULL);
"""


class Folder:
    def __init__(self, path: str | os.PathLike[str], role: Role) -> None:
        self._path, self._role = Path(path).expanduser().absolute(), role
        self._names: dict[Path, str] = {}  # of the subfolders that have been seen
        self._stamps: dict[str, tuple[int, int]] = {}  # each known snapshot's size and time
        self._lock: WriterLock | None = None
        try:
            if role == "follower":
                os.scandir(self._path).close()
            else:
                if not self._path.is_dir():
                    self._path.mkdir(parents=True, exist_ok=True)
                    _sync(self._path.parent)
                self._lock = WriterLock(self._path, is_shared=role == "partner")
        except BlockingIOError:
            raise LoadError(
                f"Another server writes to the --catalog-dir {self._path}. Stop that one, or "
                "follow it with --catalog-dir-read-only."
            ) from None
        except OSError as error:
            message = f"Cannot use {self._path} as --catalog-dir: {error.strerror}."
            raise LoadError(message) from error

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def where(self, name: str) -> str:
        return str(self._folder(name))

    def check(self) -> None:
        is_whole = all(map(Path.exists, list(self._names)))
        if self._lock and not self._lock.is_held(may_take_again=is_whole):
            raise StorageError(
                f"The --catalog-dir {self._path} is no longer the folder that this server opened, "
                "as when a mount is lost. The catalogs serve as they were. Put the folder back."
            )

    # Reading

    def names(self) -> tuple[list[str], list[LoadError]]:
        """An empty subfolder is passed over, since it holds nothing that could be lost."""
        names, errors = [], []
        for folder in sorted(path for path in self._path.iterdir() if path.suffix == _CATALOG):
            try:
                if folder in self._names or (folder.is_dir() and any(folder.iterdir())):
                    names.append(self._names.get(folder) or self._read_name(folder))
            except (Damaged, OSError) as error:
                errors.append(unreadable(folder.stem.rpartition("-")[0], str(folder), error))
        return names, errors

    def read_log(self, name: str, known: LogHead) -> tuple[LogHead, list[bytes]]:
        if not (folder := self._folder(name)).exists():
            return NOTHING, []
        with self._reading(folder) as log:
            head = _head(log)
            first = head.first_patch_after(known)
            query = "SELECT version, CAST(patch AS BLOB) FROM patches WHERE version >= ? ORDER BY 1"
            patches = dict(log.execute(query, [first]).fetchall())
        if len(patches) != head.version + 1 - first or max(patches, default=0) > head.version:
            raise Damaged(f"{_LOG} lacks some of the patches up to version {head.version}")
        return head, list(patches.values())

    def read_snapshot(self, name: str, snapshot: str) -> memoryview:
        path = self._snapshot(name, snapshot)
        try:
            self._stamps[snapshot] = _stamp(path)
            # It is copied. A mapped file would change under the searches, or kill the process.
            return np.fromfile(path, np.uint8).data
        except FileNotFoundError:
            if self._current(name).snapshot != snapshot:
                raise Outdated from None
            raise Damaged(f"{path.name} is missing") from None

    def is_intact(self, name: str, snapshot: str) -> bool:
        try:
            return _stamp(self._snapshot(name, snapshot)) == self._stamps.get(snapshot)
        except OSError:
            return False

    # Writing

    def write_snapshot(self, name: str, snapshot: str, write: Callable[[BinaryIO], None]) -> None:
        with self._writing(name):
            with (path := self._snapshot(name, snapshot)).open("xb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
            _sync(self._folder(name))
            self._stamps[snapshot] = _stamp(path)

    def commit(self, name: str, old: LogHead, new: LogHead, patch: bytes | None) -> None:
        with self._writing(name), self._connect(self._folder(name)) as log:
            log.execute("BEGIN IMMEDIATE")
            if _head(log) != old:
                raise Outdated
            log.execute("UPDATE head SET snapshot = ?, base = ?, version = ?", new)
            log.execute("DELETE FROM patches WHERE version <= ?", [new.base])
            if patch is not None:
                log.execute("INSERT INTO patches VALUES (?, ?)", [new.version, patch])
            log.execute("COMMIT")

    def discard(self, name: str, snapshot: str) -> None:
        with suppress(OSError, Damaged):  # What is left is swept away at the next start.
            if self._current(name).snapshot != snapshot:
                self._stamps.pop(snapshot, None)
                self._snapshot(name, snapshot).unlink()

    def sweep(self) -> None:
        before = time.time() - _ABANDONED_SECONDS
        found = [*self._path.glob(f"*{_UNFINISHED}"), *self._path.glob(f"*{_CATALOG}/*{_SNAPSHOT}")]
        for path in found:
            with suppress(OSError):
                if self._role != "owner" and path.stat().st_mtime > before:
                    continue
                if path.suffix == _UNFINISHED:
                    shutil.rmtree(path)
                elif path.parent in self._names:
                    self.discard(self._names[path.parent], path.stem)

    def _folder(self, name: str) -> Path:
        """Returns a catalog's subfolder.

        Its name includes a digest, since file systems limit a name's length and may ignore its
        case.
        """
        readable = name.encode()[:200].decode(errors="ignore")
        return self._path / f"{readable}-{_digest(name)}{_CATALOG}"

    def _snapshot(self, name: str, snapshot: str) -> Path:
        if not snapshot.isalnum():
            raise Damaged(f"{_LOG} names the snapshot {quote(snapshot)}")
        return self._folder(name) / f"{snapshot}{_SNAPSHOT}"

    def _current(self, name: str) -> LogHead:
        with self._reading(self._folder(name)) as log:
            return _head(log)

    def _read_name(self, folder: Path) -> str:
        with self._reading(folder) as log:
            if (verdict := log.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise Damaged(f"{_LOG}: {quote(verdict)}")
            [name] = log.execute("SELECT name FROM head").fetchone() or [None]
        if type(name) is not str or not folder.stem.endswith(_digest(name)):
            raise Damaged(f"{_LOG} is that of {quote(name)}")
        self._names[folder] = name
        return name

    def _create(self, name: str) -> None:
        """Creates a catalog's subfolder and log atomically, so one without a log is damaged."""
        draft = self._path / f"{uuid4().hex}{_UNFINISHED}"
        draft.mkdir()
        try:
            with closing(sqlite3.connect(draft / _LOG)) as log, log:
                log.executescript(_TABLES)
                log.execute("INSERT INTO head VALUES (?, ?, ?, ?)", [name, *NOTHING])
            _sync(draft)
            try:
                draft.rename(self._folder(name))
            except OSError:
                if not self._folder(name).exists():  # If it exists, a partner created it first.
                    raise
            _sync(self._path)
            self._names[self._folder(name)] = name
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _connect(self, folder: Path) -> "closing[sqlite3.Connection]":
        """Opens the SQLite log with a rollback journal, as WAL does not work across machines."""
        uri = f"{(folder / _LOG).as_uri()}?mode={'ro' if self._role == 'follower' else 'rw'}"
        log = sqlite3.connect(uri, _BUSY_SECONDS, isolation_level=None, uri=True)
        try:
            if (found := log.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
                raise Damaged(f"it has format {found}, and this Hornbeam reads format {FORMAT}")
            log.execute("PRAGMA synchronous = EXTRA")
        except BaseException:
            log.close()
            raise
        return closing(log)

    @contextmanager
    def _reading(self, folder: Path) -> Iterator[sqlite3.Connection]:
        try:
            with self._connect(folder) as log:
                log.execute("BEGIN")
                yield log
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorname", "") == "SQLITE_READONLY_ROLLBACK":
                raise Damaged("its writer stopped during a change; start that first") from error
            raise Damaged(f"{_LOG}: {error}") from error

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        self.check()
        try:
            if not (folder := self._folder(name)).exists():
                if folder in self._names:
                    raise Damaged(f"its subfolder {folder.name} is gone")
                self._create(name)
            yield
        except (OSError, sqlite3.Error, Damaged) as error:
            cause = getattr(error, "strerror", None) or error
            raise StorageError(
                f"The change to {quote(name)} could not be written to --catalog-dir: {cause}. "
                "The catalog serves as it was."
            ) from error


def _head(log: sqlite3.Connection) -> LogHead:
    match log.execute("SELECT snapshot, base, version FROM head").fetchall():
        case [(str() | None as snapshot, int(base), int(version))] if 0 <= base <= version:
            return LogHead(snapshot, base, version)
    raise Damaged(f"{_LOG} has no valid head")


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:16]


def _sync(folder: Path) -> None:
    """Fsyncs a folder, which makes the names of its files durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

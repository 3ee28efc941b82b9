"""Storage for the catalogs of Ray replicas that share no folder: in memory, in every process.

One deployment, the ledger, decides the order of changes. Each replica keeps a copy of all that the
ledger holds, and gives it back to a ledger that has restarted, so any of them may die.
"""

import io
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from ..engine.catalog.storage.base import NOTHING, LogHead, Outdated
from ..engine.errors import LoadError, Unavailable

_TIMEOUT = 60  # seconds


@dataclass(frozen=True)
class LedgerEntry:
    """A catalog's snapshot and patches, or only the part of them that another process lacks."""

    head: LogHead = NOTHING
    snapshot: bytearray | None = field(default=None, repr=False)
    patches: tuple[bytes, ...] = field(default=(), repr=False)  # up to the head's version

    def since(self, known: LogHead) -> "LedgerEntry":
        lacking = self.head.version + 1 - self.head.first_patch_after(known)
        snapshot = None if self.head.continues(known) else self.snapshot
        return LedgerEntry(self.head, snapshot, self.patches[len(self.patches) - lacking :])

    def updated(self, news: "LedgerEntry") -> "LedgerEntry":
        head, patches = news.head, self.patches + news.patches
        snapshot = self.snapshot if head.snapshot == self.head.snapshot else news.snapshot
        return LedgerEntry(head, snapshot, patches[len(patches) - (head.version - head.base) :])


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[str, LedgerEntry] = {}

    async def heads(self) -> dict[str, LogHead]:
        return {name: entry.head for name, entry in self._entries.items()}

    async def read(self, name: str, known: LogHead) -> LedgerEntry:
        return self._entries.get(name, LedgerEntry()).since(known)

    async def commit(self, name: str, old: LogHead, news: LedgerEntry) -> bool:
        entry = self._entries.get(name, LedgerEntry())
        if entry.head == old:
            self._entries[name] = entry.updated(news)
        return entry.head == old


class LedgerStorage:
    """A `Storage` over a replica's copy of the ledger. `ledger` is the deployment's Ray handle."""

    def __init__(self, ledger: Any) -> None:
        self._ledger = ledger
        self._entries: dict[str, LedgerEntry] = {}
        self._written: dict[str, bytearray] = {}  # snapshots that are not committed yet
        self._lock = threading.Lock()

    def check(self) -> None:
        pass

    def names(self) -> tuple[list[str], list[LoadError]]:
        self._synchronize()
        return list(self._entries), []

    def where(self, name: str) -> str:
        return "the ledger"

    def read_log(self, name: str, known: LogHead) -> tuple[LogHead, list[bytes]]:
        news = self._entries.get(name, LedgerEntry()).since(known)
        return news.head, list(news.patches)

    def read_snapshot(self, name: str, snapshot: str) -> memoryview:
        entry = self._entries[name]
        if entry.snapshot is None or entry.head.snapshot != snapshot:
            raise Outdated
        return memoryview(entry.snapshot)

    def is_intact(self, name: str, snapshot: str) -> bool:
        return True

    def write_snapshot(self, name: str, snapshot: str, write: Callable[[BinaryIO], None]) -> None:
        write(file := io.BytesIO())
        self._written[snapshot] = bytearray(file.getbuffer())

    def commit(self, name: str, old: LogHead, new: LogHead, patch: bytes | None) -> None:
        news = LedgerEntry(
            new, self._written.get(new.snapshot or ""), () if patch is None else (patch,)
        )
        with self._lock:
            entry = self._entries.get(name, LedgerEntry())
            if entry.head == old and self._ask("commit", name, old, news):
                self._entries[name] = entry.updated(news)
                return
        self._synchronize()
        raise Outdated

    def discard(self, name: str, snapshot: str) -> None:
        self._written.pop(snapshot, None)

    def sweep(self) -> None:
        pass

    def close(self) -> None:
        pass

    def _synchronize(self) -> None:
        """Copies each `LedgerEntry` to whichever side, ledger or replica, has the older one."""
        with self._lock:
            heads: dict[str, LogHead] = self._ask("heads")
            for name in {*heads, *self._entries}:
                own, theirs = self._entries.get(name, LedgerEntry()), heads.get(name, NOTHING)
                if _age(own.head) > _age(theirs):
                    self._ask("commit", name, theirs, own.since(theirs))
                elif own.head != theirs:
                    news: LedgerEntry = self._ask("read", name, own.head)
                    if _age(news.head) >= _age(own.head):  # Older news means a restarted ledger.
                        self._entries[name] = own.updated(news)

    def _ask(self, method: str, *arguments: object) -> Any:
        try:
            return getattr(self._ledger, method).remote(*arguments).result(timeout_s=_TIMEOUT)
        except Exception as error:
            cause = type(error).__name__
            raise Unavailable(f"The ledger of catalogs is out of reach ({cause}).") from error


def _age(head: LogHead) -> tuple[int, int]:
    """Returns a sort key, greater for newer heads. A merge raises the base but not the version."""
    return head.version, head.base

"""Where catalogs are kept: for each name, a snapshot and the patches made since, all as bytes."""

from collections.abc import Callable
from typing import BinaryIO, Literal, NamedTuple, Protocol

from ...errors import LoadError, quote

# An owner is the only writer, a partner is one of several cooperating writers, a follower reads.
Role = Literal["owner", "partner", "follower"]


class LogHead(NamedTuple):
    """What is stored under a name. There is one patch for each version after `base`."""

    snapshot: str | None  # None if the catalog has been deleted
    base: int  # the snapshot's version
    version: int

    def first_patch_after(self, known: "LogHead") -> int:
        """Returns the version of the first patch that a reader at `known` still lacks."""
        return 1 + max(self.base, known.version if self.continues(known) else 0)

    def continues(self, known: "LogHead") -> bool:
        return self.snapshot == known.snapshot and self.version >= known.version


NOTHING = LogHead(None, 0, 0)  # the head of a name that has never been used


class Outdated(Exception):
    """Another process has changed the catalog. Read it again, and then try again."""


class OtherRelease(LoadError):
    """A stored catalog belongs to another release than this server's."""


class Damaged(Exception):
    """What is stored cannot be read. The message says why."""


def unreadable(name: str, where: str, cause: Exception) -> LoadError:
    return LoadError(
        f"The stored catalog {quote(name)} cannot be read: {str(cause).removesuffix('.')}. It has "
        f"been left as it is, in {where}. Move that away to start without it."
    )


class Storage(Protocol):
    """A thread-safe store. Several processes may write to it: `commit` is a compare-and-swap."""

    def check(self) -> None:
        """Raises `StorageError` if this writer can no longer store a change."""

    def names(self) -> tuple[list[str], list[LoadError]]:
        """Also returns an error for each catalog whose name cannot be read."""

    def where(self, name: str) -> str:
        """Returns the catalog's location, for error messages."""

    def read_log(self, name: str, known: LogHead) -> tuple[LogHead, list[bytes]]:
        """Returns the head, and the patches from `head.first_patch_after(known)` on."""

    def read_snapshot(self, name: str, snapshot: str) -> memoryview:
        """Returns a snapshot's bytes, which the caller must not change.

        The view must be writable even so, or numba would recompile its kernels for read-only
        arrays.
        """

    def is_intact(self, name: str, snapshot: str) -> bool:
        """Whether a snapshot is still as this process has read or written it."""

    def write_snapshot(self, name: str, snapshot: str, write: Callable[[BinaryIO], None]) -> None:
        """Stores a snapshot. It has no effect until a committed head names it."""

    def commit(self, name: str, old: LogHead, new: LogHead, patch: bytes | None) -> None:
        """Replaces the head atomically and durably. Raises `Outdated` unless the head is `old`.

        `patch` is logged as version `new.version`. The patches up to `new.base` are dropped.
        """

    def discard(self, name: str, snapshot: str) -> None:
        """Removes a snapshot, unless the head names it."""

    def sweep(self) -> None:
        """Removes what a writer left unfinished when it was killed."""

    def close(self) -> None: ...

"""Where catalogs are kept: for each name, a snapshot and the patches made since, all as bytes."""

from collections.abc import Callable
from typing import BinaryIO, Literal, NamedTuple, Protocol

from ...errors import LoadError, quote

# The only writer, one of several that know of each other, or a reader.
Role = Literal["owner", "partner", "follower"]


class LogHead(NamedTuple):
    """What is stored under a name. There is one patch for each version after `base`."""

    snapshot: str | None  # None if the catalog has been deleted
    base: int  # the snapshot's version
    version: int

    def first_patch_after(self, known: "LogHead") -> int:
        """The version of the first patch that a reader lacks, if it has got as far as `known`."""
        return 1 + max(self.base, known.version if self.continues(known) else 0)

    def continues(self, known: "LogHead") -> bool:
        return self.snapshot == known.snapshot and self.version >= known.version


NOTHING = LogHead(None, 0, 0)  # under a name that has never been used


class Outdated(Exception):
    """Another process has changed the catalog. Read it again, and then try again."""


class Damaged(Exception):
    """What is stored cannot be read. The message says why."""


def unreadable(name: str, where: str, cause: Exception) -> LoadError:
    return LoadError(
        f"The stored catalog {quote(name)} cannot be read: {str(cause).removesuffix('.')}. It has "
        f"been left as it is, in {where}. Move that away to start without it."
    )


class Storage(Protocol):
    """Safe to use from any thread. Several processes may write to one, as `commit` compares."""

    def names(self) -> list[str]: ...

    def where(self, name: str) -> str:
        """For messages."""

    def read_log(self, name: str, known: LogHead) -> tuple[LogHead, list[bytes]]:
        """The head, and the patches from `head.first_patch_after(known)` on."""

    def read_snapshot(self, name: str, snapshot: str) -> memoryview:
        """It is writable, though nothing may be written: numba compiles again for other memory."""

    def write_snapshot(self, name: str, snapshot: str, write: Callable[[BinaryIO], None]) -> None:
        """It counts for nothing until a head names it."""

    def commit(self, name: str, old: LogHead, new: LogHead, patch: bytes | None) -> None:
        """All or nothing, and durable when it returns. Raises `Outdated` unless the head is `old`.

        `patch` makes `new.version`. The patches up to `new.base` are dropped.
        """

    def discard(self, name: str, snapshot: str) -> None:
        """Removes a snapshot, unless the head names it."""

    def close(self) -> None: ...

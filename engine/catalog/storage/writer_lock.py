"""The lock of a `--catalog-dir`. It also tells its writer when the folder has been replaced."""

import fcntl
import os
import threading
from contextlib import suppress
from pathlib import Path


class WriterLock:
    """The kernel releases it when the process ends, even by a crash.

    The lock on a file holds across machines. The one on the folder itself needs no write, so it can
    keep other writers of this machine out of the empty folder that a lost mount leaves.
    """

    def __init__(self, folder: Path, is_shared: bool) -> None:
        """Raises `BlockingIOError` if another writer has it."""
        self._folder, self._file = folder, folder / "writer.lock"
        self._kind = (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB
        self._held: dict[Path, int] = {}
        self._mutex, self._is_closed = threading.Lock(), False
        try:
            self._take(self._folder, os.O_RDONLY)
            self._take(self._file, os.O_RDWR | os.O_CREAT)
        except OSError:
            self.close()
            raise

    def is_held(self, may_take_again: bool) -> bool:
        """Whether the folder is the one that was locked, or has now been locked in its place."""
        with self._mutex, suppress(OSError):
            if not self._is_closed:
                self._take(self._folder, os.O_RDONLY)
                if may_take_again:
                    self._take(self._file, os.O_RDWR)
                return self._holds(self._file)
        return False

    def close(self) -> None:
        with self._mutex:
            self._is_closed = True
            while self._held:
                os.close(self._held.popitem()[1])

    def _holds(self, path: Path) -> bool:
        try:
            return path in self._held and os.path.samestat(os.fstat(self._held[path]), path.stat())
        except OSError:
            return False

    def _take(self, path: Path, flags: int) -> None:
        if self._holds(path):
            return
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, self._kind)
        except OSError as error:
            # Some network file systems cannot lock a folder.
            if path == self._file or isinstance(error, BlockingIOError):
                os.close(descriptor)
                raise
        if path in self._held:
            os.close(self._held[path])
        self._held[path] = descriptor

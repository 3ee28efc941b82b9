"""The thread that keeps looking at a storage, and knows how long something has been amiss."""

import logging
import threading
import time
from collections.abc import Callable, Container, Mapping

from ...errors import HornbeamError

log = logging.getLogger(__name__)

_SECONDS = 0.5  # between two looks
_LOOKS_PER_RETRY = 10  # A catalog that has failed may be slow to read, so it is tried less often.

# It returns what is amiss by name, and leaves out the catalogs whose names it is given.
Look = Callable[[Container[str]], Mapping[str, Exception]]


class Watcher:
    def __init__(self) -> None:
        self._stopped = threading.Event()
        self._was_well: float | None = None
        self._thread: threading.Thread | None = None

    @property
    def stale_seconds(self) -> float:
        """The time since a look last found nothing amiss. It also grows while a look hangs."""
        return 0.0 if self._was_well is None else time.monotonic() - self._was_well

    def start(self, look: Look) -> None:
        """Only the thread holds `look`, so its owner can be freed as soon as that has ended."""
        self._was_well = time.monotonic()
        self._thread = threading.Thread(None, self._run, "hornbeam-watch", [look], daemon=True)
        self._thread.start()

    def stop(self, wait: bool = False) -> None:
        self._stopped.set()
        if wait and self._thread:
            self._thread.join()

    def _run(self, look: Look) -> None:
        known: dict[str, str] = {}
        looks = 0
        while not self._stopped.wait(_SECONDS):
            skipped = known if (looks := looks + 1) % _LOOKS_PER_RETRY else {}
            try:
                errors = look(skipped)
            except Exception as error:
                errors = {"": error}
            for name, each in errors.items():
                if known.get(name) != str(each) and not self._stopped.is_set():
                    trace = None if isinstance(each, HornbeamError | OSError) else each
                    log.error("The catalogs serve as they were. %s", each, exc_info=trace)
            known = skipped | {name: str(each) for name, each in errors.items()}
            if not known:
                self._was_well = time.monotonic()

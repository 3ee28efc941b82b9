"""The thread that keeps looking at a storage, and knows how long something has been amiss."""

import logging
import threading
import time
from collections.abc import Callable, Container, Mapping

from ...errors import HornbeamError

log = logging.getLogger(__name__)

_SECONDS = 0.5  # between two looks
_LOOKS_PER_RETRY = 10  # A catalog that has failed may be slow to read, so it is tried less often.


class Watcher:
    def __init__(self, look: Callable[[Container[str]], Mapping[str, Exception]]) -> None:
        """`look(skip)` returns what is amiss by name, and leaves out the catalogs in `skip`."""
        self._look, self._stopped = look, threading.Event()
        self._was_well: float | None = None
        self._thread = threading.Thread(target=self._run, name="hornbeam-watch", daemon=True)

    @property
    def stale_seconds(self) -> float:
        """The time since a look last found nothing amiss. It also grows while a look hangs."""
        return 0.0 if self._was_well is None else time.monotonic() - self._was_well

    def start(self) -> None:
        self._was_well = time.monotonic()
        self._thread.start()

    def stop(self, wait: bool = False) -> None:
        self._stopped.set()
        if wait and self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        known: dict[str, str] = {}
        looks = 0
        while not self._stopped.wait(_SECONDS):
            skipped = known if (looks := looks + 1) % _LOOKS_PER_RETRY else {}
            try:
                errors = self._look(skipped)
            except Exception as error:
                errors = {"": error}
            for name, each in errors.items():
                if known.get(name) != str(each) and not self._stopped.is_set():
                    trace = None if isinstance(each, HornbeamError | OSError) else each
                    log.error("The catalogs serve as they were. %s", each, exc_info=trace)
            known = skipped | {name: str(each) for name, each in errors.items()}
            if not known:
                self._was_well = time.monotonic()

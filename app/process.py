"""The `hornbeam serve` process: listen at once, load meanwhile, reload or drain on a signal."""

import asyncio
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from types import FrameType

import psutil
import uvicorn

from ..engine.errors import HornbeamError, LoadError
from ..engine.kernels.host import give_back_memory, limit_heaps
from .logs import log_as_json
from .server import create_app
from .service import Service
from .settings import Settings

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE_SECONDS = 3  # time to send errors to the requests that outlast the drain
_GROWTH_BYTES = 64 << 20  # Once resident memory grows this much, the server tries to free some.


def serve(settings: Settings) -> None:
    """Runs the server until it has drained. Raises `LoadError` if it cannot start."""
    settings.require_key_if_public(settings.host)
    prepare_process(settings)
    with _listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        log.info("Loading %s", settings.model, extra={"fields": {"url": url}})
        server = _Server(Service(settings))
        signal.signal(signal.SIGHUP, server.handle_hang_up)
        threading.Thread(target=server.load, args=[url], daemon=True).start()
        server.run([listener])
    if server.load_error:
        raise server.load_error
    server.closing.join(_SHUTDOWN_GRACE_SECONDS)
    if server.is_lost or server.cut_off_requests or server.service.reloading.locked():
        logging.shutdown()
        os._exit(server.is_lost)  # Python would wait for threads that cannot be stopped.


def prepare_process(settings: Settings) -> None:
    """Sets what holds for all of a serving process, be it this one or a replica under Ray."""
    log_as_json(settings.log_level)
    # The engine's thread retakes the GIL after each kernel, and by default waits 5 ms for it.
    sys.setswitchinterval(0.0002)
    limit_heaps()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise LoadError(f"Cannot listen on {host} port {port}: {error.strerror}.") from error
    # Connections inherit this. Without it a response's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """Goes on answering while it drains, so that a balancer sees `/ready` turn off."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            ws="none",
            timeout_keep_alive=75,  # longer than a balancer's, which should close first
            timeout_graceful_shutdown=_SHUTDOWN_GRACE_SECONDS,
        )
        super().__init__(config)
        self.service = service
        self.load_error: BaseException | None = None
        self.closing = threading.Thread(target=service.close, daemon=True)  # A step may hang.
        self.cut_off_requests = self.is_lost = self._should_reload = False
        self._deadline = 0.0
        self._tidy_bytes = 0  # the lowest resident size since loading or the last `_tidy`
        self._was_busy = False  # Requests were open at the last cleanup, so more may be free now.

    def load(self, url: str) -> None:
        try:
            self.service.load()
        except BaseException as error:
            self.load_error = error
        else:
            gc.freeze()  # A full collection would walk the model and its tokenizer, and stall.
            gc.set_threshold(20_000)  # Most of a request's objects are then gone before a sweep.
            self._tidy_bytes = _resident_bytes()
            log.info("Ready at %s", url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Starts the drain. A second signal ends it at once."""
        patience = 0 if self.service.draining else self.service.settings.drain_timeout
        self._deadline = time.monotonic() + patience
        self.service.draining = True

    def handle_hang_up(self, sig: int, frame: FrameType | None) -> None:
        """Asks for a reload. It waits for the first load, and for a reload that is under way."""
        self._should_reload = True

    def _reload(self) -> None:
        with suppress(HornbeamError):  # The log has the reason.
            self.service.reload()

    async def on_tick(self, counter: int) -> bool:
        service = self.service
        if self._should_reload and service.releases.current and not service.reloading.locked():
            self._should_reload = False
            threading.Thread(target=self._reload, daemon=True).start()
        if not service.draining and (failure := service.failure()):
            log.error("The server exits, so that it can be started again. %s", failure)
            self.is_lost = service.draining = True
            self._deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
        if service.draining and (not service.open_requests or time.monotonic() > self._deadline):
            log.info("Stopping with %d requests open", service.open_requests)
            self.cut_off_requests = service.open_requests > 0
            service.stop_requests()
            self.closing.start()
            return True
        if counter % 5 == 0 and self._tidy_bytes:
            await self._tidy(is_idle=not service.open_requests)
        return self.load_error is not None or await super().on_tick(counter)

    async def _tidy(self, is_idle: bool) -> None:
        """Returns freed memory to the OS. The allocator would keep what large requests freed."""
        resident = _resident_bytes()
        if resident > self._tidy_bytes + _GROWTH_BYTES or (is_idle and self._was_busy):
            gc.collect()
            await asyncio.to_thread(give_back_memory)
            self._tidy_bytes, self._was_busy = _resident_bytes(), not is_idle
        else:
            self._tidy_bytes = min(self._tidy_bytes, resident)


def _resident_bytes() -> int:
    resident: int = psutil.Process().memory_info().rss
    return resident

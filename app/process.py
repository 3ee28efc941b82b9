"""The `hornbeam serve` process: listen at once, load meanwhile, drain on a signal."""

import asyncio
import gc
import logging
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import FrameType

import uvicorn

from ..engine.errors import LoadError
from .logs import log_as_json
from .server import create_app
from .service import Service
from .settings import Settings

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 3  # for the errors of requests that outlast the drain to reach their clients
_THREADS = 32  # so that a few slow grammars or catalogs cannot hold up other requests' results


def serve(settings: Settings) -> None:
    """Returns after a drain. Raises `LoadError` if the server cannot start."""
    log_as_json(settings.log_level)
    # The engine's thread retakes the GIL after each kernel, and by default waits 5 ms for it.
    sys.setswitchinterval(0.0002)
    with _listen(settings.host, settings.port) as listener:
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"http://{host}:{listener.getsockname()[1]}"
        log.info("Loading %s", settings.model, extra={"fields": {"url": url}})
        server = _Server(Service(settings))
        threading.Thread(target=server.load, args=[url], daemon=True).start()
        server.run([listener])
    gc.unfreeze()  # Else Triton, if it is installed, reports leaks at exit.
    if server.load_error:
        raise server.load_error
    server.closing.join(_LAST_WORDS_SECONDS)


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
            timeout_graceful_shutdown=_LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self.service = service
        self.load_error: BaseException | None = None
        self.closing = threading.Thread(target=service.close, daemon=True)  # A step may hang.
        self._deadline = 0.0

    def load(self, url: str) -> None:
        try:
            self.service.load()
        except BaseException as error:
            self.load_error = error
        else:
            gc.freeze()  # A full collection would walk all of torch and transformers, and stall.
            log.info("Ready at %s", url)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        await super().startup(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal ends the drain."""
        patience = 0 if self.service.draining else self.service.settings.drain_timeout
        self._deadline = time.monotonic() + patience
        self.service.draining = True

    async def on_tick(self, counter: int) -> bool:
        service = self.service
        if service.draining and (not service.open_requests or time.monotonic() > self._deadline):
            log.info("Stopping with %d requests open", service.open_requests)
            self.closing.start()
            return True
        return self.load_error is not None or await super().on_tick(counter)

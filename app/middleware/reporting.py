"""Gives each request an id, turns its exceptions into responses, then logs and counts it."""

import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import uuid4

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...engine.errors import HornbeamError
from ..errors import error_json, status_of
from ..logs import request_id
from ..service import Service
from ..wire.body import ERROR_EVENT, event

log = logging.getLogger(__name__)

HUNG_UP = 499  # nginx's status for a client that left before the answer
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_PROBES = ("/health", "/ready", "/metrics")
_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


@dataclass
class _Reply:
    """A `send` that adds the request's id and remembers the status."""

    send: Send
    id: str
    status: int | None = None
    headers: Sequence[tuple[bytes, bytes]] = ()

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status, self.headers = message["status"], message["headers"]
            message["headers"] = [*message["headers"], (b"x-request-id", self.id.encode())]
        await self.send(message)

    @property
    def is_stream(self) -> bool:
        return dict(self.headers).get(b"content-type", b"").startswith(b"text/event-stream")


@dataclass
class Reporting:
    app: ASGIApp
    service: Service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given = Headers(scope=scope).get("x-request-id", "")
        reply = _Reply(send, given if _REQUEST_ID.fullmatch(given) else uuid4().hex)
        request_id.set(reply.id)
        began, code = time.monotonic(), None
        self.service.open_requests += 1
        try:
            await self.app(scope, receive, reply)
        except Exception as raised:
            error = _as_error(raised)
            code = error.code
            await _send_error(error, scope, receive, reply)
        finally:
            self.service.open_requests -= 1
            self._record(scope, reply.status or HUNG_UP, code, time.monotonic() - began)
        return None

    def _record(self, scope: Scope, status: int, code: str | None, seconds: float) -> None:
        probe = scope["path"] in _PROBES
        if not probe:
            self.service.metrics.responses.labels(status).inc()
            if code:
                self.service.metrics.errors.labels(code).inc()
        # An error's message may quote the prompt, so only its code is logged.
        fields = {"method": scope["method"], "path": scope["path"][:200], "status": status}
        fields |= {"code": code, "seconds": round(seconds, 4)}
        log.log(logging.DEBUG if probe else logging.INFO, "request", extra={"fields": fields})


def _as_error(raised: Exception) -> HornbeamError:
    if isinstance(raised, HornbeamError):
        return raised
    log.error("Unexpected error", exc_info=raised)
    return HornbeamError("Internal error. The server's log has the cause, under X-Request-ID.")


async def _send_error(error: HornbeamError, scope: Scope, receive: Receive, reply: _Reply) -> None:
    if reply.status is None:
        status = status_of(error)
        response = JSONResponse(error_json(error), status, _ERROR_HEADERS.get(status))
        await response(scope, receive, reply)
    elif reply.is_stream:  # Any other response that fails halfway is left unfinished.
        data = scope.get(ERROR_EVENT, dict)(error_json(error))
        await reply({"type": "http.response.body", "body": event(data)})

"""Reads a body of bounded size, then runs the route until it ends or the client disconnects."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...engine.errors import InvalidRequest, Unavailable
from ..bodies import SMALL_BODY, Arrival, BodyMemory, parsed_size
from ..errors import BodyTooLarge
from ..service import Service
from .keys import changes_catalog

# A large body holds memory that others may be waiting for, so it must not stall.
STALL_SECONDS = 60.0
_LEAST_BYTES_A_SECOND = 16 << 10


@dataclass
class Connection:
    app: ASGIApp
    service: Service
    memory: BodyMemory = field(default_factory=BodyMemory)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        arrival = scope["hornbeam.arrival"] = Arrival()
        task, is_upload = asyncio.current_task(), changes_catalog(scope)
        assert task
        self.service.tasks.add(task)
        try:
            replay: asyncio.Queue[Message] = asyncio.Queue()
            replay.put_nowait(await self._read_body(Request(scope, receive), arrival, is_upload))
            route = asyncio.ensure_future(self.app(scope, replay.get, send))
            # After the body, the only message left to come is the disconnect.
            hang_up = asyncio.ensure_future(receive())
            if not is_upload:  # A cancelled upload's thread would run on, its memory uncounted.
                hang_up.add_done_callback(lambda _: route.cancel())
            try:
                await asyncio.wait([route])
            finally:
                hang_up.cancel()
                route.cancel()
            if not route.cancelled():
                route.result()
        except ClientDisconnect:
            return
        except asyncio.CancelledError:
            if task in self.service.tasks:  # It was not `Service.stop_requests` that cancelled it.
                raise
            task.uncancel()
            raise Unavailable("The server is shutting down.") from None
        finally:
            self.service.tasks.discard(task)
            arrival.release()

    async def _read_body(self, request: Request, arrival: Arrival, is_upload: bool) -> Message:
        flag, limit = "--max-body-bytes", self.service.settings.max_body_bytes
        if is_upload:
            flag, limit = "--max-upload-bytes", self.service.settings.max_upload_bytes
        body, chunks = bytearray(), request.stream()
        if (declared := int(request.headers.get("content-length", 0))) <= limit:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    break
                if len(body) > SMALL_BODY:
                    await self._admit(arrival, declared or limit, is_upload)
                    await _read_rest(chunks, body, limit)
                    break
        if max(declared, len(body)) > limit:
            raise BodyTooLarge(f"The body is larger than the {limit} bytes of {flag}.")
        if arrival.lease:
            arrival.lease.shrink(parsed_size(body))
        return {"type": "http.request", "body": bytes(body)}

    async def _admit(self, arrival: Arrival, size: int, is_upload: bool) -> None:
        """Reserves memory for a large body. The rest of the body stays unread during the wait."""
        if is_upload:
            arrival.lease = await self.memory.reserve(size, is_upload)
            return
        arrival.join_queue(self.service.engine.admission)
        async with self.service.time_limit(arrival.time):
            arrival.lease = await self.memory.reserve(size, is_upload)


async def _read_rest(chunks: AsyncIterator[bytes], body: bytearray, limit: int) -> None:
    """Reads the rest into `body`, stopping once it exceeds the limit. Raises if it stalls."""
    first_deadline = asyncio.get_running_loop().time() + STALL_SECONDS
    try:
        async with asyncio.timeout_at(first_deadline) as patience:
            while len(body) <= limit and (chunk := await anext(chunks, b"")):
                body += chunk
                patience.reschedule(first_deadline + len(body) / _LEAST_BYTES_A_SECOND)
    except TimeoutError as error:
        raise InvalidRequest(f"The body stopped arriving after {len(body)} bytes.") from error

"""Reads a body of bounded size, then runs the route for as long as the client stays."""

import asyncio
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import BodyTooLarge
from ..settings import Settings
from .keys import changes_catalog


@dataclass
class Connection:
    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        replay: asyncio.Queue[Message] = asyncio.Queue()
        try:
            replay.put_nowait(await self._read_body(Request(scope, receive)))
        except ClientDisconnect:
            return
        route = asyncio.ensure_future(self.app(scope, replay.get, send))
        # After the body, the only message left to come is the disconnect.
        hang_up = asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: route.cancel())
        try:
            await asyncio.wait([route])
        finally:
            hang_up.cancel()
        if not route.cancelled():
            route.result()

    async def _read_body(self, request: Request) -> Message:
        flag, limit = "--max-body-bytes", self.settings.max_body_bytes
        if changes_catalog(request.scope):
            flag, limit = "--max-upload-bytes", self.settings.max_upload_bytes
        too_large = BodyTooLarge(f"The body is larger than the {limit} bytes of {flag}.")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return {"type": "http.request", "body": bytes(body)}

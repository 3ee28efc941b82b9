"""How JSON and events enter and leave a route."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from pydantic_core import to_json
from sse_starlette import EventSourceResponse

from ...engine.errors import InvalidRequest
from ..service import Service
from ..wire.body import parse_json

DONE = b"data: [DONE]\n\n"
_SMALL_BODY = 32 << 10  # read in about the time that a hop to a thread takes
_SMALL_RESPONSE = 2048  # values, written in about that time


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]


class _ParsedRequest(Request):
    parsed: object

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """Reads the body itself: FastAPI would do so on the loop, and let NaN and surrogates by."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        def read(body: bytes) -> object:
            return model.read(parse_json(body))

        async def read_and_handle(request: Request) -> Response:
            # A page on another site can post any other type without the browser asking first.
            media_type = request.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise InvalidRequest("Send JSON, with the header 'Content-Type: application/json'.")
            request = _ParsedRequest(request.scope, request.receive)
            body = await request.body()
            small = len(body) < _SMALL_BODY
            request.parsed = read(body) if small else await asyncio.to_thread(read, body)
            return await handle(request)

        return read_and_handle


async def formatted(write: Callable[[], bytes], size: int) -> bytes:
    """`size` is about how many values there are to write. Many are written off the loop."""
    return write() if size <= _SMALL_RESPONSE else await asyncio.to_thread(write)


async def json_response(build: Callable[[], object], size: int) -> Response:
    """Skips FastAPI's encoder, which walks every value in Python."""
    return Response(await formatted(lambda: to_json(build()), size), media_type="application/json")


def event_response(events: AsyncIterator[bytes]) -> Response:
    return EventSourceResponse(events, sep="\n")

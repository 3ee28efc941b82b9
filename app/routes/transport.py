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


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


CurrentService = Annotated[Service, Depends(_service)]


class _ParsedRequest(Request):
    parsed: object

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """Parses with `parse_json`, as FastAPI's own parser lets NaN and lone surrogates through."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def parse_and_handle(request: Request) -> Response:
            # A page on another site can post any other type without the browser asking first.
            media_type = request.headers.get("content-type", "").partition(";")[0]
            if media_type.strip().lower() != "application/json":
                raise InvalidRequest("Send JSON, with the header 'Content-Type: application/json'.")
            request = _ParsedRequest(request.scope, request.receive)
            request.parsed = parse_json(await request.body())
            return await handle(request)

        return parse_and_handle if self.body_field else handle


async def json_response(build: Callable[[], object]) -> Response:
    """Builds off the loop, and skips FastAPI's encoder, which walks every value in Python."""
    body = await asyncio.to_thread(lambda: to_json(build()))
    return Response(body, media_type="application/json")


def event_response(events: AsyncIterator[bytes]) -> Response:
    return EventSourceResponse(events, sep="\n")

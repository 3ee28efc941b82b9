"""How JSON and events enter and leave a route. What is large is read and written off the loop."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic_core import to_json
from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from ...engine.errors import InvalidRequest
from ...engine.frontend.lanes import HEAVY_READING, LIGHT_INPUT, LIGHT_OUTPUT
from ..bodies import MEDIUM_BODY, SMALL_BODY, Arrival
from ..service import Service
from ..wire.body import event, parse_json
from ..wire.fragments import event_fragments, fragments

DONE = b"data: [DONE]\n\n"
_PING = b": ping\n\n"
_SMALL_RESPONSE = 2048  # values, written in about the time that a hop to a thread takes
_PIECE_BYTES = 256 << 10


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
            if len(body) <= SMALL_BODY:
                request.parsed = read(body)
            else:
                lane = LIGHT_INPUT if len(body) <= MEDIUM_BODY else HEAVY_READING
                request.parsed = await lane.run(partial(read, body))
                Arrival.of(request.scope).leave_queue()
            return await handle(request)

        return read_and_handle


async def json_response(build: Callable[[], object], size: int) -> Response:
    """Skips FastAPI's encoder, which walks all `size` values in Python."""
    if size <= _SMALL_RESPONSE:
        return Response(to_json(build()), media_type="application/json")

    def write() -> Iterator[bytes]:
        yield from fragments(build())

    rest = write()
    first = await LIGHT_OUTPUT.run(partial(_next_piece, rest))
    if len(first) < _PIECE_BYTES:
        return Response(first, media_type="application/json")
    return StreamingResponse(_pieces(rest, first), media_type="application/json")


async def as_events(values: Iterable[object], size: int) -> AsyncIterator[bytes]:
    """Writes an event for each of `values`, which should be built as they are read."""
    if size > _SMALL_RESPONSE:
        async for piece in _pieces(event_fragments(values)):
            yield piece
    elif written := b"".join(map(event, values)):
        yield written


def event_response(events: AsyncIterator[bytes]) -> Response:
    return _EventStream(events, sep="\n", ping_message_factory=lambda: _PING)  # type: ignore[arg-type,return-value]


class _EventStream(EventSourceResponse):
    """Holds back a ping that would land between the pieces of one event."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_inside_event = False

        async def send_whole_events(message: Message) -> None:
            nonlocal is_inside_event
            if (body := message.get("body")) is _PING and is_inside_event:
                return
            is_inside_event = bool(body and not body.endswith(b"\n\n"))
            await send(message)

        await super().__call__(scope, receive, send_whole_events)


async def _pieces(rest: Iterator[bytes], first: bytes = b"") -> AsyncIterator[bytes]:
    """Writes each piece only once the client has taken the one before."""
    if first:
        yield first
    while piece := await LIGHT_OUTPUT.run(partial(_next_piece, rest)):
        yield piece
        if len(piece) < _PIECE_BYTES:
            return


def _next_piece(rest: Iterator[bytes]) -> bytes:
    piece = bytearray()
    for fragment in rest:
        piece += fragment
        if len(piece) >= _PIECE_BYTES:
            break
    return bytes(piece)

"""JSON written a fragment at a time, so that a large response is never held whole.

A generator stands for a list that may be long. Its items are built, written and dropped in turn.
"""

from collections.abc import Iterable, Iterator
from types import GeneratorType

from pydantic_core import to_json

from .body import event_head

_MAY_BE_LARGE = frozenset({GeneratorType, dict})


def fragments(value: object) -> Iterator[bytes]:
    """Yields fragments whose concatenation is `to_json(value)`."""
    if isinstance(value, GeneratorType):
        yield b"["
        for at, item in enumerate(value):
            yield b"," * (at > 0)
            yield from fragments(item)
        yield b"]"
    elif isinstance(value, dict) and not _MAY_BE_LARGE.isdisjoint(map(type, value.values())):
        for at, (key, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if at else b"{", to_json(key))
            yield from fragments(item)
        yield b"}"
    else:
        yield to_json(value)


def event_fragments(events: Iterable[object]) -> Iterator[bytes]:
    """Yields fragments whose concatenation is one server-sent event for each of `events`."""
    for data in events:
        yield event_head(data)
        yield from fragments(data)
        yield b"\n\n"

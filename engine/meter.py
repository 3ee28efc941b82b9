"""Counts the passes over a catalog that preparing a request makes, before each begins.

Whether a filter needs one depends on what is cached, which its fields cannot tell. So a request is
first prepared as a cheap one. If its meter runs out, it is admitted again at its true cost.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class Overdrawn(Exception):
    """The request needs more than it was admitted with."""


@dataclass
class Meter:
    """All four are bytes."""

    may_read: float
    may_hold: float
    read: int = 0
    held: int = 0  # by new columns, which the request keeps alive while it runs

    def run(self, work: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)


_current: ContextVar[Meter | None] = ContextVar("meter", default=None)


def charge(read: int, held: int = 0) -> None:
    """Raises `Overdrawn`. Outside a request, as in an upload, all is free."""
    if meter := _current.get():
        meter.read, meter.held = meter.read + read, meter.held + held
        if meter.read > meter.may_read or meter.held > meter.may_hold:
            raise Overdrawn

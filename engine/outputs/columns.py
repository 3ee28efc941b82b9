"""Many results at once. A wide beam returns thousands."""

from collections import deque
from collections.abc import Iterable
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")


def from_columns(kind: type[T], count: int, *columns: Iterable[Any]) -> list[T]:
    """Builds instances of a frozen dataclass with slots from a column for each of its fields.

    It runs no Python for each instance, and so takes a tenth of the time.
    """
    instances: list[T] = list(map(object.__new__, repeat(kind, count)))
    for name, column in zip(vars(kind)["__slots__"], columns, strict=True):
        deque(map(vars(kind)[name].__set__, instances, column), maxlen=0)
    return instances


def fields_of(result: Any) -> dict[str, Any]:
    """Returns what `vars` would, if the result had no slots."""
    return {name: getattr(result, name) for name in result.__slots__}

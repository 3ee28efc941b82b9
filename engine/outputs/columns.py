"""Many results at once. A wide beam returns thousands."""

from collections import deque
from collections.abc import Iterable
from itertools import repeat
from typing import Any, TypeVar

T = TypeVar("T")


def from_columns(kind: type[T], count: int, *columns: Iterable[Any]) -> list[T]:
    """Builds instances of a frozen dataclass from a column for each of its fields.

    It runs no Python for each instance, and so takes a third of the time.
    """
    instances: list[T] = list(map(object.__new__, repeat(kind, count)))
    for name, column in zip(vars(kind)["__dataclass_fields__"], columns, strict=True):
        deque(map(object.__setattr__, instances, repeat(name), column), maxlen=0)
    return instances

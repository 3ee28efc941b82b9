"""Plain values, as JSON gives them: converts what Python callers pass, and measures them."""

import math
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from datetime import date
from functools import cache
from itertools import chain
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from . import limits
from .errors import HornbeamError, InvalidRequest, quote

_SCALARS = frozenset({NoneType, bool, int, float, str})
_PLAIN = _SCALARS | {list, dict}
_CONTAINERS: dict[Any, tuple[type, ...]] = {Sequence: (list, tuple), Mapping: (dict,)}
_WORDS = {bool: "True or False", int: "an integer", float: "a number", str: "a string"}
_OPEN = (Any, object)
_WRONG = object()


def plain(value: Any) -> Any:
    """Converts an array, tensor or other collection to a list, and their scalars to Python's.

    A string, a mapping or a table is not taken for a list.
    """
    if type(value) in _PLAIN:
        return value
    if hasattr(value, "tolist"):  # NumPy, torch and pandas
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)  # of an enum, say
    if isinstance(value, date):
        return value.isoformat() if value == value else None  # pandas' NaT equals nothing.
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)  # The order of a set's strings changes from run to run.
    is_list = isinstance(value, Iterable) and not isinstance(value, bytes | Mapping)
    return list(value) if is_list and not is_table(value) else value


def whole(value: Any) -> Any:
    """Converts a whole float id to an int: pandas turns 7 into 7.0 in a column with gaps."""
    is_whole = type(value := plain(value)) is float and value.is_integer()
    return int(value) if is_whole and abs(value) < limits.NUMBER else value


def text_size(value: object, most: int) -> int:
    """Returns about how many characters nested data holds. It stops counting above `most`."""
    size, pending = 0, [value]
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item)
        elif isinstance(item, list | tuple | dict):
            size += 16 * len(item)  # An item takes as long to read as 16 characters.
            if size <= most:
                pending += [*item, *item.values()] if isinstance(item, dict) else item
        elif not (item is None or isinstance(item, int | float)):  # a table, say
            return most + 1
    return size


def is_null(value: Any) -> bool:
    is_nan = type(value) is float and math.isnan(value)
    return value is None or is_nan or type(value).__name__ == "NAType"  # pandas' own null


def deeply_plain(value: Any) -> Any:
    if isinstance(value := plain(value), Mapping):
        return {plain(key): deeply_plain(item) for key, item in value.items()}
    return list(map(deeply_plain, value)) if isinstance(value, list) else value


def is_table(value: object) -> bool:
    """Whether `value` is a DataFrame or Arrow table. Neither may be read as a list of columns."""
    return hasattr(value, "columns")


def convert_fields(
    instance: Any, skip: Container[str] = (), error: type[HornbeamError] = InvalidRequest
) -> None:
    """Gives the fields of a frozen dataclass their annotated types, or raises."""
    values = vars(instance)
    owner: type = type(instance)
    for name, kind, fitting, fitting_if_empty in _annotations(owner):
        actual = type(value := values[name])
        if actual in fitting or (actual in fitting_if_empty and not value) or name in skip:
            continue
        if (converted := _convert(value, kind)) is _WRONG:
            raise error(f"{name} must be {_words(kind)}, not {quote(value)}.", name)
        values[name] = converted


def integers(value: Any) -> list[int] | None:
    """Returns `value` as a list of ints, or None if it holds anything else."""
    converted = _convert(value, Sequence[int])
    return None if converted is _WRONG else list(converted)


@cache
def _annotations(kind: type) -> list[tuple[str, Any, frozenset[Any], frozenset[Any]]]:
    """Returns each field's name, its annotation, and two sets of types that need no conversion.

    The first set always fits, and the second fits if the value is empty. So the fields that a
    request leaves at their defaults cost no call.
    """
    annotations = []
    for name, hint in get_type_hints(kind).items():
        members = _members(hint)
        containers = (each for one in members for each in _CONTAINERS.get(get_origin(one), ()))
        annotations.append((name, hint, frozenset(members), frozenset(containers)))
    return annotations


@cache
def _members(kind: Any) -> tuple[Any, ...]:
    """Returns a union's member types. A Literal counts as its type; its owner checks the value."""
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    return tuple(type(get_args(o)[0]) if get_origin(o) is Literal else o for o in options)


def _convert(value: Any, kind: Any) -> Any:
    members = _members(kind)
    if type(value := plain(value)) in members:
        return value
    for member in members:
        origin, arguments = get_origin(member), get_args(member)
        if origin is Sequence and isinstance(value, list):
            return _convert_all(value, arguments[0])
        if origin is Mapping and isinstance(value, Mapping):
            if arguments[1] in _OPEN:
                return value
            keys = _convert_all(list(value), arguments[0])
            items = _convert_all(list(value.values()), arguments[1])
            return _WRONG if _WRONG in (keys, items) else dict(zip(keys, items, strict=True))
        if _stands_for(value, member):
            return member(value)
    return _WRONG


def _convert_all(items: Sequence[Any], kind: Any) -> Any:
    types = set(map(type, items))
    if kind in _OPEN:
        return items if types <= _PLAIN else list(map(plain, items))
    if types.issubset(_members(kind)):
        return items
    is_ids = types == {list} and set(map(type, chain.from_iterable(items))) == {int}
    if is_ids and Sequence[int] in _members(kind):
        return items
    converted = [_convert(item, kind) for item in items]
    return _WRONG if any(item is _WRONG for item in converted) else converted


def _stands_for(value: Any, kind: Any) -> bool:
    if kind is int:
        return isinstance(value, int) or (isinstance(value, float) and value.is_integer())
    if kind is bool:
        return isinstance(value, int) and value in (0, 1)
    return kind is float and isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _words(kind: Any) -> str:
    def words(member: Any) -> str:
        if get_origin(member) is Sequence:
            item = get_args(member)[0]
            return "a list" if item in _OPEN else f"a list, each item {_words(item)}"
        if get_origin(member) is Mapping:
            key, item = get_args(member)
            return (
                "a mapping" if item in _OPEN else f"a mapping from {_words(key)} to {_words(item)}"
            )
        return _WORDS.get(member) or f"a {member.__name__}"

    return " or ".join(words(member) for member in _members(kind) if member is not NoneType)

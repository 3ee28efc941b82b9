"""Keeps the branches of a oneOf from overlapping.

oneOf requires a value to match exactly one branch. A grammar can only offer a choice of them, which
is equivalent if no two branches share a value.
"""

from itertools import permutations
from typing import Any

from .schema_keywords import Schema
from .schema_reader import SchemaReader

_MOST_BRANCHES = 32  # Each is compared with every other.
_DEPTH = 3  # how many levels of nested objects are searched for a difference


def separate(schema: Schema, reader: SchemaReader) -> list[list[str]] | None:
    """Returns, for each branch, the properties that it must omit so that it matches no other.

    Returns None if no way to keep the branches apart is found.
    """
    if len(schema["oneOf"]) > _MOST_BRANCHES:
        return None
    shared = {keyword: value for keyword, value in schema.items() if keyword != "oneOf"}
    branches = [{"allOf": [branch, shared]} for branch in schema["oneOf"]]
    left_out: list[list[str]] = [[] for _ in branches]
    for (at, own), (_, other) in permutations(enumerate(branches), 2):
        if _are_apart(own, other, reader, _DEPTH):
            continue
        needed = set(reader.required(own))
        telling = [name for name in reader.required(other) if name not in needed]
        if not (telling and "object" in reader.types(own)):
            return None
        left_out[at].append(telling[0])
    return left_out


def _are_apart(first: Any, second: Any, reader: SchemaReader, depth: int) -> bool:
    """Whether it is certain that no value fits both."""
    if not (types := reader.types(first) & reader.types(second)):
        return True
    ours, theirs = reader.values(first), reader.values(second)
    if ours is not None and theirs is not None:
        reader.spend(len(ours) * len(theirs) // 64)
        return not any(value in theirs for value in ours)
    if types != {"object"} or not depth:
        return False
    return any(
        _are_apart(reader.property(first, name), reader.property(second, name), reader, depth - 1)
        for name in dict.fromkeys([*reader.required(first), *reader.required(second)])
    )

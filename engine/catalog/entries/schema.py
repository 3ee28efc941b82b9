"""What attributes a catalog has, and of which kinds."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from ... import limits
from ...errors import quote

Kind = Literal["string", "number", "boolean", "list"]
KINDS: Mapping[type, Kind] = {
    str: "string",
    int: "number",
    float: "number",
    bool: "boolean",
    list: "list",
}


class Attribute(NamedTuple):
    kind: Kind
    entries: int  # how many entries have this attribute


Schema = Mapping[str, Attribute]


def is_attribute_name(name: object) -> bool:
    """Whether `name` is valid. It may not begin with $, which marks an operator in a filter."""
    return type(name) is str and 0 < len(name) <= limits.ATTRIBUTE_NAME and name[0] != "$"


def mixed_kinds(name: str, kind: Kind, other: Kind) -> str:
    """Returns the `InvalidEntry` reason for an attribute whose kind differs from other entries'."""
    return f"has a {kind} as its attribute {quote(name)}, where other entries have a {other}"


def one_too_many(name: str) -> str:
    return f"has the attribute {quote(name)}, and a catalog may have only {limits.ATTRIBUTES}"

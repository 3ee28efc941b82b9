"""Derives a JSON Schema from a processor's signature, and checks arguments against it."""

import inspect
from collections.abc import Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from ..errors import InvalidRequest, nearest, quote
from ..plain import deeply_plain

Schema = dict[str, Any]

_JSON_TYPES: dict[Any, str] = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    NoneType: "null",
    list: "array",
    Sequence: "array",
    dict: "object",
    Mapping: "object",
}


def describe(parameters: Sequence[inspect.Parameter]) -> Schema:
    named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    properties = {parameter.name: _describe(parameter.annotation) for parameter in named}
    for parameter in named:
        if (
            type(parameter.default) in (bool, int, float, str)
            and parameter.default not in _NOT_JSON
        ):
            properties[parameter.name]["default"] = parameter.default
    return {
        "type": "object",
        "properties": properties,
        "required": [parameter.name for parameter in named if parameter.default is parameter.empty],
        "additionalProperties": any(p.kind == p.VAR_KEYWORD for p in parameters),
    }


_NOT_JSON = (float("inf"), float("-inf"))


def check(schema: Schema, args: Mapping[str, Any]) -> Mapping[str, Any]:
    """Checks `args` against `schema`, and returns the same object if they fit as they are.

    If a value fits only as a plain Python value (an array as a list), returns a converted copy.
    """
    properties = schema["properties"]
    for name, value in args.items():
        if name not in properties and not schema["additionalProperties"]:
            raise InvalidRequest(f"it has no argument {quote(name)}. {nearest(name, properties)}")
        if _fits(value, properties.get(name, {})):
            continue
        args = {**args, name: deeply_plain(value)}
        if not _fits(args[name], properties[name]):
            raise InvalidRequest(f"{name} must be {_words(properties[name])}, not {quote(value)}.")
    if missing := [name for name in schema["required"] if name not in args]:
        raise InvalidRequest(f"it needs the argument {missing[0]}.")
    return args


def _describe(annotation: Any) -> Schema:
    """Returns the schema of a type annotation. A type that JSON cannot express allows anything."""
    origin, members = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return {"anyOf": [_describe(member) for member in members]}
    if origin is Literal:
        return {"enum": list(members)}
    if origin not in _JSON_TYPES:
        return {}
    if _JSON_TYPES[origin] == "array" and members:
        return {"type": "array", "items": _describe(members[0])}
    return {"type": _JSON_TYPES[origin]}


def _fits(value: Any, schema: Schema) -> bool:
    if "anyOf" in schema:
        return any(_fits(value, option) for option in schema["anyOf"])
    if "enum" in schema:
        return not hasattr(value, "tolist") and value in schema["enum"]
    if "type" not in schema:
        return True
    actual = _JSON_TYPES.get(type(value))
    if schema["type"] != actual and (schema["type"], actual) != ("number", "integer"):
        return False
    if "items" not in schema:
        return True
    # Whether a number or a string fits depends on its type alone, so one stands for all.
    options = schema["items"].get("anyOf", [schema["items"]])
    if set(map(type, value)) in ({int}, {str}) and not any("enum" in each for each in options):
        value = value[:1]
    return all(_fits(item, schema["items"]) for item in value)


def _words(schema: Schema) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_words, schema["anyOf"]))
    if "enum" in schema:
        return " or ".join(map(repr, schema["enum"]))
    if "items" in schema:
        return f"an array, each item {_words(schema['items'])}"
    kind: str = schema.get("type", "anything")
    return kind if kind in ("null", "anything") else f"{'an' if kind[0] in 'aio' else 'a'} {kind}"

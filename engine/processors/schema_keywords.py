"""JSON Schema's keywords: what each must hold, and what to do about those that no grammar can."""

from collections.abc import Callable
from typing import Any

Schema = dict[str, Any]

TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
# Each maps to a schema, a list of schemas, or names with a schema each.
ONE_SCHEMA = ("additionalProperties", "additionalItems", "items")
LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
MAPS = ("properties", "patternProperties")


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value % 1 == 0


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _is_type(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and set(value) <= set(TYPES))


_Rule = tuple[Callable[[Any], bool], str]
_COUNTS = ("minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties")
_BOUND: _Rule = (lambda value: isinstance(value, int | float), "a number")  # or draft 4's true
VALUES: dict[str, _Rule] = {
    "type": (_is_type, f"one of {', '.join(TYPES)}, or a list of them"),
    "required": (_is_names, "a list of property names, beside the object's properties"),
    "enum": (lambda value: isinstance(value, list), "a list of values"),
    "uniqueItems": (lambda value: isinstance(value, bool), "true or false"),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), _BOUND),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), (_is_number, "a number")),
    **dict.fromkeys(_COUNTS, (_is_count, "a whole number, 0 or more")),
    **dict.fromkeys(("$ref", "format", "pattern"), (lambda value: isinstance(value, str), "text")),
    **dict.fromkeys(LISTS, (lambda value: isinstance(value, list), "a list of schemas")),
    **dict.fromkeys(MAPS, (lambda value: isinstance(value, dict), "a map from names to schemas")),
}
RANGES = (("minimum", "maximum"), *zip(_COUNTS[::2], _COUNTS[1::2], strict=True))

_CASES = "Write each case as a branch of anyOf"
WAYS_OUT = {
    "not": "Say what is allowed instead, with enum, pattern or anyOf",
    "contains": "Put the item that must be there in prefixItems",
    "unevaluatedItems": "Use items",
    "unevaluatedProperties": "Use additionalProperties",
    **dict.fromkeys(("if", "then", "else"), _CASES),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _CASES),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), "Use $ref"),
}

# The formats that llguidance knows.
OWN_FORMATS = (
    *("date", "date-time", "duration", "email", "hostname"),
    *("ipv4", "ipv6", "time", "uri", "uuid", "unknown"),
)
_HEX = "[0-9a-f]"


def _uuid(version: str) -> str:
    return f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89ab]{_HEX}{{3}}-{_HEX}{{12}}$"


def _base64(last_two: str) -> Schema:
    digit = f"[A-Za-z0-9{last_two}]"
    return {"pattern": f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"}


UUID = _uuid("[1-8]")
# Other formats, of JSON Schema, OpenAPI and Pydantic, each with keywords that give valid values.
FORMATS: dict[str, Schema] = {
    **{f"uuid{version}": {"pattern": _uuid(version)} for version in "1345678"},
    **{name: {} for name in ("binary", "password", "path", "file-path", "directory-path")},
    **{name: {} for name in ("int32", "int64", "float", "double")},  # They are about numbers.
    **{name: {"format": "uri"} for name in ("iri", "iri-reference", "uri-reference", "url")},
    **{name: {"format": "email"} for name in ("idn-email", "name-email")},
    **{name: _base64("+/") for name in ("base64", "byte")},
    "base64url": _base64("_-"),
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "fraction": {"pattern": "^-?[0-9]+(/[1-9][0-9]*)?$"},
    "json-pointer": {"pattern": "^(/([^~/]|~[01])*)*$"},
}

"""JSON Schema's keywords: their valid values, and workarounds for those no grammar can enforce."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

Schema = dict[str, Any]

TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
# Keywords whose value is one schema, a list of schemas, or a map from names to schemas.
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
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
ENFORCED = frozenset({*VALUES, *ONE_SCHEMA, "const", "propertyNames"})

_CASES = "Write each case as a branch of anyOf"
WAYS_OUT = {
    "not": "Say what is allowed instead, with enum, pattern or anyOf",
    **dict.fromkeys(("contains", "minContains", "maxContains"), "Put such items in prefixItems"),
    "unevaluatedItems": "Use items",
    "unevaluatedProperties": "Use additionalProperties",
    **dict.fromkeys(("if", "then", "else"), _CASES),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _CASES),
    **dict.fromkeys(("$dynamicRef", "$recursiveRef"), "Use $ref"),
}

# Keywords that restrict no value. Unknown names are ignored too, unless they look like mistakes.
_ANNOTATIONS = {
    *("title", "description", "default", "examples", "example", "deprecated", "discriminator"),
    *("readOnly", "writeOnly", "contentEncoding", "contentMediaType", "contentSchema", "nullable"),
    *("$schema", "$id", "id", "$anchor", "$comment", "$defs", "definitions", "$vocabulary"),
}
_BY_LOWER_CASE = {keyword.lower(): keyword for keyword in (*ENFORCED, *WAYS_OUT)}
_SYNONYMS = {
    **dict.fromkeys(("min", "ge"), "minimum"),
    **dict.fromkeys(("max", "le"), "maximum"),
    **dict.fromkeys(("choices", "options"), "enum"),
    **{"gt": "exclusiveMinimum", "lt": "exclusiveMaximum", "regex": "pattern"},
}
_NAMES_OF_TYPES = (*TYPES, "str", "int", "float", "bool", "list", "dict")


def misunderstanding(name: str, schema: Schema) -> str | None:
    """Returns advice if `name` is no keyword and looks like a mistake. Validators ignore those."""
    if name == "x-guidance":
        return "is not supported. Remove it."
    if name in ENFORCED or name in _ANNOTATIONS or name.startswith(("x-", "_")):
        return None
    value, is_bare = schema[name], ENFORCED.isdisjoint(schema)
    if is_bare and name in ("name", "strict", "schema", "json_schema", "parameters"):
        for inner in {"schema", "json_schema", "parameters"} & schema.keys():
            return f"is no keyword. This looks like a wrapper: send only what is under {inner}."
    plain = name[:64].lower().replace("_", "").replace("-", "")
    if plain.endswith("type") and "type" in schema:  # such as bsonType
        return None
    close = get_close_matches(plain, _BY_LOWER_CASE, 1, cutoff=0.8)
    if meant := _BY_LOWER_CASE[close[0]] if close else _SYNONYMS.get(plain):
        return f"is no keyword. Did you mean {meant}?"
    kind = value.get("type") if isinstance(value, dict) else value
    may_be_object = schema.get("type", "object") == "object"
    is_schema = may_be_object and kind in _NAMES_OF_TYPES
    if (is_schema and "$ref" not in schema) or (is_bare and _ANNOTATIONS.isdisjoint(schema)):
        return (
            'is no keyword. A property goes in {"type": "object", "properties": {NAME: SCHEMA}}. '
            "For a note, begin its name with x-."
        )
    return None

"""Rewrites a JSON schema in the keywords that llguidance can enforce.

The result never allows a value that the schema does not. If it allows fewer, it is marked as
narrowed. If no rewriting exists, the error names the place in the schema and a workaround.
"""

import json
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, combinations, permutations
from math import comb, perm
from typing import Any

from ...errors import InvalidRequest, nearest, quote
from . import schema_keywords as keywords
from .one_of import separate
from .schema_formats import EXACT_FORMATS, FORMATS, INTEGER_FORMATS, UUID
from .schema_keywords import Schema
from .schema_numbers import Inexact, check_constant, rewrite_bounds
from .schema_reader import Effort, Path, SchemaReader, with_local_references

_MOST_SETS = 128  # arrays listed for one uniqueItems; 256 can exceed the compile time limit
_SAME_VALUE = ("$ref", "allOf", "anyOf", "oneOf")  # Their subschemas describe the same value.
_LIMITS_ON_TEXT = {*keywords.VALUES, *keywords.WAYS_OUT, "const"} - {"type", "$ref"}
_STYLE = ("whitespace_flexible", "whitespace_pattern", "item_separator", "key_separator")
_INTEGERS = ("integer", ["integer", "null"], ["null", "integer"])
_SECONDS_TO_LOCATE = 1  # of processor time
# Maps a pattern in llguidance's error to the keywords that may be to blame, and the message.
_EXPLANATIONS = {
    "at character|regex": (("pattern", "patternProperties"), "cannot be enforced: {}."),
    "oneOf": (
        ("oneOf",),
        "has branches that one value may match at once. Use anyOf, or give each branch a required "
        "property with a const of its own.",
    ),
    "min/maxProperties": (
        ("minProperties", "maxProperties"),
        "cannot count optional properties. Remove it, or make them required.",
    ),
    "^Unsatisfiable": ((), "allows no value. {}."),
    "": ((), "cannot be enforced: {}."),
}


@dataclass(frozen=True)
class Rewritten:
    schema: Schema
    is_narrowed: bool
    parts: list[tuple[Path, Schema]]  # with their places in the original; inner ones come first

    def locate(self, cause: str, fault_of: Callable[[str], str | None]) -> str | None:
        """Returns a message that names the part of the schema behind the error `cause`, or None.

        llguidance's errors do not say where they arose, so each part is compiled by itself.
        `fault_of` returns the cause for which llguidance refuses a grammar.
        """
        definitions = dict.fromkeys(self.schema.get("$defs", ()), True)
        deadline = time.thread_time() + _SECONDS_TO_LOCATE
        parts = (item for item in self.parts if time.thread_time() < deadline)
        for path, part in chain(parts, [((), self.schema)]):
            own = fault_of(f"start: %json {json.dumps({'$defs': definitions} | part)}")
            if own and _explanation(own) == (explanation := _explanation(cause)):
                blamed = [keyword for keyword in explanation[0] if keyword in part]
                return _about((*path, *blamed[:1]), explanation[1].format(own))
        return None


def as_rule(schema: Schema, flexible_whitespace: bool = False, declared_only: bool = False) -> str:
    """Returns the schema as the right side of a Lark rule.

    With `declared_only`, an object that lists properties has no others unless it says so.
    """
    if "x-guidance" in schema:
        raise _refusal(("x-guidance",), "is not supported. Remove it.")
    options: Schema = {"whitespace_flexible": flexible_whitespace, "declared_only": declared_only}
    if not flexible_whitespace:
        options |= {"item_separator": ", ", "key_separator": ": "}
    text = json.dumps({**schema, "x-guidance": options}, ensure_ascii=False, separators=(",", ":"))
    return f"%json {text}"


def rewrite(schema: Schema, effort: Effort) -> Rewritten:
    """Rewrites the schema that follows `%json` in a grammar."""
    schema = dict(schema)
    style = schema.pop("x-guidance", {})
    # Other options would make llguidance skip keywords silently.
    if not isinstance(style, dict) or style.keys() - {"declared_only", *_STYLE}:
        raise _refusal(("x-guidance",), f"may hold only {', '.join(_STYLE)}.")
    try:
        return _Rewriter(with_local_references(schema), effort).run(dict(style))
    except RecursionError as error:
        raise InvalidRequest("the schema nests too deeply.") from error


class _Rewriter:
    def __init__(self, root: Schema, effort: Effort) -> None:
        self._root, self._reader = root, SchemaReader(root, effort)
        self._parts: list[tuple[Path, Schema]] = []
        self._is_narrowed = False
        # What references point to is rewritten once for each value of `close`, under a new name.
        self._names: dict[tuple[Path, bool], str] = {}
        self._pending: list[tuple[str, Any, Path, bool]] = []

    def run(self, style: Schema) -> Rewritten:
        schema, definitions = self._visit(self._root, (), style.pop("declared_only", False)), {}
        while self._pending:
            name, target, path, close = self._pending.pop()
            definitions[name] = self._visit(target, path, close)
        whole = schema | {"$defs": definitions, "x-guidance": style}
        return Rewritten(whole, self._is_narrowed, self._parts)

    def _visit(self, source: Any, path: Path, close: bool) -> Any:
        if isinstance(source, bool):
            return source
        self._reader.spend()
        if isinstance(source, dict):  # Some clients write null for a keyword that is not set.
            source = {k: v for k, v in source.items() if v is not None or k == "const"}
        _check(source, path)
        schema = {k: v for k, v in source.items() if k in keywords.ENFORCED}
        self._is_narrowed |= source.get("nullable") is True  # OpenAPI's; validators refuse null.

        # If several schemas describe one object, closing each would ban the others' properties.
        describers = len(source.get("allOf", ())) + sum(
            keyword in source for keyword in ("properties", "$ref", "anyOf", "oneOf")
        )
        left_out = separate(source, self._reader) if "oneOf" in source else None
        for keyword, value in schema.items():
            # Closing a branch of oneOf would hide from llguidance that it overlaps another.
            stays_open = describers > 1 or (keyword == "oneOf" and left_out is None)
            inner = close and not (keyword in _SAME_VALUE and stays_open)
            schema[keyword] = self._within(keyword, value, (*path, keyword), inner)

        if left_out is not None:  # Otherwise llguidance may still prove the branches disjoint.
            self._one_of(schema, left_out)
        if schema.pop("format", None):
            self._format(schema, source, path)
        self._numbers(schema, source, path)
        if schema.pop("uniqueItems", False) and "array" in self._reader.types(source):
            _require(schema, self._unique_items(source, path))
        if schema.pop("propertyNames", True) is not True:
            self._property_names(schema, source["propertyNames"], path)
        elif close and ("properties" in source or describers > 1):
            self._close(schema, source, is_root=not path)
        self._parts.append((path, schema))
        return schema

    def _within(self, keyword: str, value: Any, path: Path, close: bool) -> Any:
        """Returns a keyword's value, with the schemas in it rewritten."""
        if keyword == "$ref":
            return self._reference(value, path, close)
        if keyword in keywords.MAPS:
            return {name: self._visit(item, (*path, name), close) for name, item in value.items()}
        if keyword in keywords.LISTS or (keyword == "items" and isinstance(value, list)):
            return [self._visit(item, (*path, at), close) for at, item in enumerate(value)]
        return self._visit(value, path, close) if keyword in keywords.ONE_SCHEMA else value

    def _reference(self, reference: str, path: Path, close: bool) -> str:
        if (found := self._reader.find(reference)) is None:
            problem = f"is {quote(reference)}, which is not in this schema. Define it under $defs."
            raise _refusal(path, problem)
        place, target = found
        if (place, close) not in self._names:
            name = self._names[place, close] = f"d{len(self._names)}"
            self._pending.append((name, target, place, close))
        return f"#/$defs/{self._names[place, close]}"

    def _one_of(self, schema: Schema, left_out: list[list[str]]) -> None:
        self._is_narrowed |= any(left_out)
        branches = [
            {"allOf": [branch, {"type": "object", "properties": dict.fromkeys(names, False)}]}
            if names
            else branch
            for branch, names in zip(schema.pop("oneOf"), left_out, strict=True)
        ]
        _require(schema, {"anyOf": branches})

    def _format(self, schema: Schema, source: Schema, path: Path) -> None:
        name, types = source["format"], self._reader.types(source)
        if name in INTEGER_FORMATS and "number" in types:
            low, high = INTEGER_FORMATS[name]
            schema["minimum"] = max(low, schema.get("minimum", low))
            schema["maximum"] = min(high, schema.get("maximum", high))
        elif name in FORMATS and "string" in types:
            _require(schema, FORMATS[name])
            self._is_narrowed |= name not in EXACT_FORMATS
        elif "string" in types and name not in INTEGER_FORMATS:
            problem = f"is {quote(name)}, which cannot be enforced. Remove it, or give a pattern."
            raise _refusal((*path, "format"), problem)

    def _numbers(self, schema: Schema, source: Schema, path: Path) -> None:
        bounds = {keyword: schema.pop(keyword) for keyword in keywords.BOUNDS if keyword in schema}
        try:
            for keyword in "const", "enum":
                check_constant(keyword, schema.get(keyword))
            limits, is_narrowed = rewrite_bounds(bounds, source.get("type") in _INTEGERS)
        except Inexact as error:
            raise _refusal((*path, error.keyword), error.problem) from error
        _require(schema, limits)
        # llguidance writes a multiple of 0.25 as 0.50, but never as 0.5.
        self._is_narrowed |= is_narrowed or schema.get("multipleOf", 1) % 1 != 0

    def _unique_items(self, source: Schema, path: Path) -> Schema:
        """Enforces uniqueItems by listing every valid array, since a grammar has no memory."""
        if source.get("maxItems", 2) < 2:
            return {}
        listed = None if "prefixItems" in source else self._reader.values(source.get("items"))
        if listed is not None and len(listed) <= _MOST_SETS:
            self._reader.spend(len(listed) ** 2 // 64)
            values = [value for at, value in enumerate(listed) if value not in listed[:at]]
            most = min(len(values), int(source.get("maxItems", len(values))))
            sizes = range(int(source.get("minItems", 0)), most + 1)
            # Allow the items in any order if that gives few enough arrays, else in enum order.
            for count, arrange in ((perm, permutations), (comb, combinations)):
                if (total := sum(count(len(values), size) for size in sizes)) <= _MOST_SETS:
                    self._reader.spend(total * most)
                    self._is_narrowed |= count is comb
                    return {"enum": [list(row) for size in sizes for row in arrange(values, size)]}
        raise _refusal(
            (*path, "uniqueItems"),
            "can be enforced only for items from a short enum. Remove it (in Pydantic, use a list "
            "in place of a set), and drop repeats from the answer.",
        )

    def _property_names(self, schema: Schema, rule: Any, path: Path) -> None:
        """Rewrites propertyNames as `properties` or `patternProperties`, and bans other names."""
        parts = self._reader.parts(rule, through=())
        limits = {k: v for part in parts for k, v in part.items() if k in _LIMITS_ON_TEXT}
        names = self._reader.values(rule) if "string" in self._reader.types(rule) else []
        if names is None and not limits:
            return
        own, others = schema.get("properties", {}), schema.get("additionalProperties", True)
        if "patternProperties" in schema:
            pass
        elif names is not None and len(limits) <= 1:
            listed = {name: own.get(name, others) for name in names if isinstance(name, str)}
            schema |= {"properties": listed, "additionalProperties": False}
            return
        elif not own and (pattern := _as_pattern(limits)):
            self._is_narrowed |= "format" in limits
            schema |= {"patternProperties": {pattern: others}, "additionalProperties": False}
            return
        raise _refusal(
            (*path, "propertyNames"),
            "can be enforced only as one of an enum, a pattern and a length. List the names under "
            "properties, or use patternProperties.",
        )

    def _close(self, schema: Schema, source: Schema, is_root: bool) -> None:
        if "patternProperties" in source and not source.keys() & _SAME_VALUE:
            schema.setdefault("additionalProperties", False)
        self._is_narrowed |= "additionalProperties" not in source
        names = self._reader.declared(source)
        # Below the root, an object that names no property is a map with any keys.
        if names is not None and len(names) >= max(source.get("minProperties", 0), not is_root):
            own = schema.get("properties", {})
            schema["properties"] = own | {name: True for name in names if name not in own}
            schema["additionalProperties"] = False


def _check(schema: object, path: Path) -> None:
    if not isinstance(schema, dict):
        example = json.dumps({"type": schema if schema in keywords.TYPES else "string"})
        raise _refusal(path, f"must be a schema, such as {example}, not {quote(schema)}.")
    for keyword, value in schema.items():
        if keyword in keywords.WAYS_OUT:
            raise _refusal((*path, keyword), f"cannot be enforced. {keywords.WAYS_OUT[keyword]}.")
        if problem := keywords.misunderstanding(keyword, schema):
            raise _refusal((*path, keyword), problem)
        if (rule := keywords.VALUES.get(keyword)) and not rule[0](value):
            raise _refusal((*path, keyword), f"must be {rule[1]}, not {quote(value)}.")
    if schema.get("additionalProperties") is False and "patternProperties" not in schema:
        listed = schema.get("properties", {})
        for name in (name for name in schema.get("required", ()) if name not in listed):
            problem = f"names {quote(name)}, which is not among the properties."
            raise _refusal((*path, "required"), f"{problem} {nearest(name, listed)[:300]}")


def _explanation(cause: str) -> tuple[tuple[str, ...], str]:
    return next(found for words, found in _EXPLANATIONS.items() if re.search(words, cause))


def _as_pattern(limits: Schema) -> str | None:
    """Returns one regex for these limits on a string, or None if there is no simple one."""
    lengths = limits.get("minLength", 0), limits.get("maxLength", "")
    if limits.keys() <= {"minLength", "maxLength"}:
        return r"^[\s\S]{{{},{}}}$".format(*lengths)
    if limits == {"format": "uuid"}:
        return UUID
    if limits.keys() == {"format"}:
        limits = FORMATS.get(str(limits["format"]), limits)
    return str(limits["pattern"]) if limits.keys() == {"pattern"} else None


def _require(schema: Schema, more: Schema) -> None:
    if schema.keys() & more.keys():
        schema["allOf"] = [*schema.get("allOf", ()), more]
    else:
        schema |= more


def _about(path: Path, problem: str) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{str(step)[:80]}" for step in path)
    return f"{''.join(steps).removeprefix('.')[-300:] or 'the schema'} {problem}"


def _refusal(path: Path, problem: str) -> InvalidRequest:
    return InvalidRequest(_about(path, problem))

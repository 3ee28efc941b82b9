"""A JSON schema, rewritten in the keywords that llguidance can enforce.

A rewriting may allow fewer values than the schema does, but never others. Where there is none,
the error names the place in the schema and a way out.
"""

import json
from dataclasses import dataclass
from itertools import combinations, permutations
from math import comb, perm
from typing import Any

from ..errors import InvalidRequest, quote
from . import schema_keywords as keywords
from .one_of import separate
from .schema_keywords import Schema
from .schema_reader import Effort, Path, SchemaReader

_MOST_SETS = 128  # listed for one array with uniqueItems. 256 can outlast the time to compile.
_SAME_VALUE = ("$ref", "allOf", "anyOf", "oneOf")  # keywords whose schemas describe it too
_LIMITS_ON_TEXT = {*keywords.VALUES, *keywords.WAYS_OUT, "const"} - {"type", "$ref"}
_OVERLAP = (
    "has branches that one value may match at once. Use anyOf, or give each branch a required "
    "property with a const of its own."
)


class BadGrammar(InvalidRequest):
    """llguidance's own refusal, as against one for a grammar's size."""


@dataclass(frozen=True)
class Doubt:
    """A part that llguidance alone can judge. Its errors do not say where they arose."""

    sign: str  # stands in llguidance's message, if this part is the cause
    explanation: str


@dataclass(frozen=True)
class Rewritten:
    schema: Schema
    doubts: list[Doubt]

    def explain(self, message: str) -> str | None:
        """One of llguidance's errors, with the place that it is about."""
        doubts = sorted(self.doubts, key=lambda doubt: -len(doubt.sign))
        return next((doubt.explanation for doubt in doubts if doubt.sign in message), None)


def rewrite(schema: Schema, declared_only: bool = False, effort: Effort | None = None) -> Rewritten:
    """With `declared_only`, an object that lists properties has no others unless it says so."""
    try:
        return _Rewriter(schema, effort or Effort()).run(declared_only)
    except RecursionError as error:
        raise InvalidRequest("the schema nests too deeply.") from error


def as_rule(schema: Schema, flexible_whitespace: bool = False) -> str:
    """The right side of a rule in llguidance's dialect of Lark."""
    style: dict[str, Any] = {"whitespace_flexible": flexible_whitespace}
    if not flexible_whitespace:
        style |= {"item_separator": ", ", "key_separator": ": "}
    text = json.dumps({**schema, "x-guidance": style}, ensure_ascii=False, separators=(",", ":"))
    return f"%json {text}"


class _Rewriter:
    def __init__(self, root: Schema, effort: Effort) -> None:
        self._root, self._reader = root, SchemaReader(root, effort)
        self._doubts: list[Doubt] = []
        # What references point to is rewritten once for each value of `close`, under a new name.
        self._names: dict[tuple[Path, bool], str] = {}
        self._pending: list[tuple[str, Any, Path, bool]] = []
        self._follows_all_references = True

    def run(self, close: bool) -> Rewritten:
        schema, definitions = self._visit(self._root, (), close), {}
        while self._pending:
            name, target, path, close = self._pending.pop()
            definitions[name] = self._visit(target, path, close)
        if not self._follows_all_references:  # They would no longer find their targets.
            return Rewritten(self._root, self._doubts)
        return Rewritten(schema | ({"$defs": definitions} if definitions else {}), self._doubts)

    def _visit(self, source: Any, path: Path, close: bool) -> Any:
        if isinstance(source, bool):
            return source
        self._reader.spend()
        if isinstance(source, dict):  # Some clients write null for a keyword that is not set.
            source = {k: v for k, v in source.items() if v is not None or k == "const"}
        _check(source, path)
        if path and not str(source.get("$id", "#")).startswith("#"):
            self._follows_all_references = False  # Those within it start from there.
        schema = {k: v for k, v in source.items() if k not in ("$defs", "definitions", "$id")}

        # Of several schemas for one object, each would shut out the others' properties.
        describers = len(source.get("allOf", ())) + sum(
            keyword in source for keyword in ("properties", "$ref", "anyOf", "oneOf")
        )
        left_out = separate(source, self._reader) if "oneOf" in source else None
        for keyword, value in schema.items():
            # Closing a branch of oneOf would hide from llguidance that it overlaps another.
            stays_open = describers > 1 or (keyword == "oneOf" and left_out is None)
            inner = close and not (keyword in _SAME_VALUE and stays_open)
            schema[keyword] = self._within(keyword, value, (*path, keyword), inner)

        if "oneOf" in source:
            self._one_of(schema, left_out, path)
        if schema.pop("format", None) and "string" in self._reader.types(source):
            _require(schema, _format(source["format"], path))
        if schema.pop("uniqueItems", False) and "array" in self._reader.types(source):
            _require(schema, self._unique_items(source, path))
        if schema.pop("propertyNames", True) is not True:
            self._property_names(schema, source["propertyNames"], path)
        elif close and ("properties" in source or describers > 1):
            self._close(schema, source, is_root=not path)
        self._note_doubts(source, path)
        return schema

    def _within(self, keyword: str, value: Any, path: Path, close: bool) -> Any:
        """A keyword's value, with the schemas in it rewritten."""
        if keyword == "$ref":
            return self._reference(value, path, close)
        if keyword in keywords.MAPS:
            return {name: self._visit(item, (*path, name), close) for name, item in value.items()}
        if keyword in keywords.LISTS or (keyword == "items" and isinstance(value, list)):
            return [self._visit(item, (*path, at), close) for at, item in enumerate(value)]
        return self._visit(value, path, close) if keyword in keywords.ONE_SCHEMA else value

    def _reference(self, reference: str, path: Path, close: bool) -> str:
        if (found := self._reader.find(reference)) is None:
            self._follows_all_references = False
            problem = f"is {quote(reference)}, which is not in this schema. Define it under $defs."
            sign = reference.removeprefix("#").partition("#")[0]
            self._doubts.append(Doubt(f"'{sign[:80]}", _about(path, problem)))
            return reference
        place, target = found
        if (place, close) not in self._names:
            name = self._names[place, close] = f"d{len(self._names)}"
            self._pending.append((name, target, place, close))
        return f"#/$defs/{self._names[place, close]}"

    def _one_of(self, schema: Schema, left_out: list[list[str]] | None, path: Path) -> None:
        if left_out is None:
            self._doubts.append(Doubt("oneOf constraints", _about((*path, "oneOf"), _OVERLAP)))
            return
        branches = [
            {"allOf": [branch, {"type": "object", "properties": dict.fromkeys(names, False)}]}
            if names
            else branch
            for branch, names in zip(schema.pop("oneOf"), left_out, strict=True)
        ]
        _require(schema, {"anyOf": branches})

    def _unique_items(self, source: Schema, path: Path) -> Schema:
        """A grammar cannot remember what it has written, so it gets a list of all the arrays."""
        if source.get("maxItems", 2) < 2:
            return {}
        listed = None if "prefixItems" in source else self._reader.values(source.get("items"))
        if listed is not None and len(listed) <= _MOST_SETS:
            self._reader.spend(len(listed) ** 2 // 64)
            values = [value for at, value in enumerate(listed) if value not in listed[:at]]
            most = min(len(values), int(source.get("maxItems", len(values))))
            sizes = range(int(source.get("minItems", 0)), most + 1)
            # In any order if that is few enough, or else in the enum's.
            for count, arrange in ((perm, permutations), (comb, combinations)):
                if (total := sum(count(len(values), size) for size in sizes)) <= _MOST_SETS:
                    self._reader.spend(total * most)
                    return {"enum": [list(row) for size in sizes for row in arrange(values, size)]}
        raise _refusal(
            (*path, "uniqueItems"),
            "can be enforced only for items from a short enum. Remove it (in Pydantic, use a list "
            "in place of a set), and drop repeats from the answer.",
        )

    def _property_names(self, schema: Schema, rule: Any, path: Path) -> None:
        """As `properties` or `patternProperties`, with no others allowed."""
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
        names = self._reader.declared(source)
        # Within a schema, an object that names no property is a map with any keys.
        if names is not None and len(names) >= max(source.get("minProperties", 0), not is_root):
            own = schema.get("properties", {})
            schema["properties"] = own | {name: True for name in names if name not in own}
            schema["additionalProperties"] = False

    def _note_doubts(self, source: Schema, path: Path) -> None:
        def note(sign: str, keyword: str, problem: str) -> None:
            self._doubts.append(Doubt(sign, _about((*path, keyword), problem)))

        regex = "is no regex that can be enforced. Write it without look-around or back-references."
        patterns = [("patternProperties", name) for name in source.get("patternProperties", ())]
        for keyword, pattern in [*patterns, ("pattern", source.get("pattern"))]:
            if pattern:
                note(f"regex parse error: {' '.join(pattern[:100].split())}", keyword, regex)
        optional = source.get("properties", {}).keys() - source.get("required", ())
        for keyword in {"minProperties", "maxProperties"} & source.keys() if optional else ():
            problem = "cannot count optional properties. Remove it, or make them required."
            note("min/maxProperties", keyword, problem)
        for low, high in keywords.RANGES:
            if low in source and source[low] > source.get(high, source[low]):
                note("Unsatisfiable", low, f"is above {high}, so that no value fits. Lower it.")
        if source.get("uniqueItems"):
            note("too large", "uniqueItems", "makes the grammar too large. Remove it.")
        if source.get("enum") == []:
            note("Unsatisfiable", "enum", "is empty, so that no value fits. List at least one.")


def _check(schema: object, path: Path) -> None:
    if not isinstance(schema, dict):
        example = json.dumps({"type": schema if schema in keywords.TYPES else "string"})
        raise _refusal(path, f"must be a schema, such as {example}, not {quote(schema)}.")
    for keyword, value in schema.items():
        if keyword in keywords.WAYS_OUT:
            raise _refusal((*path, keyword), f"cannot be enforced. {keywords.WAYS_OUT[keyword]}.")
        if keyword == "x-guidance":  # It could make llguidance skip keywords without a word.
            raise _refusal((*path, keyword), "is not supported. Remove it.")
        if (rule := keywords.VALUES.get(keyword)) and not rule[0](value):
            raise _refusal((*path, keyword), f"must be {rule[1]}, not {quote(value)}.")


def _format(name: str, path: Path) -> Schema:
    if name in keywords.OWN_FORMATS:
        return {"format": name}
    if name in keywords.FORMATS:
        return keywords.FORMATS[name]
    problem = f"is {quote(name)}, which cannot be enforced. Remove it, or give a pattern instead."
    raise _refusal((*path, "format"), problem)


def _as_pattern(limits: Schema) -> str | None:
    """One regex for these limits on a text, if there is a simple one."""
    lengths = limits.get("minLength", 0), limits.get("maxLength", "")
    if limits.keys() <= {"minLength", "maxLength"}:
        return "^.{{{},{}}}$".format(*lengths)
    if limits == {"format": "uuid"}:
        return keywords.UUID
    if limits.keys() == {"format"}:
        limits = keywords.FORMATS.get(str(limits["format"]), limits)
    return str(limits["pattern"]) if limits.keys() == {"pattern"} else None


def _require(schema: Schema, more: Schema) -> None:
    if schema.keys() & more.keys():
        schema["allOf"] = [*schema.get("allOf", ()), more]
    else:
        schema |= more


def _about(path: Path, problem: str) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{str(step)[:80]}" for step in path)
    return f"{''.join(steps).removeprefix('.')[-300:]} {problem}"


def _refusal(path: Path, problem: str) -> InvalidRequest:
    return InvalidRequest(_about(path, problem))

"""Answers questions about the parts of one JSON schema, following its references."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urljoin

from ...errors import InvalidRequest
from .schema_keywords import MAPS, TYPES, Schema

Path = tuple[str | int, ...]

_MOST_STEPS = 200_000  # References can make a small schema stand for a huge one.
_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class Effort:
    """Bounds the work for all the schemas of one request."""

    def __init__(self) -> None:
        self._steps = 0

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise InvalidRequest("there is too much to check. Use fewer branches and properties.")


class SchemaReader:
    """Treats malformed parts as unconstrained. The rewriter refuses them when it reaches them."""

    def __init__(self, root: Schema, effort: Effort) -> None:
        self._root, self.spend = root, effort.spend

    def find(self, reference: object) -> tuple[Path, Any] | None:
        """Returns the path and target of a reference such as "#/$defs/City", or None."""
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        steps = [s.replace("~1", "/").replace("~0", "~") for s in unquote(reference).split("/")[1:]]
        target: Any = self._root
        try:
            for step in steps:
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
        return tuple(steps), target

    def parts(self, schema: object, through: tuple[str, ...] = ("allOf",)) -> Iterator[Schema]:
        """Yields `schema` and the schemas for the same value, under $ref or a `through` keyword."""
        pending, seen = [schema], set()
        while pending:
            self.spend()
            if (part := pending.pop()) is False:
                yield {"enum": []}  # Like `false`, this allows no value.
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                for keyword in through:
                    pending += reversed(_get(part, keyword, list))
                if found := self.find(part.get("$ref")):
                    pending.append(found[1])

    def values(self, schema: object) -> list[Any] | None:
        """Returns a list that includes every value that `schema` allows, or None if it has none."""
        for part in self.parts(schema):
            if "const" in part:
                return [part["const"]]
            if isinstance(part.get("enum"), list):
                self.spend(len(part["enum"]))
                return list(part["enum"])
            if part.get("type") == "boolean":
                return [True, False]
        return None

    def types(self, schema: object) -> set[str]:
        """Returns the JSON types that `schema` may allow. Integers count as numbers."""
        types = set(TYPES) - {"integer"}
        for part in self.parts(schema):
            if named := part.get("type"):
                names = named if isinstance(named, list) else [named]
                types &= {"number" if name == "integer" else str(name) for name in names}
        if (values := self.values(schema)) is not None:
            types &= {_TYPE_OF.get(type(value), "array") for value in values}
        return types

    def required(self, schema: object) -> list[str]:
        names = [str(name) for part in self.parts(schema) for name in _get(part, "required", list)]
        self.spend(len(names))
        return names

    def property(self, schema: object, name: str) -> Any:
        """The schema of one property's value."""
        rules = [
            _get(part, "properties", dict).get(
                name, "patternProperties" in part or part.get("additionalProperties", True)
            )
            for part in self.parts(schema)
        ]
        return {"allOf": rules}

    def declared(self, schema: Schema) -> list[str] | None:
        """Returns the properties that `schema` or any branch names.

        Returns None if one of them also has a rule for other properties.
        """
        names: list[str] = []
        for part in self.parts(schema, ("allOf", "anyOf", "oneOf")):
            if part.keys() & {"additionalProperties", "patternProperties", "propertyNames"}:
                return None
            names += [*_get(part, "properties", dict), *map(str, _get(part, "required", list))]
        self.spend(len(names))
        return list(dict.fromkeys(names))


def with_local_references(root: Schema) -> Schema:
    """Returns a copy in which references by `$id` and `$anchor` are pointers from the root."""
    pointers: dict[str, str] = {"": "#"}
    references: list[tuple[Schema, str]] = []

    def copy(value: Any, base: str, pointer: str, is_schema: bool) -> Any:
        if isinstance(value, list):
            return [copy(item, base, f"{pointer}/{at}", True) for at, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        name = _get(value, "$id", str) or _get(value, "id", str) * (pointer == "#")  # draft 4's $id
        if is_schema and name:
            pointers[(uri := _resolve(base, name)).removesuffix("#")] = pointer
            base = uri.partition("#")[0]
        if is_schema and (anchor := _get(value, "$anchor", str)):
            pointers[f"{base}#{anchor}"] = pointer
        found = dict(value)
        for key in value.keys() - (("const", "enum") if is_schema else ()):
            step = key.replace("~", "~0").replace("/", "~1").replace("%", "%25")
            holds_names = is_schema and key in (*MAPS, "$defs", "definitions")
            found[key] = copy(value[key], base, f"{pointer}/{step}", not holds_names)
        if is_schema and (reference := _get(value, "$ref", str)):
            references.append((found, _resolve(base, reference)))
        return found

    result: Schema = copy(root, "", "#", True)
    for schema, uri in references:
        base, _, fragment = uri.partition("#")
        if uri in pointers:
            schema["$ref"] = pointers[uri]
        elif base in pointers and fragment[:1] in "/":
            schema["$ref"] = pointers[base] + fragment
    return result


def _resolve(base: str, uri: str) -> str:
    try:
        return base + uri if uri.startswith("#") else urljoin(base, uri)
    except ValueError:  # A malformed URI then matches no schema.
        return uri


def _get(schema: Schema, keyword: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(keyword), kind) else kind()

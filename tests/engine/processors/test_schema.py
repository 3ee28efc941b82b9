import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import UUID4, Base64Bytes, Field, IPvAnyAddress, SecretStr, TypeAdapter

from hornbeam.engine.errors import InvalidRequest
from hornbeam.engine.processors.schema import rewrite
from tests.engine.rig import processor

FLAG = {"type": "boolean"}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


def record(*required, **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def generate(rig, schema, **params):
    chain = [processor("json_schema", schema=schema)]
    return rig().generate("Answer:", logits_processors=chain, max_tokens=400, **params).outputs


def short(kind):
    return Annotated[kind, Field(json_schema_extra={"maxLength": 8})]


def few(kind):
    return Annotated[kind, Field(min_length=1, max_length=1)]


@pytest.mark.parametrize(
    "kind",
    [
        UUID4,
        short(Path),
        short(SecretStr),
        short(Base64Bytes),
        IPvAnyAddress,
        set[Colour],
        set[Literal[1, 2, 3, 4]],  # the most in any order
        set[Literal[1, 2, 3, 4, 5, 6, 7]],  # the most in the enum's
        few(set[Literal[1, 2, 3]]),
        dict[Literal["a", "b"], bool],
        dict[Colour, bool],
        few(dict[UUID, bool]),
        few(dict[Annotated[str, Field(max_length=2)], bool]),
    ],
)
def test_pydantic_reads_every_output_for_its_types(rig, kind):
    adapter = TypeAdapter(kind)
    schema = adapter.json_schema()
    for output in generate(rig, schema, temperature=1.5, n=6, seed=0):
        jsonschema.validate(json.loads(output.text), schema)
        adapter.validate_json(output.text)


def test_a_set_of_an_enum_has_every_arrangement_and_no_repeat(rig):
    outputs = generate(rig, TypeAdapter(set[Colour]).json_schema(), beam_width=32)
    expected = [[], ["blue"], ["blue", "red"], ["red"], ["red", "blue"]]
    assert sorted(json.loads(output.text) for output in outputs) == expected


def test_overlapping_objects_of_one_of_are_kept_apart(rig):
    schema = record(a={"const": 1}, b={"const": 2}) | {"additionalProperties": False}
    schema["oneOf"] = [{"required": ["a"]}, {"required": ["b"]}]
    texts = {output.text for output in generate(rig, schema, beam_width=16)}
    assert texts == {'{"a": 1}', '{"b": 2}'}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("string", r'properties.name must be a schema, such as \{"type": "string"\}'),
        ({"type": "str"}, "properties.name.type must be one of array, boolean"),
        ({"required": True}, "properties.name.required must be a list"),
        (TypeAdapter(set[str]).json_schema(), "properties.name.uniqueItems .* use a list"),
        ({"items": {"not": FLAG}}, "properties.name.items.not cannot be enforced. Say"),
        ({"format": "regex"}, "properties.name.format is 'regex'.* give a pattern"),
        ({"pattern": "a(?=b)"}, "properties.name.pattern .* without look-around"),
        ({"$ref": "#/$defs/absent"}, r"properties.name.\$ref .* Define it"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "properties.name.minimum is above"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "properties.name.oneOf .*Use anyOf"),
        ({"propertyNames": {"format": "date"}}, "properties.name.propertyNames .* List the names"),
        (record(a=FLAG, b=FLAG, c=FLAG) | {"maxProperties": 2}, "properties.name.maxProperties"),
    ],
)
def test_an_error_names_the_property_and_a_way_out(rig, schema, message):
    with pytest.raises(InvalidRequest, match=f"^json_schema: {message}"):
        generate(rig, record("name", name=schema))


def test_an_error_behind_a_reference_names_the_definition():
    schema = {"items": {"$ref": "#/$defs/Tag"}, "$defs": {"Tag": {"anyOf": [FLAG, 3]}}}
    with pytest.raises(InvalidRequest, match=r"^\$defs.Tag.anyOf\[1\] must be a schema"):
        rewrite(schema)


BASE = {"$defs": {"Base": record(a=FLAG)}}
A, AB, AZ = {"a": True}, {"a": True, "b": True}, {"a": True, "z": True}


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        (record(a=FLAG), [{}, A], [AZ]),
        (record(a=FLAG) | {"required": None}, [{}, A], [AZ]),
        (record("b", a=FLAG), [AB], [AB | AZ]),
        (record(a=FLAG) | {"additionalProperties": True}, [AZ], []),
        (record(a=FLAG) | {"patternProperties": {"^b": FLAG}}, [AB], [AZ]),
        (record(map={"type": "object"}), [{"map": AZ}], [A]),
        (
            record(rows={"items": {"$ref": "#/$defs/Base"}}) | BASE,
            [{"rows": [A]}],
            [{"rows": [AZ]}],
        ),
        ({"allOf": [{"$ref": "#/$defs/Base"}, record(b=FLAG)]} | BASE, [AB], [AZ]),
        ({"anyOf": [record(a=FLAG), record(b=FLAG)]}, [A, {"b": True}], [AB]),
        (record(a=FLAG, next={"$ref": "#"}), [{"next": {"next": A}}], [{"next": AZ}]),
    ],
)
def test_declared_only_shuts_out_other_properties_unless_the_schema_allows_them(
    schema, allowed, refused
):
    fits = jsonschema.Draft202012Validator(rewrite(schema, declared_only=True).schema).is_valid
    assert all(map(fits, allowed))
    assert not any(map(fits, refused))

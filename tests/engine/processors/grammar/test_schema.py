import json
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pytest
from pydantic import UUID4, Base64Bytes, Field, IPvAnyAddress, SecretStr, TypeAdapter

from hornbeam.engine.errors import InvalidRequest
from hornbeam.engine.processors.grammar.schema import rewrite
from hornbeam.engine.processors.grammar.schema_reader import Effort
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
        ({"pattern": "a(?=b)"}, "properties.name.pattern .*look-around.* at character 2"),
        ({"$ref": "#/$defs/absent"}, r"properties.name.\$ref .* Define it"),
        (
            {"type": "integer", "minimum": 3, "maximum": 2},
            "properties.name allows no value.*minimum",
        ),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "properties.name.oneOf .*Use anyOf"),
        ({"propertyNames": {"format": "ipv6"}}, "properties.name.propertyNames .* List the names"),
        ({"pattern": "^[A-Z{3}$"}, "properties.name.pattern .*unclosed character class, at char"),
        ({"enum": [1234567890123456789]}, "properties.name.enum has 1234567890123456789"),
        ({"const": {"n": [1e23]}}, "properties.name.const has 1e.23"),
        ({"const": 0.12499999999999999}, "properties.name.const has 0.12499999999999999"),
        ({"minimum": 2**53 + 1}, "properties.name.minimum has 9007199254740993"),
        ({"type": "integer", "enum": ["1"]}, "properties.name allows no value"),
        (
            record("cty", city=FLAG) | {"additionalProperties": False},
            "properties.name.required names 'cty', .* Did you mean city",
        ),
        ({"propertes": {}}, "properties.name.propertes is no keyword. Did you mean properties"),
        (record() | {"require": []}, "properties.name.require .* Did you mean required"),
        ({"type": "string", "maxlength": 3}, "properties.name.maxlength .* mean maxLength"),
        ({"type": "integer", "max": 3}, "properties.name.max .* mean maximum"),
        ({"customer": "string"}, "properties.name.customer is no keyword. A property goes in"),
        ({"type": "object", "paid": FLAG}, "properties.name.paid is no keyword. A property"),
        ({"name": "a", "strict": True, "schema": FLAG}, "properties.name.name .* under schema"),
        (record(a=FLAG, b=FLAG, c=FLAG) | {"maxProperties": 2}, "properties.name.maxProperties"),
    ],
)
def test_an_error_names_the_property_and_a_way_out(rig, schema, message):
    with pytest.raises(InvalidRequest, match=f"^json_schema: {message}"):
        generate(rig, record("name", name=schema))


def test_annotations_pass(rig):
    notes = {"title": "string", "x-unit": FLAG, "examples": [{"type": 1}], "desc": "A flag"}
    notes |= {"bsonType": "bool", "dtype": "bool", "optional": True, "errorMessage": {"type": "No"}}
    assert {o.text for o in generate(rig, FLAG | notes, beam_width=8)} == {"true", "false"}


def test_references_by_id_and_anchor_are_rewritten_too(rig):
    day = {"$anchor": "day", "type": "string", "format": "date", "pattern": "^2023-02-2[89]$"}
    inner = {"$id": "days.json", "$ref": "#day", "$defs": {"Day": day}}
    schema = {"$id": "https://example.com/a.json", "$ref": "days.json", "$defs": {"Days": inner}}
    assert [output.text for output in generate(rig, schema, beam_width=8)] == ['"2023-02-28"']


@pytest.mark.parametrize("params", [{"beam_width": 16}, {"temperature": 2, "n": 16, "seed": 0}])
def test_no_key_is_repeated(rig, params):
    schema = {"type": "object", "minProperties": 2, "maxProperties": 2}
    schema |= {"patternProperties": {"^[ab]$": {"const": 1}}, "additionalProperties": False}
    texts = {output.text for output in generate(rig, schema, **params)}
    assert texts <= {'{"a": 1, "b": 1}', '{"b": 1, "a": 1}'}


def test_a_narrowed_schema_proves_nothing(rig):
    def proven(kind):
        chain = [processor("json_schema", schema=TypeAdapter(few(kind)).json_schema() | sizes)]
        return rig().generate("Answer:", beam_width=64, logits_processors=chain).proven

    sizes = {"minItems": 4, "maxItems": 4}
    assert proven(set[Literal[1, 2, 3, 4]]) > 0  # in any order
    assert proven(set[Literal[1, 2, 3, 4, 5, 6]]) is None  # only in the enum's


def test_an_error_behind_a_reference_names_the_definition():
    schema = {"items": {"$ref": "#/$defs/Tag"}, "$defs": {"Tag": {"anyOf": [FLAG, 3]}}}
    with pytest.raises(InvalidRequest, match=r"^\$defs.Tag.anyOf\[1\] must be a schema"):
        rewrite(schema, Effort())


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
    closed = rewrite(schema | {"x-guidance": {"declared_only": True}}, Effort())
    fits = jsonschema.Draft202012Validator(closed.schema).is_valid
    assert all(map(fits, allowed))
    assert not any(map(fits, refused))

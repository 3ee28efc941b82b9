"""OpenAI's and vLLM's ways to ask for structured output, each as one of the built-in processors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...engine.errors import InvalidRequest
from .body import Body, Items, Json, Neutral, expects, parse_json

_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Format:
    """The processor that a request's `field` stands for."""

    field: str
    name: str
    args: Json
    # For a grammar built from several request fields, this maps each rule to its field.
    fields: Mapping[str, str] | None = None
    # Whether to strip the space that joins the answer to the prompt.
    is_bare: bool = False

    def restate(self, error: InvalidRequest) -> InvalidRequest:
        """Restates the processor's error as an error of the field that the client actually sent."""
        name, _, message = error.message.partition(": ")
        if (error.param, name) != ("logits_processors", self.name):
            return error
        rule, _, problem = message.partition(": ")
        if self.fields and rule in self.fields:
            return InvalidRequest(f"{self.fields[rule]}: {problem}", self.fields[rule])
        return InvalidRequest(f"{self.field}: {message}", self.field)


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None  # The schema is always enforced.


def json_format(field: str, kind: str, schema: Json | None) -> Format | None:
    """Returns the format for OpenAI's json_object or json_schema, or None for text."""
    if (kind == "json_schema") != (schema is not None):
        message = f"{field} takes a schema with the type json_schema, and only with it."
        raise InvalidRequest(message, field)
    if kind == "text":
        return None
    return Format(field, "json_schema", {"schema": _ANY_OBJECT if schema is None else schema})


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def format(self) -> Format | None:
        schema = self.json_schema.definition if self.json_schema else None
        return json_format("response_format", self.type, schema)


class StructuredOutputs(Body):
    neutral: ClassVar[Neutral] = {
        "disable_any_whitespace": (True, False),  # One fixed style satisfies both.
        "disable_additional_properties": (False,),
    }

    choice: Items[str] | None = None
    regex: str | None = None
    definition: Annotated[Json | str, expects("a schema")] | None = Field(None, alias="json")
    json_object: bool = False

    def format(self) -> Format:
        field, schema = "structured_outputs", self.definition
        if len(self.model_fields_set - {"json_object"}) + self.json_object != 1:
            message = f"{field} takes exactly one of choice, regex, json and json_object."
            raise InvalidRequest(message, field)
        if self.choice is not None:
            if any(choice[:1].isspace() for choice in self.choice):  # They bring their own space.
                return Format(field, "catalog", {"entries": self.choice, "prefix": ""})
            return Format(field, "catalog", {"entries": self.choice}, is_bare=True)
        if self.regex is not None:
            return Format(field, "regex", {"pattern": self.regex})
        if isinstance(schema, str):
            schema = parse_json(schema, f"{field}.json")
        return Format(field, "json_schema", {"schema": _ANY_OBJECT if self.json_object else schema})

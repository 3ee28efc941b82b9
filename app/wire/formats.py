"""OpenAI's and vLLM's ways to ask for structured output, each as one of the built-in processors."""

import re
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal
from uuid import uuid4

from pydantic import Field

from ...engine.errors import InvalidRequest, nearest, quote
from .body import Body, Items, Json, Neutral, expects, parse_json

_CALL = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"]+)"\s*,\s*"arguments"\s*:\s*')
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def _processor(name: str, /, **args: object) -> Json:
    return {"name": name, "args": args}


class NamedSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: Json = Field(alias="schema")
    strict: bool | None = None  # The schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def processor(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest(
                "response_format.json_schema goes with the type json_schema, and only with it.",
                "response_format",
            )
        if self.type == "text":
            return None
        schema = self.json_schema.definition if self.json_schema else {"type": "object"}
        return _processor("json_schema", schema=schema)


class StructuredOutputs(Body):
    neutral: ClassVar[Neutral] = {
        "disable_any_whitespace": (True, False),  # One fixed style satisfies both.
        "disable_additional_properties": (False,),
    }

    choice: Items[str] | None = None
    regex: str | None = None
    definition: Annotated[Json | str, expects("a schema")] | None = Field(None, alias="json")

    def processor(self) -> Json:
        if len(self.model_fields_set) != 1:
            raise InvalidRequest(
                "structured_outputs takes exactly one of choice, regex and json.",
                "structured_outputs",
            )
        if self.choice is not None:
            return _processor("catalog", entries=self.choice, prefix="")
        if self.regex is not None:
            return _processor("regex", pattern=self.regex)
        schema = self.definition
        if isinstance(schema, str):
            schema = parse_json(schema, "structured_outputs.json")
        return _processor("json_schema", schema=schema)


class FunctionName(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # The schema is always enforced.


class Tool(Body):
    type: Literal["function"]
    function: Function


Tools = Annotated[Items[Tool], Field(max_length=128)]


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


ToolChoice = Annotated[
    Literal["none", "auto", "required"] | NamedTool,
    expects('"none", "required" or {"type": "function", "function": {"name": ...}}'),
]


@dataclass(frozen=True)
class ForcedCall:
    """The functions of which the model must call one. If there are several, it names its pick."""

    functions: list[Function]

    @staticmethod
    def of(tools: list[Tool], choice: ToolChoice) -> "ForcedCall | None":
        functions = {tool.function.name: tool.function for tool in tools}
        if len(functions) < len(tools):
            raise InvalidRequest("Two tools have the same name.", "tools")
        if choice == "none" or (choice == "auto" and not tools):
            return None
        if isinstance(choice, NamedTool):
            if (name := choice.function.name) in functions:
                return ForcedCall([functions[name]])
            problem = f"names {quote(name)}, which is not in tools. {nearest(name, functions)}"
        elif choice == "auto":
            problem = '"auto", the default, is not supported. Use "required", "none" or a function.'
        elif tools:
            return ForcedCall(list(functions.values()))
        else:
            problem = '"required" needs tools.'
        raise InvalidRequest(f"tool_choice {problem}", "tool_choice")

    def processor(self) -> Json:
        if len(self.functions) == 1:
            return _processor("json_schema", schema=self.functions[0].parameters or _NO_ARGUMENTS)
        return _processor("json_schema", schema={"anyOf": [_call(f) for f in self.functions]})

    def parse(self, text: str, complete: bool) -> Json | None:
        """The call in an output. None if it was cut off before the function's name ended."""
        if len(self.functions) == 1:
            name, arguments = self.functions[0].name, text
        elif opening := _CALL.match(text):
            name, arguments = opening[1], text[opening.end() :]
            arguments = arguments.rstrip().removesuffix("}") if complete else arguments
        else:
            return None
        function = {"name": name, "arguments": arguments}
        return {"id": f"call_{uuid4().hex[:24]}", "type": "function", "function": function}


def _call(function: Function) -> Json:
    # With an `$id` of its own, a nested schema's `#/$defs/...` still point into itself.
    arguments = {"$id": f"urn:function:{function.name}", **(function.parameters or _NO_ARGUMENTS)}
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }

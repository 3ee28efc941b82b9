"""Function tools, as a request gives them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from ...engine.errors import InvalidRequest, nearest, quote
from .body import Body, Items, Json, expects
from .messages import CACHE_HINTS

MAX_TOOLS = 128
Mode = Literal["none", "auto", "required"]


def only_functions(tool: object) -> object:
    """Refuses other tool types first, since the remaining fields depend on the type."""
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise ValueError(f"has the type {quote(tool['type'])}; only function tools are supported")
    return tool


class FunctionName(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,128}$")


class Function(FunctionName):
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None  # The schema is always enforced.

    def for_template(self) -> Json:
        function = self.model_dump(include=set(Function.model_fields), exclude_none=True)
        return {"type": "function", "function": function}


class Tool(Body):
    labels = CACHE_HINTS

    type: Literal["function"]
    function: Function


Tools = Annotated[
    Items[Annotated[Tool, BeforeValidator(only_functions)]], Field(max_length=MAX_TOOLS)
]


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedTool], Field(min_length=1, max_length=MAX_TOOLS)]


class SomeTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[
    Mode | NamedTool | SomeTools,
    expects(
        '"auto", "none", "required", {"type": "function", "function": {"name": ...}} '
        'or {"type": "allowed_tools", "allowed_tools": ...}'
    ),
]


@dataclass(frozen=True)
class Offer:
    """The functions that the model is shown, and which of them it may or must call."""

    functions: list[Function]
    mode: Mode
    names: list[str] | None = None  # None is all
    schema_field: str = "function.parameters"  # where a tool has its schema, for errors

    @staticmethod
    def of(tools: list[Tool], choice: ToolChoice) -> "Offer":
        functions = [tool.function for tool in tools]
        if isinstance(choice, NamedTool):
            return Offer(functions, "required", [choice.function.name])
        if isinstance(choice, SomeTools):
            allowed = choice.allowed_tools
            return Offer(functions, allowed.mode, [tool.function.name for tool in allowed.tools])
        return Offer(functions, choice)

    def __post_init__(self) -> None:
        known = {function.name for function in self.functions}
        if len(known) < len(self.functions):
            raise InvalidRequest("Two tools have the same name.", "tools")
        for name in self.names or ():
            if name not in known:
                problem = f"names {quote(name)}, which is not in tools. {nearest(name, known)}"
                raise InvalidRequest(f"tool_choice {problem}", "tool_choice")
        if self.mode == "required" and not known:
            raise InvalidRequest('tool_choice "required" needs tools.', "tool_choice")

    @property
    def callable(self) -> dict[int, Function]:
        """The functions that the model may call, by their index in `tools`."""
        functions = () if self.mode == "none" else self.functions
        return {at: f for at, f in enumerate(functions) if not self.names or f.name in self.names}

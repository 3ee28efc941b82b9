"""The request of /v1/responses. It is a chat with other field names, and translates as one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...engine.errors import InvalidRequest
from ...engine.tokenizer.tools import ToolSupport
from .body import Body, Items, Json, Neutral, expects
from .formats import json_format
from .messages import CACHE_HINTS, Message
from .openai import Translation, TurnFields
from .response_items import Input, as_messages
from .search import Integer
from .tools import MAX_TOOLS, Function, FunctionName, Mode, Offer, only_functions

_NO_STATE = "Nothing is stored: send the earlier items again in input."


class FunctionTool(Function):
    neutral: ClassVar[Neutral] = {"defer_loading": (False,), "async": (False,)}
    labels = CACHE_HINTS

    type: Literal["function"]


class NamedFunction(FunctionName):
    type: Literal["function"]


class SomeFunctions(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedFunction], Field(min_length=1, max_length=MAX_TOOLS)]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None  # The schema is always enforced.


class Text(Body):
    neutral: ClassVar[Neutral] = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text", schema=None)


class Reasoning(Body):
    """Hornbeam has no say in how much a model reasons."""

    neutral: ClassVar[Neutral] = {"effort": ("none",), "summary": ("auto",), "context": ("auto",)}


class ResponsesRequest(TurnFields):
    neutral: ClassVar[Neutral] = {
        **TurnFields.neutral,
        "background": (False,),
        "truncation": ("disabled",),
        "context_management": ([],),
        "moderation": (),
    }
    misplaced: ClassVar[Mapping[str, str]] = {
        "previous_response_id": _NO_STATE,
        "conversation": _NO_STATE,
        "prompt": "No prompts are stored: send input and instructions.",
        "messages": "Send them as input.",
        "response_format": "Use text.format.",
        "max_completion_tokens": "Use max_output_tokens.",
    }

    input: Input
    instructions: str | None = None
    max_output_tokens: Integer | None = None
    text: Text = Text()
    tools: Items[Annotated[FunctionTool, BeforeValidator(only_functions)]] = Field(
        default=[], max_length=MAX_TOOLS
    )
    tool_choice: Annotated[
        Mode | NamedFunction | SomeFunctions,
        expects(
            '"auto", "none", "required", {"type": "function", "name": ...} '
            'or {"type": "allowed_tools", ...}'
        ),
    ] = "auto"
    max_tool_calls: int | None = Field(default=None, ge=1)  # There is never more than one.
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = Field(
        default=[]
    )
    """Nothing is encrypted, so the second adds nothing."""
    reasoning: Reasoning | None = None

    def translate(self, support: ToolSupport) -> Translation:
        if self.n != 1:
            message = "n must be 1: a response holds the best output. A chat completion has more."
            raise InvalidRequest(message, "n")
        if self.stream_options.continuous_usage_stats:
            name = "stream_options.continuous_usage_stats"
            raise InvalidRequest(f"{name} has no meaning here: the last event has the usage.", name)
        messages = as_messages(self.input)
        if self.instructions:
            messages.insert(0, Message(role="system", content=self.instructions))
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        asked = self.text.format
        return self._turn(
            messages,
            replace(self._offer(), schema_field="parameters"),
            support,
            self._format(json_format("text.format", asked.type, asked.definition)),
            max_tokens=self._length("max_output_tokens"),
            logprobs=self.top_logprobs if has_logprobs else None,
        )

    @contextmanager
    def own_names(self) -> Iterator[None]:
        """Renames the chat fields in errors to this request's `input` and `max_output_tokens`."""
        try:
            yield
        except InvalidRequest as error:
            if error.param == "messages":
                raise InvalidRequest(error.message, "input") from error
            if error.param == "max_tokens" and self.max_tokens is None:
                message = error.message.replace("max_tokens", "max_output_tokens")
                raise InvalidRequest(message, "max_output_tokens") from error
            raise

    def _offer(self) -> Offer:
        functions: list[Function] = list(self.tools)
        if isinstance(choice := self.tool_choice, NamedFunction):
            return Offer(functions, "required", [choice.name])
        if isinstance(choice, SomeFunctions):
            return Offer(functions, choice.mode, [tool.name for tool in choice.tools])
        return Offer(functions, choice)

"""Chats in OpenAI's shape, turned into what chat templates expect."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from ...engine.errors import InvalidRequest, quote
from ...engine.params import Chat
from .body import Body, Items, Json, Neutral

MAX_ITEMS = 10_000
# Hints for other servers' prompt caches. Hornbeam's prefix cache needs no hints.
CACHE_HINTS = frozenset({"cache_control", "prompt_cache_breakpoint"})
# The chat API has "text" and "refusal". The Responses API has all of these but "text".
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "refusal")


class TextPart(Body):
    labels = CACHE_HINTS | {"annotations", "logprobs", "parsed", "id"}

    type: str = Field(examples=["text"])
    text: str


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    if len(content) > MAX_ITEMS:
        raise ValueError(f"takes at most {MAX_ITEMS} parts")
    return "\n".join(map(_text_of, content))


def _text_of(part: object) -> str:
    if isinstance(part, dict) and (kind := part.get("type", "text")) not in _TEXT_PARTS:
        raise ValueError(f"has a part of type {quote(kind)}; only text is supported")
    if isinstance(part, dict) and part.get("type") == "refusal":
        part = {"type": "text", "text": part.get("refusal")}
    try:
        return TextPart.read(part).text
    except InvalidRequest as error:
        raise ValueError('must be text, or a list of {"type": "text", "text": ...}') from error


Content = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


def _as_object(arguments: object) -> object:
    """Parses a call's arguments for the template. A model wrote them, so they may be cut or bad."""
    if not isinstance(arguments, str):
        return arguments
    try:
        text = arguments.strip() or "{}"
        value = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"arguments": arguments}


Arguments = Annotated[Json, BeforeValidator(_as_object, json_schema_input_type=str)]


class FunctionCall(Body):
    labels = frozenset({"parsed_arguments"})

    name: str
    arguments: Arguments


class ToolCall(Body):
    labels = CACHE_HINTS | {"index", "provider_specific_fields"}

    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    neutral: ClassVar[Neutral] = {"audio": (), "function_call": (), "images": ([],)}
    labels = CACHE_HINTS | {"annotations", "parsed", "provider_specific_fields", "thinking_blocks"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    """Stands for content."""
    reasoning_content: str | None = None
    """For the template, which may leave earlier reasoning out."""
    reasoning: str | None = None
    """Another name for reasoning_content."""

    def for_template(self) -> Json:
        message = self.model_dump(exclude_none=True, exclude={"refusal", "reasoning"})
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = self.content or self.refusal or ""
        if self.reasoning:
            message.setdefault("reasoning_content", self.reasoning)
        if not self.tool_calls:  # Templates treat even an empty list as a tool call.
            message.pop("tool_calls", None)
        return message


def count_items(messages: object) -> object:
    """Refuses too many messages, parts and calls before validation, which takes far longer."""
    if isinstance(messages, list):
        values = (v for message in messages if isinstance(message, dict) for v in message.values())
        if len(messages) + sum(len(v) for v in values if isinstance(v, list)) > MAX_ITEMS:
            raise ValueError(f"takes at most {MAX_ITEMS} messages, parts and tool calls in all")
    return messages


Messages = Annotated[Items[Message], Field(min_length=1), BeforeValidator(count_items)]


class TemplateFields(Body):
    """How to render a chat."""

    add_generation_prompt: bool | None = None
    """End with the opening of the assistant's turn. On unless the final message is continued."""
    continue_final_message: bool = False
    """Leave the final message open, and go on from it."""
    chat_template_kwargs: Json = Field(default={})
    """Further variables for the chat template."""

    def chat_of(self, messages: list[Message], tools: list[Json] | None = None) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message contradicts add_generation_prompt.", "add_generation_prompt"
            )
        return Chat(
            [message.for_template() for message in messages],
            tools or None,
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
            self.chat_template_kwargs,
        )


class ChatFields(TemplateFields):
    messages: Messages | None = None
    """A chat, in place of a prompt."""

    def chat(self, tools: list[Json] | None = None) -> Chat:
        return self.chat_of(self.messages or [], tools)

    def prompt_or_chat(
        self, prompt: str | list[int] | None, tools: list[Json] | None = None
    ) -> str | list[int] | Chat:
        if (prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if prompt is None:
            return self.chat(tools)
        self.refuse_chat_fields("a prompt")
        return prompt

    def refuse_chat_fields(self, given: str) -> None:
        for name in (*ChatFields.model_fields, "tools"):
            if getattr(self, name, None):
                raise InvalidRequest(f"{name} needs messages, not {given}.", name)

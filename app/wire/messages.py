"""Chats in OpenAI's shape, turned into what chat templates expect."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ...engine.errors import InvalidRequest, quote
from ...engine.params import Chat
from .body import Body, Items, Json, Neutral, parse_json

MAX_ITEMS = 10_000


class TextPart(Body):
    type: Literal["text"]
    text: str


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    if len(content) > MAX_ITEMS:
        raise ValueError(f"takes at most {MAX_ITEMS} parts")
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") != "text":
            raise ValueError(f"has a part of type {quote(part['type'])}; only text is supported")
    try:
        return "\n".join(TextPart.read(part).text for part in content)
    except InvalidRequest as error:
        raise ValueError('must be text, or a list of {"type": "text", "text": ...}') from error


Content = Annotated[str, BeforeValidator(_join_parts, json_schema_input_type=str | list[TextPart])]


class FunctionCall(Body):
    name: str
    # Templates take the object, not its JSON.
    arguments: Annotated[
        Json,
        BeforeValidator(
            lambda text: parse_json(text or "{}", "arguments") if isinstance(text, str) else text,
            json_schema_input_type=str,
        ),
    ]


class ToolCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    neutral: ClassVar[Neutral] = {
        "annotations": ([],),
        "refusal": (),
        "audio": (),
        "function_call": (),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


def _count_items(messages: object) -> object:
    """Before they are read, which takes far longer than counting them."""
    if isinstance(messages, list):
        values = (v for message in messages if isinstance(message, dict) for v in message.values())
        if len(messages) + sum(len(v) for v in values if isinstance(v, list)) > MAX_ITEMS:
            raise ValueError(f"takes at most {MAX_ITEMS} messages, parts and tool calls in all")
    return messages


Messages = Annotated[Items[Message], Field(min_length=1), BeforeValidator(_count_items)]


class ChatFields(Body):
    """A chat, and how to render it."""

    messages: Messages | None = None
    """A chat, in place of a prompt."""
    add_generation_prompt: bool | None = None
    """End with the opening of the assistant's turn. On unless the final message is continued."""
    continue_final_message: bool = False
    """Leave the final message open, and go on from it."""
    chat_template_kwargs: Json = Field(default={})
    """Further variables for the chat template."""

    def chat(self, tools: list[Json] | None = None) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest(
                "continue_final_message contradicts add_generation_prompt.", "add_generation_prompt"
            )
        return Chat(
            [message.for_template() for message in self.messages or ()],
            tools or None,
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
            self.chat_template_kwargs,
        )

    def prompt_or_chat(
        self, prompt: str | list[int] | None, tools: list[Json] | None = None
    ) -> str | list[int] | Chat:
        if (prompt is None) == (self.messages is None):
            raise InvalidRequest("Give either prompt or messages.", "prompt")
        if prompt is None:
            return self.chat(tools)
        for name in (*ChatFields.model_fields, "tools"):
            if getattr(self, name, None):
                raise InvalidRequest(f"{name} needs messages, not a prompt.", name)
        return prompt

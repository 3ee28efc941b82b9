"""The `input` of a request to /v1/responses, as the messages of a chat."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from ...engine.errors import quote
from .body import Body, Items
from .messages import Arguments, Content, FunctionCall, Message, ToolCall, count_items


class Item(Body):
    labels = frozenset({"id", "status", "type", "phase", "caller", "provider_specific_fields"})


class MessageItem(Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Item):
    labels = Item.labels | {"parsed_arguments"}

    call_id: str
    name: str
    arguments: Arguments


class ResultItem(Item):
    call_id: str
    name: str | None = None
    output: Content


class ReasoningItem(Item):
    labels = Item.labels | {"summary", "encrypted_content"}

    content: Content = ""


_KINDS: dict[str, type[Item]] = {
    "message": MessageItem,
    "function_call": CallItem,
    "function_call_output": ResultItem,
    "reasoning": ReasoningItem,
}
_AnyItem = MessageItem | CallItem | ResultItem | ReasoningItem


def _read_item(item: object) -> Item:
    kind = (item.get("type") if isinstance(item, dict) else None) or "message"
    if kind == "item_reference":
        raise ValueError("refers to a stored item, and nothing is stored. Send the item itself")
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"has the type {quote(kind)}; only {', '.join(_KINDS)} are supported")
    return _KINDS[kind].model_validate(item)


def _as_items(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("must be text, or a list of items")
    return [{"role": "user", "content": value}] if isinstance(value, str) else count_items(value)


Input = Annotated[
    Items[Annotated[Item, PlainValidator(_read_item, json_schema_input_type=_AnyItem)]],
    Field(min_length=1),
    BeforeValidator(_as_items, json_schema_input_type=str | list[_AnyItem]),
]


def as_messages(items: list[Item]) -> list[Message]:
    """Converts items to messages, merging an assistant's reasoning, text and calls into one."""
    messages: list[Message] = []
    names: dict[str, str] = {}  # function names, by call id

    def assistant(without: set[str]) -> Message:
        """Returns the last message if it is an assistant's without these fields, or adds one."""
        if (
            not messages
            or messages[-1].role != "assistant"
            or messages[-1].model_fields_set & without
        ):
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem() if item.content:
                turn = assistant(without={"reasoning_content", "content", "tool_calls"})
                turn.reasoning_content = item.content
            case MessageItem(role="assistant"):
                assistant(without={"content"}).content = item.content
            case MessageItem():
                messages.append(Message(role=item.role, content=item.content))
            case CallItem():
                names[item.call_id], turn = item.name, assistant(without=set())
                function = FunctionCall.model_construct(name=item.name, arguments=item.arguments)
                turn.tool_calls = turn.tool_calls or []
                turn.tool_calls.append(ToolCall.model_construct(id=item.call_id, function=function))
            case ResultItem():
                name = item.name or names.get(item.call_id)
                messages.append(
                    Message(role="tool", content=item.output, tool_call_id=item.call_id, name=name)
                )
    return messages

"""Tool calling in prompts: what a chat template supports, and a plain-text fallback."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import InvalidRequest
from ..params import Chat

Message = Mapping[str, Any]


@dataclass(frozen=True)
class CallForm:
    """The text around a call's function name and its arguments, which are one JSON object."""

    opening: str
    middle: str
    closing: str

    @property
    def marker(self) -> str:
        """What sets a call off from text, such as "<tool_call>". Empty if a call is bare JSON."""
        found = re.match(r"<[^<>\s]+>|\[[^][{\s]+]", self.opening)
        return found[0] if found else ""

    def write(self, name: str, arguments: str) -> str:
        return self.opening + name + self.middle + arguments + self.closing


PLAIN = CallForm('<tool_call>{"name": "', '", "arguments": ', "}</tool_call>")
_TOOLS = "You can call these tools:\n<tools>{}</tools>\nTo call one, reply in this format:\n{}"


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools, as seen by rendering a sample conversation."""

    shows_tools: bool = True
    shows_calls: bool = True  # whether it renders earlier calls and their results
    needs_short_ids: bool = False  # Mistral's templates need ids of nine letters or digits.
    form: CallForm | None = None  # the format of its calls, if their arguments are JSON

    def fit(self, chat: Chat) -> Chat:
        """Rewrites the parts of `chat` that the template would drop or refuse."""
        if not self.shows_tools:
            return in_plain_form(chat)
        if not self.shows_calls:
            return replace(chat, messages=_plain_calls(chat.messages))
        if self.needs_short_ids:
            return replace(chat, messages=list(map(_with_short_ids, chat.messages)))
        return chat


def involves_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        message.get("tool_calls") or message.get("role") == "tool" for message in chat.messages
    )


def in_plain_form(chat: Chat) -> Chat:
    """Rewrites tools, calls and results as ordinary message text, which every template shows."""
    messages = _plain_calls(chat.messages)
    if chat.tools:
        tools = _describe(chat.tools)
        first = messages[0] if messages else {}
        if first.get("role") == "system":
            messages[0] = _with_text(first, _text(first), tools)
        elif first.get("role") == "user":  # Some templates take no system message.
            messages[0] = _with_text(first, tools, _text(first))
        else:
            messages.insert(0, {"role": "system", "content": tools})
    return replace(chat, messages=messages, tools=None)


def _describe(tools: Sequence[Message]) -> str:
    lines = []
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, Mapping) else None
        if not isinstance(function, Mapping):
            raise InvalidRequest('A tool is {"type": "function", "function": {...}}.', "tools")
        shown = {key: value for key, value in function.items() if key != "strict"}
        lines.append(_json(shown, separators=(",", ":")))
    return _TOOLS.format("\n".join(lines), PLAIN.write("NAME", "{...}"))


def _plain_calls(messages: Sequence[Message]) -> list[Message]:
    """Rewrites tool calls as text, and tool results as user messages.

    Many templates need roles to alternate, so consecutive results are merged into one message,
    together with any user message that comes next.
    """
    turns: list[tuple[Message, list[str]]] = []  # each with the texts that replace its own, if any
    follows_result = False
    for message in messages:
        role, texts = message.get("role"), []
        if role == "tool":
            result = f"<tool_response>{_text(message)}</tool_response>"
            message, texts = {"role": "user"}, [result]
        elif calls := message.get("tool_calls"):
            texts = [_text(message), *(_plain_call(call.get("function", call)) for call in calls)]
        if follows_result and role in ("tool", "user"):
            turns[-1][1].extend(texts or [_text(message)])
        else:
            turns.append((message, texts))
        follows_result = role == "tool"
    return [_with_text(message, *texts) if texts else message for message, texts in turns]


def _plain_call(function: Message) -> str:
    arguments = function.get("arguments", {})
    text = arguments if isinstance(arguments, str) else _json(arguments)
    return PLAIN.write(str(function.get("name")), text)


def _text(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and "text" in p for p in content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else "" if content is None else _json(content)


def _with_text(message: Message, *paragraphs: str) -> Message:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n\n".join(filter(None, paragraphs))}


def _json(value: object, separators: tuple[str, str] | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, separators=separators)


def _with_short_ids(message: Message) -> Message:
    def shortened(holder: Message, key: str) -> Message:
        if (name := holder.get(key)) is None or re.fullmatch("[A-Za-z0-9]{9}", str(name)):
            return holder
        return {**holder, key: hashlib.sha256(ascii(name).encode()).hexdigest()[:9]}

    if calls := message.get("tool_calls"):
        return {**message, "tool_calls": [shortened(call, "id") for call in calls]}
    return shortened(message, "tool_call_id")


# A sample conversation, in words that no template writes by itself.
_NAME, _KEY, _VALUE = "sample_function", "sample_key", "sample_value"
_RESULT, _ANSWER = "sample_result", "sample_answer"
_SHORT_ID, _LONG_ID = "sampleid9", "call_0123456789abcdef01234567"
_QUESTION = {"role": "user", "content": "Which is it?"}
_PARAMETERS = {
    "type": "object",
    "properties": {_KEY: {"type": "string", "description": "A key."}},
    "required": [_KEY],
}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": "A sample.", "parameters": _PARAMETERS},
}
_CALL = re.compile(rf'(.+?){_NAME}(.+?)\{{\s*"{_KEY}":\s*"{_VALUE}"\s*\}}(.*)', re.DOTALL)


def find_support(render: Callable[[Chat], str]) -> ToolSupport:
    """Probes a chat template with sample conversations. `render` must only apply the template."""

    def sample(*after_question: Message, tools: Sequence[Message] | None = (_TOOL,)) -> str:
        is_open = not after_question or after_question[-1]["role"] == "tool"
        try:
            return render(Chat([_QUESTION, *after_question], tools and list(tools), is_open))
        except InvalidRequest:
            return ""

    if not sample(tools=None):  # The template refuses even a plain sample, so we learn nothing.
        return ToolSupport()
    if _NAME not in sample():
        return ToolSupport(shows_tools=False, shows_calls=False)
    call, result = _exchange(_SHORT_ID)
    if _VALUE not in (exchange := sample(call, result)) or _RESULT not in exchange:
        return ToolSupport(shows_calls=False)
    return ToolSupport(
        needs_short_ids=not sample(*_exchange(_LONG_ID)),
        form=_find_form(sample(call), sample({"role": "assistant", "content": _ANSWER})),
    )


def _exchange(call_id: str) -> tuple[Message, Message]:
    function = {"name": _NAME, "arguments": {_KEY: _VALUE}}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return (
        {"role": "assistant", "content": "", "tool_calls": calls},
        {"role": "tool", "tool_call_id": call_id, "name": _NAME, "content": _RESULT},
    )


def _find_form(with_call: str, with_answer: str) -> CallForm | None:
    """Infers the format of a call by comparing a rendered call with a rendered plain answer."""
    before, found, after = (part.strip() for part in with_answer.rpartition(_ANSWER))
    with_call = with_call.strip()
    if not (found and with_call.startswith(before) and with_call.endswith(after)):
        return None
    call = with_call.removeprefix(before).removesuffix(after).strip()
    call = re.sub(rf',\s*"id":\s*"{_SHORT_ID}"', "", call)  # The server makes ids, not the model.
    parts = _CALL.fullmatch(call)
    if not parts or _SHORT_ID in call or call.count(_NAME) > 1:
        return None
    form = CallForm(*parts.groups())
    return form if form.marker or form.opening.startswith(("{", "[{")) else None

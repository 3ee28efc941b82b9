"""Chat templates."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jinja2 import TemplateError

from ..errors import InvalidRequest, quote
from ..params import Chat

_RESERVED_ARGUMENTS = {
    *("self", "conversation", "messages", "chat_template", "tools", "tokenize", "padding"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}
_ANSWER = "Answer"


def render(chat: Chat, tokenizer: Any, template: str | None) -> str:
    if template is None:
        message = "This model has no chat template: send a prompt, or set --chat-template."
        raise InvalidRequest(message, "messages")
    if reserved := sorted(_RESERVED_ARGUMENTS.intersection(chat.template_kwargs)):
        message = f"chat_template_kwargs cannot set {reserved[0]}."
        raise InvalidRequest(message, "chat_template_kwargs")
    try:
        text: str = tokenizer.apply_chat_template(
            list(chat.messages),
            tools=chat.tools,
            chat_template=template if isinstance(template, str) else None,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
            tokenize=False,
            **chat.template_kwargs,
        )
    except (TemplateError, ValueError, TypeError, LookupError) as error:
        message = f"The chat template refused these messages: {quote(str(error), 300)}"
        raise InvalidRequest(message, "messages") from error
    return text


def answer_gap(chat: Chat, prompt: str, render: Callable[[Chat], str]) -> str:
    """Returns the white space that the template writes between `prompt` and an answer.

    `prompt` is `chat` rendered. Llama 2's template ends it with "[/INST]", but writes an answer
    after "[/INST] ".
    """
    messages = [*chat.messages, {"role": "assistant", "content": _ANSWER}]
    try:
        answered = render(replace(chat, messages=messages, add_generation_prompt=False))
    except InvalidRequest:  # The template takes no answer after these messages, so shows no gap.
        return ""
    # Only the prompt's end is compared: templates may write earlier turns anew.
    before = answered[: max(answered.rfind(_ANSWER), 0)]
    gap = before[len(before.rstrip()) :]
    written = prompt[len(prompt.rstrip()) :]
    same_header = before.rstrip()[-8:] == prompt.rstrip()[-8:]
    return gap.removeprefix(written) if same_header and gap.startswith(written) else ""

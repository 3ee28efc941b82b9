"""The prompts and parameters of a call from Python, for one request or for many."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Set
from typing import Any, TypeVar

from .blocking import CONCURRENCY, for_each, wait_for
from .errors import HornbeamError, InvalidRequest, quote
from .params import Chat, Prompt
from .plain import integers, is_table

P = TypeVar("P")
R = TypeVar("R")


def plain_prompt(prompt: Any) -> Prompt:
    """Token ids may be an array or a tensor, even a tokenizer's batch of one."""
    if isinstance(prompt, str | Chat):
        return prompt
    is_batch_of_one = getattr(prompt, "ndim", 0) == 2 and len(prompt) == 1 and not is_table(prompt)
    ids = None if isinstance(prompt, Set) else integers(prompt[0] if is_batch_of_one else prompt)
    if ids is None:
        raise InvalidRequest(
            f"A prompt is a string, a list of token ids or a Chat, not {quote(prompt)}. For "
            "several prompts, call generate_many or rank_many; for messages, pass Chat(messages).",
            "prompt",
        )
    return ids


def checked_params(params: object, kind: type[P]) -> P:
    if not isinstance(params, kind):
        raise InvalidRequest(f"params must be {kind.__name__}(...), not {quote(params)}.", "params")
    return params


def call_for_each(
    call: Callable[[Prompt, Any], Awaitable[R]],
    prompts: Iterable[Prompt],
    params: Any,
    max_queue: int | None,
) -> list[R]:
    """Blocks. The first error cancels the rest, and names its prompt."""
    if not _is_ordered_list(prompts):
        raise InvalidRequest(f"prompts must be a list of prompts, not {quote(prompts)}.", "prompts")
    listed = list(prompts)
    each = list(params) if _is_ordered_list(params) else [params] * len(listed)
    if len(each) != len(listed):
        message = f"There are {len(listed)} prompts and {len(each)} params. Give one, or one each."
        raise InvalidRequest(message, "params")
    results: dict[int, R] = {}

    async def answer(index: int) -> None:
        try:
            results[index] = await call(listed[index], each[index])
        except HornbeamError as error:
            error.message = f"prompts[{index}]: {error.message}"
            error.args = (error.message,)
            raise

    wait_for(for_each(range(len(listed)), answer, min(CONCURRENCY, max_queue or CONCURRENCY)))
    return [results[index] for index in range(len(listed))]


def _is_ordered_list(value: object) -> bool:
    is_other = isinstance(value, str | bytes | Mapping | set | frozenset) or is_table(value)
    return isinstance(value, Iterable) and not is_other and getattr(value, "ndim", 1) > 0

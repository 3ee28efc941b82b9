"""The arguments of a call from Python, for one request or for many."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from os import PathLike
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..errors import HornbeamError, InvalidRequest, LoadError, quote
from ..inputs.padding import refuse_padded_batch, rows_of, unpadded
from ..model.loaded import ModelInfo
from ..options import Options
from ..params import AnyPrompt, Chat, History, RankParams
from ..plain import integers, is_table
from ..release import Release
from .blocking import answer_each, concurrency_of
from .job import Job
from .progress import showing_progress

P = TypeVar("P")
R = TypeVar("R")


def plain_prompt(prompt: Any) -> AnyPrompt:
    """Token ids may be an array, a tensor or a tokenizer's output, even for a batch of one."""
    if isinstance(prompt, str | Chat | History):
        return prompt
    if type(prompt) is list and set(map(type, prompt)) == {int}:
        return prompt.copy()
    encoding = prompt if _is_encoding(prompt) else {"input_ids": prompt}
    row = _only_row(encoding["input_ids"])
    ids = None if isinstance(row, Set) else integers(row)
    if ids is None:
        raise InvalidRequest(
            f"A prompt is a string, a list of token ids, a Chat or a History, not {quote(prompt)}. "
            "For several prompts, call generate_many or rank_many; for messages, pass "
            "Chat(messages).",
            "prompt",
        )
    mask = encoding.get("attention_mask")
    return ids if mask is None else unpadded(ids, _only_row(mask))


def checked_params(params: object, kind: type[P]) -> P:
    if not isinstance(params, kind):
        raise InvalidRequest(f"params must be {kind.__name__}(...), not {quote(params)}.", "params")
    return params


def checked_setup(model: object, options: object, tokenizer: object) -> Options:
    """Checks the arguments of `Engine`, and returns its options."""
    if not isinstance(model, str | PathLike | nn.Module | Release):
        raise LoadError(f"model must be a name, a folder or a module, not {quote(model)}.", "model")
    if not isinstance(options, Options | None):
        given = type(options).__name__
        message = f"options must be Options(...), not a {given}. Pass a tokenizer as tokenizer=."
        raise LoadError(message, "options")
    if not isinstance(tokenizer, PreTrainedTokenizerBase | None):
        message = f"tokenizer must be one of transformers, not {quote(tokenizer)}."
        raise LoadError(message, "tokenizer")
    return options or Options()


def call_for_each(
    submit: Callable[..., Awaitable[Sequence[Job[R]]]],
    prompts: Iterable[AnyPrompt],
    params: Any,
    kind: type[P],
    info: ModelInfo,
    max_queue: int | None,
) -> list[R]:
    """Blocks until each prompt is answered. The first error cancels the rest."""
    listed = _plain_prompts(prompts, info)
    each = list(params) if _is_ordered_list(params) else [params] * len(listed)
    if len(each) != len(listed):
        message = f"There are {len(listed)} prompts and {len(each)} params. Give one, or one each."
        raise InvalidRequest(message, "params")
    for at, one in enumerate(each):
        try:
            checked_params(one, kind)
        except HornbeamError as error:
            raise _naming_prompt(error, at) from None
    requests, results = list(zip(listed, each, strict=True)), dict[int, R]()

    def receive(at: int, answer: R | HornbeamError) -> None:
        if isinstance(answer, HornbeamError):
            raise _naming_prompt(answer, at)
        results[at] = answer
        advance()

    with showing_progress(
        "Ranking" if kind is RankParams else "Generating", len(listed)
    ) as advance:
        answer_each(submit, requests, receive, concurrency_of(max_queue))
    return [results[index] for index in range(len(listed))]


def _plain_prompts(prompts: Any, info: ModelInfo) -> list[AnyPrompt]:
    if _is_encoding(prompts) and _is_ordered_list(prompts["input_ids"]):
        prompts = rows_of(prompts)
    if not _is_ordered_list(prompts):
        raise InvalidRequest(f"prompts must be a list of prompts, not {quote(prompts)}.", "prompts")
    listed, bare_rows = [], []
    for index, given in enumerate(prompts):
        try:
            listed.append(prompt := plain_prompt(given))
        except HornbeamError as error:
            raise _naming_prompt(error, index) from error.__cause__
        has_mask = _is_encoding(given) and given.get("attention_mask") is not None
        if not (has_mask or isinstance(prompt, str | Chat | History)):
            bare_rows.append(prompt)
    if len(bare_rows) == len(listed):
        refuse_padded_batch(bare_rows, info)
    return listed


def _naming_prompt(error: HornbeamError, index: int) -> HornbeamError:
    error.message = f"prompts[{index}]: {error.message}"
    error.args = (error.message,)
    return error


def _is_encoding(value: object) -> bool:
    """Returns whether `value` is a tokenizer's output."""
    return isinstance(value, Mapping) and "input_ids" in value


def _only_row(ids: Any) -> Any:
    return ids[0] if getattr(ids, "ndim", 0) == 2 and len(ids) == 1 and not is_table(ids) else ids


def _is_ordered_list(value: object) -> bool:
    is_other = isinstance(value, str | bytes | Mapping | set | frozenset) or is_table(value)
    return isinstance(value, Iterable) and not is_other and getattr(value, "ndim", 1) > 0

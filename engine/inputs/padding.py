"""Token ids as a tokenizer or a data loader hands them over: padded, with or without a mask."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, takewhile
from typing import Any

from ..errors import InvalidRequest
from ..model.loaded import ModelInfo
from ..plain import integers

_ADVICE = "Leave the padding out, or in Python pass input_ids together with their attention_mask."


def rows_of(encoding: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Splits a tokenizer's output for a batch into one such output for each prompt."""
    columns = {name: encoding[name] for name in ("input_ids", "attention_mask") if name in encoding}
    if len(set(map(len, columns.values()))) > 1:
        raise InvalidRequest("attention_mask must have the shape of input_ids.", "prompts")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def unpadded(ids: list[int], mask: Any) -> list[int]:
    flags = integers(mask)
    if flags is None or len(flags) != len(ids) or not set(flags) <= {0, 1}:
        raise InvalidRequest("attention_mask must have a 0 or a 1 for each of input_ids.", "prompt")
    return list(compress(ids, flags))


def refuse_padded_prompt(ids: Sequence[int], info: ModelInfo) -> None:
    """Alone, a row shows its padding for certain only where that follows an end token."""
    count = _run(reversed(ids), info.pad_tokens.difference(info.end_tokens))
    if 0 < count < len(ids) and ids[-count - 1] in info.end_tokens:
        message = "The prompt has padding after its end token, which the model would read. "
        raise InvalidRequest(message + _ADVICE, "prompt")


def refuse_padded_batch(rows: Sequence[Sequence[int]], info: ModelInfo) -> None:
    """Rows of one length are padded if the padding token stands at the edge of some."""
    if len(set(map(len, rows))) != 1:
        return
    # Where it is also the start or end token, every row may have it once.
    has_two_roles = not info.pad_tokens.isdisjoint({*info.end_tokens, *info.start_tokens})
    for edge in iter, reversed:
        runs = [_run(edge(row), info.pad_tokens) for row in rows]
        if max(runs) > (has_two_roles and min(runs) > 0):
            at = runs.index(max(runs))
            message = f"prompts[{at}] is padded, and the model would read the padding as tokens. "
            raise InvalidRequest(message + _ADVICE, "prompts")


def _run(tokens: Iterable[int], pads: frozenset[int]) -> int:
    return len(list(takewhile(pads.__contains__, tokens)))

"""The load-time check: a packed, chunked and forked run must equal the model's plain pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import Ints
from ..errors import LoadError
from .batch import EMPTY
from .decoder import Decoder
from .runner import Runner
from .spans import Span, batch_of

SLOTS = 64
_LENGTH, _CHUNK, _WINDOW = 20, 4, 3
_TEXT = "A small boat came into the old harbour at dusk, and the crew went up the hill to eat."


@dataclass(frozen=True)
class _Case:
    source: Ints
    prompt: Ints
    tips: Ints


class Check:
    """Records transformers' logits on construction, before a runner takes the model apart."""

    def __init__(self, model: Any, tokenizer: Any | None, context: int) -> None:
        self._cases, self._context = _cases(model, tokenizer, context), context
        plain = partial(_plain_logits, model, model.device, self._cases)
        self._expected = plain()
        if self._expected.isnan().any():
            raise LoadError(
                "its own logits are NaN, as after training has diverged, or in too narrow a dtype"
            )
        with _narrow_windows(model, context) as has_windows:
            self._expected_narrow = plain() if has_windows else self._expected

    @property
    def vocab_size(self) -> int:
        return self._expected.shape[1]

    def error(self, runner: Runner, cache: Sequence[Tensor]) -> float:
        """Returns the runner's logit error, relative to the expected logits' standard deviation."""
        error = _difference(self._packed_logits(runner, cache), self._expected)
        if not isinstance(runner, Decoder) or self._expected_narrow is self._expected:
            return error
        # An unfamiliar architecture may use sliding windows in other layers than Hornbeam expects.
        actual = self._packed_logits(runner.with_windows(_WINDOW, below=self._context), cache)
        narrow_error = _difference(actual, self._expected_narrow)
        # No model was trained for so narrow a window, and its rounding errors may be large there.
        is_rounding = narrow_error < _difference(self._expected, self._expected_narrow) / 2
        return error if is_rounding else max(error, narrow_error)

    def _packed_logits(self, runner: Runner, cache: Sequence[Tensor]) -> Tensor:
        slots = np.arange(SLOTS).reshape(2, -1)
        first, second = map(_passes, self._cases, slots)
        if len(first[0].chunk):
            runner.forward(batch_of([first[0]]), cache)
        runner.forward(batch_of([first[1], second[1]]), cache)
        actual = torch.empty_like(self._expected)
        runner.head(runner.forward(batch_of([first[2], second[2]]), cache), actual)
        return actual


def tolerance(weight_bytes: int) -> float:
    """Returns the error that rounding may cause, with weights of this size."""
    return {1: 0.3, 2: 0.2}.get(weight_bytes, 2e-3)


def error_of(forward: Callable[..., Any], device: torch.device, model: Any) -> float:
    """Returns the error of another forward pass than the model's, measured as a runner's is."""
    cases = _cases(model, None, _CHUNK + 1)
    expected = _plain_logits(model, model.device, cases)
    return _difference(_plain_logits(forward, device, cases).to(expected), expected)


def _cases(model: Any, tokenizer: Any | None, context: int) -> list[_Case]:
    tokens = _tokens(model, tokenizer)
    has_encoder, longest = model.config.is_encoder_decoder, max(1, min(9, context - 1))
    return [
        _Case(tokens[:longest] if has_encoder else EMPTY, tokens[:longest], tokens[9:12]),
        _Case(tokens[3:7] if has_encoder else EMPTY, tokens[12:16][:longest], tokens[16:18]),
    ]


def _difference(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).std(dim=1) / expected.std(dim=1)).mean())


@contextmanager
def _narrow_windows(model: Any, context: int) -> Iterator[bool]:
    """Narrows each sliding window that a request could outgrow, and says whether there is one.

    A prompt that reaches past a real window would take minutes on a CPU.
    """
    fields = vars(model.config.get_text_config())
    windows = {
        name: size
        for name, size in fields.items()
        if name.endswith(("window", "window_size")) and type(size) is int and 0 < size < context
    }
    fields.update(dict.fromkeys(windows, _WINDOW))
    try:
        yield bool(windows)
    finally:
        fields.update(windows)


def _passes(case: _Case, slots: Ints) -> tuple[Span, Span, Span]:
    """Returns the spans of three passes: a long prompt's first chunk, its rest, and the tips."""
    source, trunk, tips = np.split(slots, np.cumsum([len(case.source), len(case.prompt)]))
    cut = _CHUNK if len(case.prompt) > _CHUNK else 0
    span = partial(Span, source_slots=source)
    return (
        span(trunk[:cut], case.prompt[:cut], source_tokens=case.source),
        span(trunk, case.prompt[cut:], rows=1, source_tokens=EMPTY if cut else case.source),
        span(
            trunk, tips=case.tips, branches=list(tips[: len(case.tips), None]), rows=len(case.tips)
        ),
    )


def _tokens(model: Any, tokenizer: Any | None) -> Ints:
    """Returns test tokens: natural text, where rounding matters least, if there is a tokenizer."""
    # The same tokens go to an encoder and its decoder, whose vocabularies may differ in size.
    size = min(len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight))
    if tokenizer is None:
        return np.random.default_rng(0).integers(size, size=_LENGTH, dtype=np.int32)
    return np.resize(np.array(tokenizer.encode(_TEXT), np.int32) % size, _LENGTH)


def _plain_logits(model: Callable[..., Any], device: torch.device, cases: list[_Case]) -> Tensor:
    rows = [_plain(model, device, case, tip) for case in cases for tip in case.tips]
    return torch.stack(rows).float()


def _plain(model: Callable[..., Any], device: torch.device, case: _Case, tip: int) -> Tensor:
    def ids(tokens: Ints) -> Tensor:
        return torch.tensor(tokens, dtype=torch.long, device=device)[None]

    target = ids(np.append(case.prompt, tip))
    if len(case.source):
        output = model(input_ids=ids(case.source), decoder_input_ids=target, use_cache=False)
    else:
        output = model(input_ids=target, use_cache=False)
    logits: Tensor = output.logits[0, -1]
    return logits

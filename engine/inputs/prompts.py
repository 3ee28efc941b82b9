"""A prompt as tokens that are known to fit the model and the cache."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Ints
from ..errors import InvalidRequest
from ..model.loaded import Model
from ..params import Chat, Prompt, PromptParams
from ..tokenizer.output_start import OutputStart
from .padding import refuse_padded_prompt

_SLICE = 1 << 16  # characters
_TOKENS_FROM_A_CUT = 64  # that may differ from those of the whole text


@dataclass(frozen=True)
class DecoderStart:
    """How one request's decoder begins. Both tokens are None for a model without an encoder."""

    token: int | None
    forced_first: int | None
    warning: str | None = None


class PromptReader:
    def __init__(self, model: Model, cache_tokens: int) -> None:
        self._info, self._vocabulary = model.info, model.vocabulary
        self._languages, self._cache_tokens = model.info.languages, cache_tokens
        self._own_start = DecoderStart(self._info.decoder_start, self._info.forced_first)

    def read(self, prompt: Prompt, params: PromptParams, step: int, output: int) -> Ints:
        """Returns the prompt's tokens. `step` is how many slots the search's first step takes, and
        `output` how much of the context to leave free if the prompt is to be cut to fit.
        """
        if isinstance(prompt, str) and not prompt:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if params.source_language is not None and not isinstance(prompt, str | Chat):
            self._languages.token(params.source_language, "source_language")
            raise InvalidRequest(
                "source_language needs a prompt of text. Token ids are used as given, so put the "
                "language's token among them.",
                "source_language",
            )
        text = self._vocabulary.render(prompt) if isinstance(prompt, Chat) else prompt
        return self._read(text, prompt, params, step, output)

    def read_at(
        self,
        output_start: OutputStart,
        prompt: Prompt,
        tokens: Ints,
        params: PromptParams,
        step: int,
        output: int,
    ) -> Ints:
        """Returns `tokens`, read again if the output's start changes the prompt's last ones."""
        if output_start.changes_prompt:
            tokens, (old, new) = (
                self._read(output_start.text, prompt, params, step, output),
                output_start.ending,
            )
            if old and tokens[-len(old) :].tolist() == old:
                tokens = np.append(tokens[: -len(old)], new)
        return tokens if self._info.is_encoder_decoder else tokens[-self._kept(params, output) :]

    def fits(self, prompt: Prompt, params: PromptParams, room: int) -> bool:
        """Returns whether text or token ids come to at most `room` tokens."""
        adds = params.add_special_tokens is not False
        return len(self._encode(prompt, params, adds, room + 1)) <= room

    def start(self, prompt: Prompt, params: PromptParams) -> DecoderStart:
        languages, own = self._languages, self._own_start
        if params.target_language is None and not languages.tokens:
            return own
        token, first, warning = own.token, own.forced_first, None
        codes = languages.tokens.values()
        if params.target_language is not None:
            code = languages.token(params.target_language, "target_language")
            is_start = languages.starts_decoder and first not in codes
            token, first = (code, None) if is_start else (token, code)
        elif token not in codes and first not in codes:
            raise InvalidRequest(
                "This checkpoint names no language to write in, and would choose one itself. Send "
                f"target_language, a code such as {languages.default_source}.",
                "target_language",
            )
        if isinstance(prompt, str) and not (params.source_language or languages.names_source):
            marked = languages.default_source
            warning = f"Without source_language, the prompt was marked as {marked}."
        return DecoderStart(token, first, warning)

    def _read(
        self, text: Prompt, prompt: Prompt, params: PromptParams, step: int, output: int
    ) -> Ints:
        """`text` is `prompt` as it is to be tokenized."""
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        adds = params.add_special_tokens
        if adds is None:  # A chat template writes the special tokens itself.
            adds = not isinstance(prompt, Chat)
        try:
            ids = self._encode(text, params, adds, self._kept(params, output))
        except InvalidRequest as error:
            error.param = field if error.param == "prompt" else error.param
            raise
        if not ids:
            raise InvalidRequest("The prompt is empty.", field)
        self._check_fit(len(ids), field, step)
        if not isinstance(text, str):
            refuse_padded_prompt(ids, self._info)
        return np.array(ids, np.int64)

    def _kept(self, params: PromptParams, output: int) -> int:
        """Returns the most tokens to keep, or 0 for all."""
        if params.truncate_prompt_tokens != -1:
            return params.truncate_prompt_tokens or 0
        return max(1, self._info.context - (0 if self._info.is_encoder_decoder else output))

    def _encode(self, text: Prompt, params: PromptParams, adds: bool, kept: int) -> list[int]:
        context, language = self._info.context, params.source_language
        around = None if language is None else self._languages.source_tokens(language)
        adds = adds and not around
        if kept and isinstance(text, str):
            ids = self._encode_enough(text, adds, min(kept, context + 1))
        else:
            ids = self._vocabulary.encode_prompt(text, adds, give_up_at=context)
            self._check_markers(text)
        if around:
            ids = [*around.before, *ids, *around.after]
        if not kept or len(ids) <= kept:
            return ids
        return self._first_tokens(ids, kept) if self._info.is_encoder_decoder else ids[-kept:]

    def _encode_enough(self, text: str, adds: bool, count: int) -> list[int]:
        """Tokenizes only as much of a long text as surely holds the `count` tokens to keep."""
        size = _SLICE
        while True:
            part = text[:size] if self._info.is_encoder_decoder else text[-size:]
            ids = self._vocabulary.encode_prompt(part, adds)
            if size >= len(text) or len(ids) > count + _TOKENS_FROM_A_CUT:
                self._check_markers(part)
                return ids
            size *= 2

    def _check_markers(self, text: Prompt) -> None:
        """A tokenizer would split an unknown code into pieces that the model has never seen."""
        if isinstance(text, str) and (name := self._vocabulary.markers.misspelled(text)):
            raise InvalidRequest(f"The prompt {self._vocabulary.speller.why_not(name)}.", "prompt")

    def _first_tokens(self, ids: list[int], count: int) -> list[int]:
        """Truncates an encoder's input, but keeps its end token and mBART's language code."""
        codes, ends = self._languages.tokens.values(), self._info.end_tokens
        closing = 2 if ids[-1] in codes and ids[-2] in ends else int(ids[-1] in ends)
        special = closing + (ids[0] in self._vocabulary.special)
        if count <= special:
            raise InvalidRequest(
                f"truncate_prompt_tokens must be above {special}, since the prompt keeps its "
                "special tokens.",
                "truncate_prompt_tokens",
            )
        return ids[: count - closing] + ids[len(ids) - closing :]

    def _check_fit(self, length: int, field: str, step: int) -> None:
        info = self._info
        if length > info.context:
            part = "encoder takes" if info.is_encoder_decoder else "model's context is"
            raise InvalidRequest(
                f"The prompt is too long: it has {length} tokens, and the {part} {info.context}. "
                "Shorten it, or set truncate_prompt_tokens.",
                field,
            )
        if length + info.is_encoder_decoder + step > self._cache_tokens:
            raise InvalidRequest(
                f"The prompt is too long: its {length} tokens and one step of {step} do not fit "
                f"the cache of {self._cache_tokens} tokens. Shorten it, or raise --cache-tokens.",
                field,
            )

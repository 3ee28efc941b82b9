"""A prompt as tokens that are known to fit the model and the cache."""

import numpy as np

from .arrays import Ints
from .errors import InvalidRequest
from .model.loaded import Model
from .model.place import Place
from .params import Chat, Prompt


class PromptReader:
    def __init__(self, model: Model, cache_tokens: int) -> None:
        self._info, self._vocabulary, self._cache_tokens = (
            model.info,
            model.vocabulary,
            cache_tokens,
        )

    def read(self, prompt: Prompt, step: int) -> Ints:
        """`step` is how many slots the search's first step takes."""
        ids = self._vocabulary.encode_prompt(prompt, give_up_at=self._info.context)
        if not ids or (isinstance(prompt, str) and not prompt):
            raise InvalidRequest("The prompt is empty.", _field(prompt))
        return self._checked(ids, _field(prompt), step)

    def read_at(self, place: Place, prompt: Prompt, tokens: Ints, step: int) -> Ints:
        """The prompt's `tokens`, unless a space moves between it and the output at this place."""
        if place.prompt is None:
            return tokens
        ids = self._vocabulary.encode_prompt(place.prompt, isinstance(prompt, str))
        return self._checked(ids, _field(prompt), step)

    def _checked(self, ids: list[int], field: str, step: int) -> Ints:
        # LiteLLM and LangChain know these errors by the words "prompt is too long".
        info, length = self._info, len(ids)
        if length > info.context:
            part = "encoder takes" if info.is_encoder_decoder else "model's context is"
            raise InvalidRequest(
                f"The prompt is too long: it has {length} tokens, and the {part} {info.context}. "
                "Shorten it.",
                field,
            )
        if length + info.is_encoder_decoder + step > self._cache_tokens:
            raise InvalidRequest(
                f"The prompt is too long: its {length} tokens and one step of {step} do not fit "
                f"the cache of {self._cache_tokens} tokens. Shorten it, or raise --cache-tokens.",
                field,
            )
        return np.array(ids, np.int64)


def _field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"

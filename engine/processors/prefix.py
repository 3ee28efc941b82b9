"""The `force_prefix` constraint."""

import numpy as np

from .. import limits
from ..arrays import Array, Ints, offsets
from ..errors import InvalidRequest
from .base import Constraint, Plan, Setting
from .mask import Mask


class ForcePrefix(Constraint):
    """Begin every output with `text`."""

    # The state is the number of bytes written. Alone, this forces the text's usual tokens.
    # Beside a catalog or grammar, whose tokens may cross the text's end, any spelling will do.

    def __init__(self, setting: Setting, text: str) -> None:
        if not 0 < len(text.encode()) <= limits.FORCED_BYTES:
            raise InvalidRequest(f"text must not be empty, nor over {limits.FORCED_BYTES} bytes.")
        self._vocabulary, self._end_tokens = setting.vocabulary, setting.end_tokens
        text = self._vocabulary.lead + text
        self._text = text.encode()
        self._tokens = np.array(self._vocabulary.spell(text, "text"))
        self._starts = offsets(self._lengths(self._tokens))[:-1]

    def initial(self, plan: Plan) -> Array:
        self._any_spelling = plan.closed
        return super().initial(plan)

    def advance(self, states: Array, tokens: Ints) -> Array:
        if states.min(initial=len(self._text)) >= len(self._text):
            return states
        return np.minimum(states + self._lengths(tokens), len(self._text))

    def restrict(self, states: Array, mask: Mask) -> None:
        for written in np.unique(states[states < len(self._text)]):
            if self._any_spelling:
                tokens = np.array(self._vocabulary.continuations(self._text[written:]), np.int64)
            else:
                tokens = self._tokens[self._starts == written]
            legal = Mask.of(np.setdiff1d(tokens, self._end_tokens), mask.vocab)
            mask.words[states == written] &= legal.words

    def accepts(self, text: bytes) -> bool:
        return text.startswith(self._text)

    def runs(self, states: Array, limit: int) -> Ints:
        if self._any_spelling:
            return super().runs(states, limit)
        return np.tile(self._tokens[self._starts >= states[0]][:limit], (len(states), 1))

    def _lengths(self, tokens: Ints) -> Ints:
        distinct, where = np.unique(tokens, return_inverse=True)
        return np.array([len(self._vocabulary.pieces[token]) for token in distinct])[where]

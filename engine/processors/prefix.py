"""The `force_prefix` constraint."""

import numpy as np

from .. import limits
from ..arrays import Array, Ints, offsets
from ..errors import InvalidRequest, quote
from ..model.vocabulary import Prefix
from .base import Constraint, Plan, Setting
from .mask import Mask


class ForcePrefix(Constraint):
    """Begin every output with `text`, or with these `token_ids` or `tokens` (names)."""

    # Alone, this forces the text's usual tokens. Beside a catalog or grammar, whose tokens may
    # cross the text's end, any spelling will do. So the state is the number of bytes written,
    # or of tokens if the request gave tokens.

    def __init__(
        self,
        setting: Setting,
        text: str | None = None,
        token_ids: list[int] | None = None,
        tokens: list[str] | None = None,
    ) -> None:
        if [text, token_ids, tokens].count(None) != 2:
            raise InvalidRequest("give exactly one of text, token_ids and tokens.")
        self._vocabulary, self._end_tokens = setting.vocabulary, setting.end_tokens
        self._pieces, self._counts_bytes = setting.vocabulary.marked_pieces, text is not None
        if text is not None:
            token_ids = self._spell(text, setting)
            self.shows = self._vocabulary.special_markers.intersection(token_ids)
        elif tokens is not None:
            token_ids = self._look_up(tokens)
        if not token_ids or len(token_ids) > limits.FORCED_BYTES:
            raise InvalidRequest(f"it takes 1 to {limits.FORCED_BYTES} tokens.")
        self._vocabulary.check_ids(token_ids, "token_ids")
        self._tokens, self._text = np.array(token_ids), self._pieces.join(token_ids)
        bounds = offsets(self._lengths(self._tokens))
        self._starts, self._end = bounds[:-1], bounds[-1]

    def initial(self, plan: Plan) -> Array:
        self._any_spelling = plan.closed and self._counts_bytes
        return super().initial(plan)

    def advance(self, states: Array, tokens: Ints) -> Array:
        if states.min(initial=self._end) >= self._end:
            return states
        return np.minimum(states + self._lengths(tokens), self._end)  # type: ignore[no-any-return]

    def restrict(self, states: Array, mask: Mask) -> None:
        for written in np.unique(states[states < self._end]):
            if self._any_spelling:
                tokens = np.array(self._pieces.continuations(self._text[written:]), np.int64)
            else:
                tokens = self._tokens[self._starts == written]
            legal = Mask.of(np.setdiff1d(tokens, self._end_tokens), mask.vocab)
            mask.words[states == written] &= legal.words

    def accepts(self, text: bytes) -> bool:
        if self._counts_bytes:
            return text.startswith(self._text)
        return text.startswith((self._text, self._vocabulary.join(self._tokens.tolist())))

    def runs(self, states: Array, limit: int) -> Ints:
        if self._any_spelling:
            return super().runs(states, limit)
        return np.tile(self._tokens[self._starts >= states[0]][:limit], (len(states), 1))

    def _spell(self, text: str, setting: Setting) -> list[int]:
        vocabulary, place = self._vocabulary, setting.place
        vocabulary.require_tokenizer("text")
        if not 0 < len(text.encode()) <= limits.FORCED_BYTES:
            raise InvalidRequest(f"text must not be empty, nor over {limits.FORCED_BYTES} bytes.")
        is_marked = vocabulary.markers.begins(text)
        self.fits_place = not (text[0].isspace() or (is_marked and place.prompt is not None))
        prefix = place.prefix if place.lead and self.fits_place else Prefix("")

        # Spaces at either end are meant, even where the tokenizer would drop them.
        words = text.strip(" ")
        before, _, after = text.partition(words) if words else (vocabulary.lead + text, "", "")
        prefix = Prefix(before) if before else prefix
        parts = [vocabulary.spell_exactly(after if words else before)]
        if words:
            parts[:0] = vocabulary.spell_openings([words], prefix)
        if None in parts:
            raise InvalidRequest(f"{quote(text)} {vocabulary.speller.why_not(text)}.")
        return [token for part in parts for token in part or ()]

    def _look_up(self, names: list[str]) -> list[int]:
        self._vocabulary.require_tokenizer("tokens")
        ids = self._vocabulary.token_ids
        if unknown := [name for name in names if name not in ids]:
            raise InvalidRequest(f"tokens holds {quote(unknown[0])}, which names no token.")
        return [ids[name] for name in names]

    def _lengths(self, tokens: Ints) -> Ints:
        if not self._counts_bytes:
            return np.ones(len(tokens), np.int64)
        distinct, where = np.unique(tokens, return_inverse=True)
        return np.array([len(self._pieces[token]) for token in distinct])[where]

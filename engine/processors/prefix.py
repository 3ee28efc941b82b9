"""The `force_prefix` constraint."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from .. import limits
from ..arrays import Array, Ints, offsets
from ..errors import InvalidRequest, quote
from ..tokenizer.vocabulary import Prefix
from .base import Constraint, Plan, Setting
from .mask import Mask

_CONTEXT = 48  # bytes at a text's end, whose tokens a longer word may change


class ForcePrefix(Constraint):
    """Begin every output with `text`, or with these `token_ids` or `tokens` (names)."""

    # Alone, this forces the text's usual tokens, but for those that a longer last word would
    # change. Beside a catalog or grammar, any spelling will do. So the state is the number of
    # bytes written, or of tokens if the request gave tokens.

    opens_output = True
    waits_for_marker = False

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
        self._others = self._other_endings if self._counts_bytes and not plan.closed else {}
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
                others = np.fromiter(self._others.get(written, ()), np.int64)
                tokens = np.append(self._tokens[self._starts == written], others)
            legal = Mask.of(np.setdiff1d(tokens, self._end_tokens), mask.vocab)
            mask.words[states == written] &= legal.words

    def accepts(self, text: bytes) -> bool:
        if self._counts_bytes:
            return text.startswith(self._text)
        return text.startswith((self._text, self._vocabulary.join(self._tokens.tolist())))

    def runs(self, states: Array, limit: int) -> Ints:
        if self._any_spelling:
            return super().runs(states, limit)
        first_choice = min(self._others, default=self._end)
        is_forced = (states[0] <= self._starts) & (self._starts < first_choice)
        return np.tile(self._tokens[is_forced][:limit], (len(states), 1))

    @cached_property
    def _other_endings(self) -> dict[int, set[int]]:
        """Maps the number of bytes written to the tokens that may follow beside the usual one.
        They lead to a token that spans the text's end, as "wunderbar" does for "ist wund".
        """
        others: dict[int, set[int]] = defaultdict(set)
        text = self._text
        usual = dict(zip(self._starts.tolist(), self._tokens.tolist(), strict=True))
        # Tokenizing begins anew at a token that begins a character.
        settled = (at for at in usual if at <= len(text) - _CONTEXT)
        base = max((at for at in settled if not 0x80 <= text[at] < 0xC0), default=0)
        for at in range(base, len(text)):
            spanning = self._spanning(text[at:])
            if at in usual:
                others[at].update(spanning)
                continue
            # From within a usual token, a way counts only if the tokenizer would take it.
            longer = (text[base:at] + self._pieces[token] for token in spanning)
            for tokens in self._vocabulary.spell_all([t.decode(errors="ignore") for t in longer]):
                bounds = (base + offsets(self._lengths(np.array(tokens or [])))).tolist()
                if tokens and bounds[-2] == at and bounds[-1] > len(text):
                    for start, token in zip(bounds, tokens, strict=False):
                        others[start].add(token)
        return {at: rest for at, tokens in others.items() if (rest := tokens - {usual.get(at)})}

    def _spanning(self, end: bytes) -> list[int]:
        """Returns the ordinary tokens that spell `end` and more."""
        found = set(self._pieces.continuations(end)) - self._vocabulary.special
        return [token for token in found if len(self._pieces[token]) > len(end)]

    def _spell(self, text: str, setting: Setting) -> list[int]:
        vocabulary, output_start = self._vocabulary, setting.output_start
        vocabulary.require_tokenizer("text")
        if not 0 < len(text.encode()) <= limits.FORCED_BYTES:
            raise InvalidRequest(f"text must not be empty, nor over {limits.FORCED_BYTES} bytes.")
        is_marked = vocabulary.markers.begins(text)
        self.fits_start = not (text[0].isspace() or (is_marked and output_start.changes_prompt))
        self.beginnings = [text]
        prefix = output_start.prefix if output_start.lead and self.fits_start else Prefix("")
        text = output_start.lead + text if output_start.is_healed else text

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

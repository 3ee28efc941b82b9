"""The `require` constraint: lexically constrained decoding, after Post and Vilar (2018)."""

from collections.abc import Sequence

import numpy as np

from .. import limits
from ..arrays import Array, Ints, expand
from ..errors import InvalidRequest, NoLegalOutput, quote
from ..plain import text_size
from ..tokenizer.vocabulary import Vocabulary
from .automaton import Automaton
from .base import Goal, Plan, Setting
from .mask import Mask
from .specs import Arguments

_MATCH, _MET, _LEFT = range(3)  # a state's columns: in the automaton, phrase bits, tokens left
_NEVER = 1 << 20
_AT_ONCE = 1 << 18  # elements of a temporary


class Require(Goal):
    """Every output holds all of `phrases`. A list within the list gives alternatives."""

    # A phrase counts in any spelling. To finish one, the search is offered its usual tokens.

    @classmethod
    def table_bytes(cls, args: Arguments) -> int:
        """Its automaton has a state and a column for each byte of the phrases."""
        return 6 * min(text_size(args, 4096), 4096) ** 2

    @classmethod
    def check_together(cls, each: Sequence[Arguments]) -> None:
        texts = (text for args in each for group in _groups(args["phrases"]) for text in group)
        if len(each) > 1 and sum(len(t.encode()) for t in texts) > (most := limits.REQUIRED_BYTES):
            message = f"require: the phrases of all processors must fit in {most} bytes together."
            raise InvalidRequest(message, "logits_processors")

    def __init__(self, setting: Setting, phrases: list[str | list[str]]) -> None:
        groups = _groups(phrases)
        texts = [text for group in groups for text in group]
        if not 1 <= len(groups) <= limits.PHRASES or not all(groups) or not all(texts):
            raise InvalidRequest(f"phrases takes 1 to {limits.PHRASES} phrases, none empty.")
        if sum(len(text.encode()) for text in texts) > limits.PHRASE_BYTES:
            raise InvalidRequest(f"phrases must fit in {limits.PHRASE_BYTES} bytes together.")
        vocabulary, self._end_tokens = setting.vocabulary, setting.end_tokens
        self._lead = setting.output_start.lead.encode()
        forms = {text: vocabulary.forms(text, "phrases") for text in texts}
        self._groups = [[form for text in group for form in forms[text]] for group in groups]
        self.shows = vocabulary.special_within(texts) & vocabulary.special_markers
        self._automaton = Automaton(self._groups, vocabulary.showing(setting.shown or self.shows))

        usual = [token for text in texts for token in _usual(text, forms[text][-1], vocabulary)]
        self._offers = np.setdiff1d(usual, self._end_tokens)
        self._after, self._hits = self._automaton.table(self._offers)  # [states, offers]
        self._bits = 1 << np.arange(len(groups))
        self._costs = self._fewest_offers()  # [states, phrases]
        if self._costs[0].max() == _NEVER:
            phrase = quote(groups[self._costs[0].argmax()][0])
            message = f"require cannot write {phrase} without an end token."
            raise NoLegalOutput(message, "stop_token_ids")
        self.reserves = int(self._costs[0].sum())

    def initial(self, plan: Plan) -> Array:
        # Where the tokens are another constraint's to choose, phrases cannot be forced.
        self._forces = not plan.closed
        if self._forces and self.reserves > plan.tokens:
            message = f"require needs {self.reserves} tokens for its phrases, and max_tokens leaves"
            raise NoLegalOutput(f"{message} {max(plan.tokens, 0)}.", "max_tokens")
        return np.array([[0, 0, plan.tokens]])

    def advance(self, states: Array, tokens: Ints) -> Array:
        match, hits = self._automaton.walk(states[:, _MATCH], tokens)
        return np.stack([match, states[:, _MET] | hits, states[:, _LEFT] - 1], axis=1)

    def needed(self, states: Array) -> Ints:
        """Counts the tokens that finish one phrase from here, and then each of the rest."""
        unmet = (states[..., _MET, None] & self._bits) == 0
        head_start = (self._costs[0] - self._costs[states[..., _MATCH]]) * unmet
        return (self._costs[0] * unmet).sum(axis=-1) - head_start.max(axis=-1)  # type: ignore[no-any-return]

    def offers(self, states: Array) -> tuple[Ints, Ints]:
        """Offers each token that brings a beam nearer, and the end tokens to finished beams."""
        needed = self.needed(states)
        rows, offers = np.nonzero(self._needed_after_offers(states) < needed[:, None])
        done, ends = np.flatnonzero(needed == 0), self._end_tokens
        return (
            np.concatenate([rows, done.repeat(len(ends))]),
            np.concatenate([self._offers[offers], np.tile(ends, len(done))]),
        )

    def restrict(self, states: Array, mask: Mask) -> None:
        mask.ban(np.flatnonzero(self.needed(states))[:, None], self._end_tokens)
        # Any other token may lose a beam its place within a phrase.
        restarted = states.copy()
        restarted[:, _MATCH] = 0
        at_worst = self.needed(restarted)
        tight = np.flatnonzero(at_worst >= np.maximum(states[:, _LEFT], 1))
        if self._forces and len(tight):
            in_time = self._needed_after_offers(states[tight]) < states[tight, _LEFT, None]
            rows, offers = np.nonzero(in_time)
            legal = Mask(len(tight), mask.vocab, legal=False)
            legal.allow(rows, self._offers[offers])
            mask.words[tight] &= legal.words

    def accepts(self, text: bytes) -> bool:
        text = text.removeprefix(self._lead)
        return all(any(phrase in text for phrase in group) for group in self._groups)

    def _needed_after_offers(self, states: Array) -> Ints:
        """Returns `needed` after each offer: [rows, offers]. Most beams share their state."""
        distinct, rows = np.unique(states[:, :_LEFT], axis=0, return_inverse=True)
        needed = np.empty((len(distinct), len(self._offers)), np.int32)
        size = max(1, _AT_ONCE // max(1, len(self._offers) * len(self._bits)))
        for block in (slice(start, start + size) for start in range(0, len(distinct), size)):
            match, met = distinct[block, _MATCH], distinct[block, _MET, None]
            needed[block] = self.needed(np.stack([self._after[match], met | self._hits[match]], -1))
        return needed[rows]

    def _fewest_offers(self) -> Ints:
        """Counts the offers that complete each phrase from each state. It is a breadth-first
        search backwards from the states that need one, with a bit for each phrase.
        """
        count = len(self._after)
        edges = np.unique(self._after.astype(np.int64) * count + np.arange(count)[:, None])
        sources, bounds = edges % count, edges.searchsorted(np.arange(count + 1) * count)
        costs = np.full((count, len(self._bits)), _NEVER)
        found = new = np.bitwise_or.reduce(self._hits, axis=1)
        for cost in range(1, count + 1):
            if not len(states := np.flatnonzero(new)):
                break
            costs[states] = np.where(new[states, None] & self._bits, cost, costs[states])
            owners, entering = expand(bounds[states], bounds[states + 1])
            reached = np.zeros_like(new)
            np.bitwise_or.at(reached, sources[entering], new[states[owners]])
            new = reached & ~found
            found = found | new
        return costs


def _groups(phrases: list[str | list[str]]) -> list[list[str]]:
    return [[phrase] if isinstance(phrase, str) else phrase for phrase in phrases]


def _usual(phrase: str, normalized: bytes, vocabulary: Vocabulary) -> list[int]:
    """Returns the tokens of a phrase after a space, and within a word."""
    text = normalized.decode(errors="replace")
    spaced, bare = map(vocabulary.spell_exactly, (" " + text.removeprefix(" "), text))
    if spaced is None or vocabulary.markers.misspelled(phrase):
        raise InvalidRequest(f"{quote(phrase)} {vocabulary.speller.why_not(phrase)}.", "phrases")
    return spaced + (bare or [])

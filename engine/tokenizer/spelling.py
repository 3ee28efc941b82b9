"""Spells text: finds the tokens that it would have had in training, as part of an output."""

from collections.abc import Sequence

from ..errors import quote
from .markers import Markers
from .pieces import Pieces
from .target import NO_TOKEN, TargetTokenizer

Spelled = list[int] | None  # None if the vocabulary cannot spell the text

_HEAD = 32  # this many leading characters of a text may change the tokens before it


class Speller:
    def __init__(
        self, target: TargetTokenizer, pieces: Pieces, markers: Markers, control: frozenset[int]
    ) -> None:
        """In `pieces`, every token but the `control` ones spells its name."""
        self._target, self._pieces, self._markers, self._control = target, pieces, markers, control
        self._suspects = control | {NO_TOKEN, target.unknown}
        ordinary = (p.strip() for t, p in enumerate(target.pieces) if t not in target.added)
        # A word of the vocabulary, to see what the tokenizer does around words.
        self._word = "a"
        if self._target.encode(["a"])[0] in ([], [target.unknown], [NO_TOKEN]):
            self._word = next(filter(bytes.isalnum, ordinary), b"a").decode()
        # SentencePiece marks a text's first word with a space that is not part of the text.
        self.adds_space = self._join(target.encode([self._word])[0]).startswith(b" ")

    def at_start(self, texts: Sequence[str]) -> list[Spelled]:
        """Tokenizes each text as the whole target of an encoder-decoder."""
        lead = " " * self.adds_space
        encoded = zip(texts, self._target.encode(texts), strict=True)
        return [self._checked(text, tokens, lead) for text, tokens in encoded]

    def inside(self, texts: Sequence[str]) -> list[Spelled]:
        """Tokenizes each text as a continuation of other text, without adding a leading space."""
        if not self.adds_space:
            return self.at_start(texts)
        # An anchor word in front absorbs the space that the tokenizer adds. If the text would
        # merge with that word, "#" is the anchor.
        anchors = [self._word if text.startswith(" ") else "#" for text in texts]
        before = dict(zip((self._word, "#"), self._target.encode([self._word, "#"]), strict=True))
        anchored = self._target.encode([a + text for a, text in zip(anchors, texts, strict=True)])
        return [
            self._after_anchor(text, before[anchor], tokens)
            for text, anchor, tokens in zip(texts, anchors, anchored, strict=True)
        ]

    def gap_after(self, text: str, gap: str) -> tuple[str, bool]:
        """Returns what the tokenizer makes of the white space `gap` between `text` and a word, and
        whether it keeps the gap before a marker as well.
        """
        alone, spaced, whole = self._target.encode([text, text + gap, text + gap + self._word])
        rest = self._join(whole[len(alone) :]).decode(errors="replace")
        if whole[: len(alone)] == alone and rest.endswith(self._word):
            return rest.removesuffix(self._word), spaced != alone
        return gap, spaced != alone

    def ending(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the last tokens of a text that ends in white space, and the tokens that replace
        them when a word follows.

        GPT-2 has one token for two line breaks, but not if a word follows them.
        """
        if not text[-1:].isspace():
            return [], []
        alone, whole, word = self._target.encode([text, text + self._word, self._word])
        same = _shared(alone, whole)
        old, new = alone[same:], whole[same : -len(word)]
        return (old, new) if self._join(old) == self._join(new) else ([], [])

    def spanned_end(self, text: str, continuations: Sequence[str]) -> str:
        """Returns the end of `text` whose tokens change when one of `continuations` follows."""
        last = text.encode()[-1]
        joining = {c[:_HEAD] for c in continuations if self._pieces.has_pair(last, c.encode()[0])}
        if not joining:
            return ""
        alone, *wholes = self._target.encode([text, *(text + head for head in joining)])
        same = min(_shared(alone, whole) for whole in wholes)
        # A token may be part of a character, which can only move as a whole.
        while same and b"\x80" <= self._join(alone[same:]) < b"\xc0":
            same -= 1
        return self._join(alone[same:]).decode(errors="replace")

    def why_not(self, text: str) -> str:
        """Returns why `text` cannot be spelled, to complete a sentence that begins by naming it."""
        if name := self._markers.misspelled(text):
            return f"holds {quote(name)}, which looks like this model's added tokens but is none"
        return "cannot be spelled in this model's vocabulary"

    def _after_anchor(self, text: str, anchor: list[int], tokens: list[int]) -> Spelled:
        rest = tokens[len(anchor) :]
        fits = tokens[: len(anchor)] == anchor
        if fits and self._is_exact(text, rest):
            return rest
        [alone] = self.at_start([text])
        if alone is None:
            return None
        wanted = " " * text.startswith(" ")
        normalized = wanted.encode() + self._pieces.join(alone).removeprefix(b" ")
        if not self._control.isdisjoint(tokens):
            return self._pieces.longest_match(text.encode())
        if fits and self._join(rest).lstrip(b" ") == normalized.lstrip(b" "):
            return rest
        # In a word-level vocabulary, a word has only one token, whatever comes before it.
        return self._pieces.longest_match(normalized) or alone

    def _checked(self, text: str, tokens: list[int], lead: str) -> Spelled:
        """Returns `tokens`, with control tokens respelled as text, or None if they lose text."""
        if self._is_exact(lead + text, tokens):
            return tokens
        if not self._control.isdisjoint(tokens):  # Control tokens' names stay plain text.
            return self._pieces.longest_match((lead + text).encode())
        if not tokens or NO_TOKEN in tokens:
            return None
        unknown = self._target.unknown
        if unknown is not None and tokens.count(unknown) > text.count(self._name(unknown)):
            return None
        return tokens if self._target.keeps(text, self._pieces.join(tokens)) else None

    def _is_exact(self, text: str, tokens: list[int]) -> bool:
        return self._suspects.isdisjoint(tokens) and self._pieces.join(tokens) == text.encode()

    def _join(self, tokens: list[int]) -> bytes:
        return self._pieces.join([token for token in tokens if token != NO_TOKEN])

    def _name(self, token: int) -> str:
        return self._target.names[token] or ""


def _shared(first: list[int], second: list[int]) -> int:
    """Returns the length of the two lists' common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))

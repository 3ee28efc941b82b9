"""The vocabulary as llguidance sees it, and what keeps added tokens whole under a grammar.

llguidance matches bytes. It would allow `<a_12>` letter by letter, and never as a special token.
So it gets some tokens beyond the model's own, whose bits in a mask are read here and then dropped:

    alias   a special marker's name as plain text
    probe   nonsense that begins as markers do; where it is legal, the text is free
    byte    one for each byte, to look ahead with
    stem    the beginning of a marker's name, so that llguidance leaves the marker open
"""

from collections.abc import Iterable
from weakref import proxy

import numpy as np
from llguidance import LLMatcher

from ...arrays import Array, Ints
from ...tokenizer.markers import family
from ...tokenizer.vocabulary import Vocabulary

# Caps the forced text that is tokenized, since llguidance asks for it again per step and per beam.
FORCED_CHARACTERS = 1024
_SHORT_STEM = 2  # tokens; llguidance looks back this far by itself
_MOST_LOOKALIKES = 8  # how many lookalike tokens are checked at one step
_FEW_TOKENS = 64  # With more legal tokens than this, the text counts as free.
_MOST_BYTES_AHEAD = 128  # how many bytes are tried after a lookalike token


class GrammarTokens:
    """A tokenizer in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self._size = proxy(vocabulary), vocabulary.size
        # 0xFF marks a token as special.
        self.tokens = [
            piece if piece and piece[0] != 0xFF else b"\xff" + vocabulary.label(token).encode()
            for token, piece in enumerate(vocabulary.pieces)
        ]
        self.byte_tokens = self._add(bytes([byte]) for byte in range(256))

        names, pieces = vocabulary.markers.ids, vocabulary.marked_pieces
        self._markers = np.array(sorted(names.values()), np.int64)
        special = sorted(vocabulary.special_markers)
        self._alias_of = dict(zip(special, self._add(pieces[t] for t in special), strict=True))
        self._special_of = {alias: token for token, alias in self._alias_of.items()}
        self._special = np.array(special, np.int64)
        self._aliases = np.array(list(self._special_of), np.int64)
        nonsense = sorted({_nonsense(pieces[token]) for token in names.values()})
        probes = dict(zip(nonsense, self._add(nonsense), strict=True))
        self._all_probes = list(probes.values())
        self._probes = np.array([probes[_nonsense(pieces[token])] for token in special], np.int64)

        stems = sorted({name[:length] for name in names for length in range(1, len(name))})
        self._stem_of = dict(zip(stems, self._add(stem.encode() for stem in stems), strict=True))
        self._longest_stem = max(map(len, stems), default=0)
        self._shapes = {_shape(name) for name in names}
        self._stem_shapes = {_shape(stem) for stem in stems}
        # Requests differ in their end tokens, so llguidance gets one of its own, as the last.
        (self.eos_token_id,) = self._add([b"\xff<end>"])
        self._tails = self._find_tails({name[0] for name in names})
        shortest_first = sorted(self._tails, key=lambda token: len(self.tokens[token]))
        self._lookalikes = np.array(shortest_first, np.int64)
        self._watched = np.zeros(-(-len(self.tokens) // 32), np.uint32)
        _set_bits(self._watched, np.concatenate([self._aliases, self._lookalikes]))

    def __call__(self, text: str) -> list[int]:
        """Returns the usual tokens for the longest prefix of `text` that can be spelled."""
        text, last = ("" + text)[:FORCED_CHARACTERS], []  # llguidance tries bytes first.
        if stem := self._long_stem(text):
            text, last = text.removesuffix(stem), [self._stem_of[stem]]
        while (tokens := self._vocabulary.spell_exactly(text)) is None:
            text, last = text[:-1], []
        return [self._alias_of.get(token, token) for token in tokens] + last

    def consume(self, matcher: LLMatcher, token: int) -> None:
        alias = self._alias_of.get(token)
        matcher.consume_token(alias if alias and matcher.validate_tokens([alias]) else token)

    def forced(self, matcher: LLMatcher) -> tuple[list[int], list[int]]:
        """Returns the tokens that are forced next, as llguidance's ids and as the model's."""
        tokens = matcher.compute_ff_tokens()
        own = [self._special_of.get(token, token) for token in tokens]
        count = next((at for at, token in enumerate(own) if token >= self._size), len(own))
        return tokens[:count], own[:count]

    def own_mask(self, matcher: LLMatcher, words: Array, named: Ints, stem: str) -> Array:
        """Converts llguidance's mask to a mask over the model's tokens.

        In free text, such as a JSON string, only the `named` special tokens are legal. `stem` is
        what the text ends in, if that could become a marker's name.
        """
        own = words[: -(-self._size // 32)].copy()
        own[-1] &= 0xFFFFFFFF >> -self._size % 32
        is_free = all(words.item(probe >> 5) >> (probe & 31) & 1 for probe in self._all_probes)
        if is_free and not len(named):  # also true of a vocabulary without markers
            return own
        if not stem and own.any() and not (words[: len(self._watched)] & self._watched).any():
            return own
        if (legal := _has_bits(words, self._aliases)).any():
            legal &= ~_has_bits(words, self._probes) | np.isin(self._special, named)
            _set_bits(own, self._special[legal])
        if not own.any():  # A stem is forced, though no marker completes it.
            forced = b"".join(self.tokens[token] for token in matcher.compute_ff_tokens()[:1])
            usual = self._vocabulary.spell_exactly(forced.decode(errors="replace")) or []
            _set_bits(own, np.array(usual[:1], np.int64))
        for token in self._lookalikes[_has_bits(own, self._lookalikes)][:_MOST_LOOKALIKES].tolist():
            if self._spells_marker(matcher, token, self._tails[token]):
                _clear_bits(own, np.array([token]))
        if stem and np.bitwise_count(own).sum() <= _FEW_TOKENS:
            self._leave_stem(matcher, own, stem)
        return own

    def stem_after(self, stem: str, token: int) -> str:
        if stem and (longer := self._extend(stem, token)) in self._stem_of:
            return longer
        return self._tails.get(token, "")

    def split(self, own: Array) -> tuple[Array, Array]:
        """Splits a mask in two: its markers, and its other tokens."""
        others = own.copy()
        _clear_bits(others, self._markers)
        return own ^ others, others

    def _leave_stem(self, matcher: LLMatcher, own: Array, stem: str) -> None:
        """Bans the tokens that would spell out a marker from `stem`, unless no others are legal.

        After the "<" of `<a_1>|<b>`, only "b" may follow, since the marker has its own token.
        """
        legal = np.flatnonzero(np.unpackbits(own.view(np.uint8), bitorder="little")).tolist()
        spelling = [
            token
            for token in legal
            if self._vocabulary.markers.begins(text := self._extend(stem, token))
            or (text in self._stem_of and self._spells_marker(matcher, token, text))
        ]
        if len(spelling) < len(legal):
            _clear_bits(own, np.array(spelling, np.int64))

    def _extend(self, stem: str, token: int) -> str:
        return stem + str(self._vocabulary.marked_pieces[token].decode(errors="replace"))

    def _add(self, pieces: Iterable[bytes]) -> list[int]:
        first = len(self.tokens)
        self.tokens += pieces
        return list(range(first, len(self.tokens)))

    def _long_stem(self, text: str) -> str | None:
        """Returns the unfinished marker name at the end of `text`, if llguidance would miss it."""
        tails = (text[-length:] for length in range(min(len(text), self._longest_stem), 0, -1))
        if stem := next((tail for tail in tails if tail in self._stem_of), None):
            tokens = self._vocabulary.spell_exactly(stem)
            return stem if tokens is None or len(tokens) > _SHORT_STEM else None
        return None

    def _find_tails(self, initials: set[str]) -> dict[int, str]:
        """Maps each lookalike, an ordinary token such as " <" that ends in a stem, to its stem."""
        tails, markers = {}, set(self._markers.tolist())
        for token, piece in enumerate(self._vocabulary.pieces if initials else ()):
            text = piece.decode(errors="replace")
            if token not in markers and not initials.isdisjoint(text):
                ends = (text[start:] for start in range(len(text)))
                if tail := next((end for end in ends if end in self._stem_of), None):
                    tails[token] = tail
        return tails

    def _spells_marker(self, matcher: LLMatcher, token: int, stem: str) -> bool:
        """Whether all that can follow `token`, which ends `stem`, completes a marker's name."""
        again = self.byte_tokens[stem.encode()[0]]
        if matcher.validate_tokens([token, again, again]) == 3:  # the quick answer, in free text
            return False
        paths = [(_after(matcher, token), stem)]
        for _ in range(_MOST_BYTES_AHEAD):
            if not paths:
                return True
            matcher, stem = paths.pop()
            if matcher.is_accepting():
                return False
            ways = {_shape(stem + chr(byte)): byte for byte in self.next_bytes(matcher)}
            if len(ways) > 1:
                ways.pop(_shape(stem), None)  # One more digit shows nothing new.
            for shape, byte in ways.items():
                if shape in self._stem_shapes:
                    paths.append((_after(matcher, self.byte_tokens[byte]), stem + chr(byte)))
                elif shape not in self._shapes:
                    return False
        return False

    def next_bytes(self, matcher: LLMatcher) -> list[int]:
        if forced := matcher.compute_ff_bytes():
            return [forced[0]]
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        return list(np.flatnonzero(_has_bits(words, np.array(self.byte_tokens))).tolist())


def _has_bits(words: Array, tokens: Ints) -> Array:
    return (words[tokens >> 5] >> (tokens & 31) & 1).astype(np.bool_)  # type: ignore[no-any-return]


def _set_bits(words: Array, tokens: Ints) -> None:
    np.bitwise_or.at(words, tokens >> 5, (1 << (tokens & 31)).astype(np.uint32))


def _clear_bits(words: Array, tokens: Ints) -> None:
    np.bitwise_and.at(words, tokens >> 5, ~(1 << (tokens & 31)).astype(np.uint32))


def _after(matcher: LLMatcher, token: int) -> LLMatcher:
    matcher = matcher.deep_copy()
    matcher.consume_token(token)
    return matcher


def _nonsense(piece: bytes) -> bytes:
    """Returns the text of a marker's probe token: `<a_12>` gives `<<<`."""
    name = piece.lstrip(b" ")
    return piece.removesuffix(name) + name[:1] * 3


def _shape(name: str) -> str:
    r"""Returns a name's family if it is in brackets, or else the name.

    So any number counts as a marker's, and `<a_\d+>` means the tokens that exist.
    """
    return family(name) if name[0] in "<[" else name

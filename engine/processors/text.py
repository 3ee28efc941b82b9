"""How one request's tokens become its text."""

import codecs
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import itemgetter
from typing import Self

from ..params import Params
from ..tokenizer.output_start import OutputStart
from ..tokenizer.pieces import Pieces
from ..tokenizer.vocabulary import Vocabulary
from .automaton import Automaton
from .base import Constraint
from .chain import Chain


def decode(text: bytes) -> str:
    """A last character that is still incomplete is left out."""
    return codecs.utf_8_decode(text, "replace", False)[0]


def without_lead(text: bytes, lead: bytes) -> bytes:
    """Cuts the lead off a text. Nothing is left of one that has not yet got past it."""
    return b"" if lead.startswith(text) else text.removeprefix(lead)


def decode_all(texts: Iterable[bytes]) -> list[str]:
    return list(map(itemgetter(0), map(codecs.utf_8_decode, texts, repeat("replace"))))


@dataclass(frozen=True)
class TextRules:
    pieces: Pieces
    lead: bytes  # is cut from the text's beginning, if it stands there
    stops: Sequence[bytes]  # sorted
    automaton: Automaton | None = None  # finds them

    @classmethod
    def of(
        cls, params: Params, chain: Chain, output_start: OutputStart, vocabulary: Vocabulary
    ) -> Self:
        """The text keeps the special tokens that a stop string or a constraint asks for, but
        never an end token or the one that the checkpoint forces first.
        """
        stops = sorted({form for stop in params.stops for form in vocabulary.forms(stop, "stop")})
        shown = vocabulary.special
        if params.skip_special_tokens:
            asked = [p.shows for p in chain.processors if isinstance(p, Constraint)]
            asked = list(filter(None, [*asked, vocabulary.special_within(params.stops)]))
            # A catalog's set is large, and its pieces are cached: it is copied only if it must be.
            shown = asked[0] if len(asked) == 1 else frozenset().union(*asked)
        hidden = [*chain.bounds.end_tokens.tolist(), chain.bounds.forced_first]
        pieces = vocabulary.showing(shown, hidden)
        automaton = Automaton([stops], pieces) if stops else None
        return cls(pieces, output_start.lead.encode(), stops, automaton)

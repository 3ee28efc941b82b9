"""Where an output begins, and so what stood between the prompt and its first word in training."""

from dataclasses import dataclass, replace
from unicodedata import category, east_asian_width

from ..params import Chat, Prompt
from .chat import answer_gap
from .vocabulary import Prefix, Vocabulary

_TAIL = 256  # characters of the prompt that are enough to see how it ends
_NO_PREFIX = Prefix("")
_SPACE_BEFORE_WORDS = Prefix(" ", before_markers=False)


@dataclass(frozen=True)
class Place:
    prefix: Prefix = _NO_PREFIX  # the default before a catalog's text entries
    # A space that begins the output's tokens, but belongs to the prompt, the chat template or the
    # tokenizer, and so is not part of the output's text.
    lead: str = ""
    prompt: str | None = None  # the prompt's text, if white space moves out of it or into it
    # The place with the prompt as it was sent and no lead, for a request that writes its own space.
    fallback: "Place | None" = None

    @property
    def as_given(self) -> "Place":
        return self.fallback or self


def place_as_given(prompt: Prompt, vocabulary: Vocabulary) -> Place:
    if vocabulary.has_encoder:
        return Place(lead=vocabulary.lead)
    after_word = isinstance(prompt, str) and not prompt[-1].isspace()
    return Place(_SPACE_BEFORE_WORDS) if after_word else Place()


def find_place(prompt: Prompt, vocabulary: Vocabulary) -> Place:
    given = place_as_given(prompt, vocabulary)
    if vocabulary.has_encoder or not isinstance(prompt, str | Chat):
        return given
    text = prompt if isinstance(prompt, str) else vocabulary.render(prompt)
    is_answer = isinstance(prompt, Chat) and not prompt.continue_final_message
    spaced = text
    if isinstance(prompt, Chat) and is_answer:
        spaced += answer_gap(prompt, text, vocabulary.render)
    elif _ends_in_word(text, vocabulary):
        is_glued = isinstance(prompt, Chat) and _takes_no_space(text)
        return given if is_glued else Place(_SPACE_BEFORE_WORDS, fallback=given)

    # A tokenizer joins a space to the word after it, so a last space goes to the output.
    kept = spaced.removesuffix(" ") or spaced
    gap, before_markers = vocabulary.speller.gap_after(kept[-_TAIL:], spaced[len(kept) :])
    place = Place(Prefix(" ", before_markers), " ") if gap == " " else Place()
    if gap != " ":
        kept = spaced
    return replace(place, prompt=None if kept == text else kept, fallback=given)


def _ends_in_word(text: str, vocabulary: Vocabulary) -> bool:
    return not (text[-1:].isspace() or vocabulary.ends_in_marker(text))


def _takes_no_space(text: str) -> bool:
    """After an opening bracket or quotation mark, or in a script that is written without spaces."""
    before, last = text[-2:-1] or " ", text[-1:] or " "
    opens_quotation = last in "\"'`" and (before.isspace() or before in "([{:=")
    return opens_quotation or category(last) in ("Ps", "Pi") or east_asian_width(last) in "WF"

"""Where an output begins, so that it gets the tokens that the whole text would have had."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ..params import Chat, Prompt
from . import join
from .chat import answer_gap
from .vocabulary import Prefix, Vocabulary

_TAIL = 256  # characters of the prompt that are enough to see how its last tokens are cut
_MOST_MOVED = 32  # characters of its end
_NO_PREFIX = Prefix("")
_SPACE_BEFORE_WORDS = Prefix(" ", before_all=False)


@dataclass(frozen=True)
class OutputStart:
    """Two are equal if constraints are spelled alike for them, whatever their prompts."""

    prefix: Prefix = _NO_PREFIX  # the default before a catalog's text entries
    # What begins the output's tokens, but belongs to the prompt, the chat template or the
    # tokenizer, and so is not part of the output's text. It is a space, unless `is_healed`.
    lead: str = ""
    is_healed: bool = False  # whether `lead` is the prompt's end, which the output's tokens span
    changes_prompt: bool = False
    after_space: bool = False  # whether the prompt, as it was sent, ends in white space
    closers: tuple[str, ...] = ()  # what a token begins with that closes a phrase here
    ends_in_token: bool = True  # whether a model would end its answer here, and not go on writing
    # The place with the prompt as it was sent and no lead, for a request that writes its own space.
    fallback: "OutputStart | None" = None

    text: str = field(default="", compare=False)  # the prompt's, as the output's tokens follow it
    # The last tokens of `text` alone, and those that it has instead before a word.
    ending: tuple[list[int], list[int]] = field(default=([], []), compare=False)

    @property
    def as_given(self) -> "OutputStart":
        return self.fallback or self

    def before(self, texts: Sequence[str], vocabulary: Vocabulary) -> "OutputStart":
        """Token healing: if a token would span the join with one of `texts`, as "Paris" does for
        "Par" and "is", the prompt's share of it moves to the output.
        """
        if not (self.text and texts):
            return self
        texts = [self.lead + text for text in texts]
        end = vocabulary.speller.spanned_end(self.text[-_TAIL:], texts)
        if not end and any(text[0].isspace() for text in texts):  # `ending` holds before words.
            end = vocabulary.join(self.ending[0]).decode(errors="replace")
        if not (0 < len(end) < min(len(self.text), _MOST_MOVED) and self.text.endswith(end)):
            return self
        kept = self.text.removesuffix(end)
        ending = ([], []) if end[0].isspace() else vocabulary.speller.ending(kept[-_TAIL:])
        moved = replace(self, text=kept, ending=ending, changes_prompt=True)
        return replace(moved, prefix=_NO_PREFIX, lead=end + self.lead, is_healed=True)


def find_output_start(
    prompt: Prompt, vocabulary: Vocabulary, marker: str | None = None
) -> OutputStart:
    """After `prompt`, or after a `marker` that the output is to hold."""
    is_chat = isinstance(prompt, Chat)
    before = prompt if marker is None else marker
    if vocabulary.has_encoder or not isinstance(before, str | Chat):
        ends_in_token = vocabulary.has_encoder or vocabulary.tokenizer is None
        closers = join.phrase_ends("")
        return OutputStart(lead=vocabulary.lead, closers=closers, ends_in_token=ends_in_token)
    text = before if isinstance(before, str) else vocabulary.render(before)
    is_answer = isinstance(before, Chat) and not before.continue_final_message
    awaited = None if is_answer else join.awaited_closer(text)
    given = OutputStart(
        closers=(*join.phrase_ends(text), *filter(None, [awaited])),
        ends_in_token=is_chat and not awaited,
        after_space=text[-1:].isspace(),
        text=text,
    )
    if not (is_answer or vocabulary.ends_in_marker(text)) and join.takes_space(text):
        return replace(given, prefix=_SPACE_BEFORE_WORDS)

    spaced = text
    if isinstance(before, Chat) and is_answer:
        spaced += answer_gap(before, text, vocabulary.render)
    # A tokenizer joins a space to the word after it, so a last space goes to the output.
    kept = spaced.removesuffix(" ") or spaced
    gap, before_all = vocabulary.speller.gap_after(kept[-_TAIL:], spaced[len(kept) :])
    if gap == " ":
        start = replace(given, prefix=Prefix(" ", before_all), lead=" ", text=kept)
    else:
        start = replace(given, text=spaced, ending=vocabulary.speller.ending(spaced[-_TAIL:]))
    return replace(start, changes_prompt=start.text != text or any(start.ending), fallback=given)

"""Where an output begins, so that it gets the tokens that the whole text would have had."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache

from ..params import Chat, Prompt
from . import join
from .chat import answer_gap
from .vocabulary import Prefix, Vocabulary

_TAIL = 256  # characters of the prompt that are enough to see how its last tokens are cut
_MOST_MOVED = 32  # Token healing moves fewer characters than this from the prompt to the output.
_NO_PREFIX = Prefix("")
_SPACE_BEFORE_WORDS = Prefix(" ", before_all=False)


@dataclass(frozen=True)
class OutputStart:
    """How an output's first tokens join its prompt.

    Two output starts are equal if constraints are tokenized alike for them, whatever their prompts.
    """

    prefix: Prefix = _NO_PREFIX  # the default prefix of a catalog's text entries
    # Text that begins the output's tokens, but belongs to the prompt, the chat template or the
    # tokenizer, and so is not part of the output's text. It is a space, unless `is_healed`.
    lead: str = ""
    is_healed: bool = False  # whether `lead` is the prompt's end, which the output's tokens span
    changes_prompt: bool = False
    after_space: bool = False  # whether the prompt, as it was sent, ends in white space
    closers: tuple[str, ...] = ()  # a token that starts with one of these ends a phrase here
    ends_in_token: bool = True  # whether the model would end its answer with an end token here
    # The output start for the unchanged prompt, with no lead. It serves a request that writes its
    # own space.
    fallback: "OutputStart | None" = None

    text: str = field(default="", compare=False)  # the prompt text that the output's tokens follow
    # The last tokens of `text` on its own, and the tokens that replace them when a word follows.
    ending: tuple[list[int], list[int]] = field(default=([], []), compare=False)

    @property
    def as_given(self) -> "OutputStart":
        return self.fallback or self

    def healed(self, texts: Sequence[str], vocabulary: Vocabulary) -> "OutputStart":
        """Returns the output start for an output that begins with one of `texts` (token healing).

        If a token would span the join, as "Paris" does for "Par" and "is", the prompt's share of
        it moves to the output.
        """
        if not (self.text and texts):
            return self
        texts = [self.lead + text for text in texts]
        end = vocabulary.speller.spanned_end(self.text[-_TAIL:], texts)
        if not end and any(text[0].isspace() for text in texts):  # `ending` assumes a word.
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
    """Returns the output start after `prompt`, or after a `marker` that the output will contain."""
    is_chat = isinstance(prompt, Chat)
    before = prompt if marker is None else marker
    if vocabulary.has_encoder or not isinstance(before, str | Chat):
        return _after_tokens(
            vocabulary.lead, vocabulary.has_encoder or vocabulary.tokenizer is None
        )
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


@cache
def _after_tokens(lead: str, ends_in_token: bool) -> OutputStart:
    return OutputStart(lead=lead, closers=join.phrase_ends(""), ends_in_token=ends_in_token)

"""Converts between text and tokens, for prompts and outputs. Safe to use from any thread."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..arrays import Ints
from ..errors import InvalidRequest, quote
from ..params import Chat, Prompt
from . import chat
from .join import attaches
from .markers import Markers, is_word
from .pieces import Pieces
from .spelling import Spelled, Speller
from .target import NO_TOKEN, TargetTokenizer
from .tools import ToolSupport, find_support, involves_tools

_SLICE, _TOKENS_FROM_A_CUT = 1 << 16, 64
_CACHED_PIECES = 16
_NO_TOKENIZER = "This model has no tokenizer, which {} needs. It serves token ids only."


@dataclass(frozen=True)
class Prefix:
    """What is put before a text when it is spelled as the beginning of an output."""

    text: str
    before_all: bool = True  # If false, it goes only before texts that `Vocabulary.stands_apart`.


class Vocabulary:
    def __init__(
        self,
        tokenizer: Any | None,
        size: int,
        has_encoder: bool,
        chat_template: str | None = None,
        end_tokens: Collection[int] = (),
    ) -> None:
        """Without a tokenizer, every token spells nothing, and text is refused."""
        self.tokenizer, self.has_encoder = tokenizer, has_encoder
        self.size = size  # the logits' width, which may exceed the tokenizer's size
        self.chat_template: str | None = chat_template or getattr(tokenizer, "chat_template", None)
        target = None if tokenizer is None else TargetTokenizer(tokenizer, size, has_encoder)
        self._target = target
        self._names: Sequence[str | None] = target.names if target else [None] * size
        self._spellings = target.pieces if target else [b""] * size
        self.token_ids = target.ids if target else {}  # by name
        self.shares_ids = not (target and target.is_separate)  # between prompts and outputs
        self._prompt_size = size if self.shares_ids else len(tokenizer or ())

        self.special = target.special if target else frozenset()
        # The model's own start, end and padding tokens. In a request's text, their names stay text.
        self._control = (
            target.control | self.special.intersection(end_tokens) if target else frozenset()
        )
        self.special_markers = self.special - self._control
        added = {self.name(token): token for token in target.added} if target else {}
        self.added = frozenset(added.values())
        marked = {n: t for n, t in added.items() if t in self.special or not is_word(n)}
        self._marked = Markers(marked)
        self.markers = Markers({n: t for n, t in marked.items() if t not in self._control})

        self.closers = lru_cache(_CACHED_PIECES)(self._closers)
        self._showing = lru_cache(_CACHED_PIECES)(self._pieces_showing)
        self.pieces = self._pieces_without(self.special)  # as in an output's text, by default
        self._plain = Pieces(self.pieces)
        self.marked_pieces = Pieces(self._pieces_without(self._control))  # as in a request's text
        self.lead = " " if has_encoder and target and self.speller.adds_space else ""

    @cached_property
    def speller(self) -> Speller:
        assert self._target, "callers refuse text first, by the name of its field"
        return Speller(self._target, self.marked_pieces, self.markers, self._control)

    @cached_property
    def tool_support(self) -> ToolSupport:
        return find_support(self._apply_template)

    def require_tokenizer(self, what: str, param: str | None = None) -> Any:
        if self.tokenizer is None:
            raise InvalidRequest(_NO_TOKENIZER.format(what), param or what)
        return self.tokenizer

    # Tokens

    def name(self, token: int) -> str:
        return self._names[token] or f"<id {token}>"

    def label(self, token: int) -> str:
        return self.pieces[token].decode(errors="backslashreplace") or self.name(token)

    def bytes_of(self, token: int) -> bytes:
        return self.pieces[token]

    def join(self, tokens: Sequence[int]) -> bytes:
        return self._plain.join(tokens)

    def showing(self, shown: frozenset[int], hidden: Iterable[int | None] = ()) -> Pieces:
        """Returns pieces that keep the special tokens in `shown`, except those in `hidden`."""
        if not shown:
            return self._plain
        return self._showing(shown, shown.intersection(hidden))

    def special_within(self, texts: Iterable[str]) -> frozenset[int]:
        """Returns the special tokens whose names occur in `texts`."""
        return self.special.intersection(t for text in texts for t in self._marked.within(text))

    def ends_in_marker(self, text: str) -> bool:
        return self._marked.ends(text)

    def stands_apart(self, text: str) -> bool:
        """Whether `text` needs a space after a word. Markers, spaces and punctuation do not."""
        return not (self.markers.begins(text) or attaches(text))

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        _check_ids(ids, self.size, param)

    # Prompts

    def encode_prompt(
        self, prompt: Prompt, add_special_tokens: bool = True, give_up_at: int | None = None
    ) -> list[int]:
        """Returns a prompt's token ids.

        Text with far more tokens than `give_up_at` is refused without being read to its end.
        """
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat):
            # The template writes the special tokens itself.
            prompt, add_special_tokens = self.render(prompt), False
        if isinstance(prompt, str):
            tokenizer = self.require_tokenizer("a prompt of text", field)
            if give_up_at is not None and _surely_exceeds(tokenizer, prompt, give_up_at):
                problem = f"longer than the limit of {give_up_at} tokens"
                raise InvalidRequest(f"The prompt is too long, {problem}. Shorten it.", field)
            prompt = tokenizer.encode(prompt, add_special_tokens=add_special_tokens, verbose=False)
        ids = list(prompt)
        _check_ids(ids, self._prompt_size, "prompt")
        return ids

    def render(self, conversation: Chat) -> str:
        if involves_tools(conversation):
            conversation = self.tool_support.fit(conversation)
        return self._apply_template(conversation)

    def prompt_names(self, ids: list[int]) -> list[str]:
        tokenizer = self.require_tokenizer("return_token_strs")
        if self.shares_ids:
            return list(tokenizer.convert_ids_to_tokens(ids))
        return [self._source_names[token] for token in ids]

    def decode_prompt(self, ids: list[int]) -> str:
        tokenizer = self.require_tokenizer("echo")
        if self.shares_ids:
            return str(tokenizer.decode(ids))
        return "".join(self.prompt_names(ids)).replace("\u2581", " ").strip()

    # Outputs

    def encode_output(self, text: str, param: str) -> list[int]:
        """Returns the tokens in which the model would most likely write `text`."""
        self.require_tokenizer(param)
        assert self._target
        return [token for token in self._target.encode([text])[0] if token != NO_TOKEN]

    def spell(self, text: str, param: str) -> list[int]:
        self.require_tokenizer(param)
        (tokens,) = self.spell_all([text])
        if tokens is None or self.markers.misspelled(text):
            raise InvalidRequest(f"{quote(text)} {self.speller.why_not(text)}.", param)
        return tokens

    def spell_all(self, texts: Sequence[str], begin_output: bool = False) -> list[Spelled]:
        """Tokenizes each text for the middle of an output, or for its start if `begin_output`."""
        is_whole = begin_output and self.has_encoder  # A decoder's output continues its prompt.
        return self.speller.at_start(texts) if is_whole else self.speller.inside(texts)

    def spell_exactly(self, text: str) -> Spelled:
        """Returns tokens that spell exactly `text`: the usual ones, unless they normalize it."""
        (tokens,) = self.spell_all([text])
        if tokens is not None and self.marked_pieces.join(tokens) == text.encode():
            return tokens
        return self.marked_pieces.longest_match(text.encode())

    def spell_openings(self, texts: Sequence[str], prefix: Prefix) -> list[Spelled]:
        """Tokenizes each text as the beginning of an output, including the tokens of `prefix`."""
        whole = [prefix.text + t if prefix.before_all or self.stands_apart(t) else t for t in texts]
        spelled = self.spell_all(whole, begin_output=True)
        if prefix.text and prefix.before_all:
            self._restore_prefix(prefix.text, texts, spelled)
        misspelled = self.markers.misspelled
        return [None if misspelled(t) else tokens for t, tokens in zip(texts, spelled, strict=True)]

    def forms(self, text: str, param: str) -> list[bytes]:
        """Returns the forms that `text` may take in an output: as given, and normalized.

        White space at its ends stays as given, since it says where a word ends.
        """
        self.require_tokenizer(param)
        forms = [text.encode()]
        if (core := text.strip()) and (tokens := self.spell_all([" " + core])[0]):
            normalized = self.marked_pieces.join(tokens).strip()
            forms.append(text.encode().replace(core.encode(), normalized or core.encode(), 1))
        return list(dict.fromkeys(forms))

    def _apply_template(self, conversation: Chat) -> str:
        return chat.render(conversation, self.require_tokenizer("messages"), self.chat_template)

    def _restore_prefix(self, prefix: str, texts: Sequence[str], spelled: list[Spelled]) -> None:
        """Respells the entries of `spelled` in which the tokenizer changed or dropped `prefix`.

        A prefix is used as given, even if it is white space.
        """
        expected, join = (self.lead + prefix).encode(), self.marked_pieces.join
        lost = [n for n, t in enumerate(spelled) if t and not join(t).startswith(expected)]
        head = (
            self.spell_exactly(prefix if prefix.isspace() else self.lead + prefix) if lost else None
        )
        if head:
            bare = self.spell_all([texts[n] for n in lost], begin_output=prefix.isspace())
            for number, tokens in zip(lost, bare, strict=True):
                spelled[number] = tokens and head + tokens

    def _closers(self, marks: tuple[str, ...]) -> Ints:
        """Returns the sorted tokens that begin with one of `marks`, or lack only its last byte."""
        whole = tuple(mark.encode() for mark in marks)
        begun = {mark[:-1] for mark in whole} - {b""}
        pieces = map(self.marked_pieces.__getitem__, range(self.size))
        return np.flatnonzero([p.startswith(whole) or p in begun for p in pieces]).astype(np.int32)

    def _pieces_showing(self, shown: frozenset[int], hidden: frozenset[int]) -> Pieces:
        return Pieces(self._pieces_without(self.special - shown | hidden))

    def _pieces_without(self, hidden: frozenset[int]) -> list[bytes]:
        pieces = self._spellings.copy()
        for token in hidden:
            pieces[token] = b""
        return pieces

    @cached_property
    def _source_names(self) -> dict[int, str]:
        vocab = self.require_tokenizer("prompt").get_vocab()
        return {token: name for name, token in vocab.items()}


def _check_ids(ids: Sequence[int], size: int, param: str) -> None:
    if len(ids) and not 0 <= min(ids) <= max(ids) < size:
        bad = next(token for token in ids if not 0 <= token < size)
        message = f"{param} holds token id {quote(bad)}; ids run from 0 to {size - 1}."
        raise InvalidRequest(message, param)


def _surely_exceeds(tokenizer: Any, text: str, tokens: int) -> bool:
    """Whether `text` certainly has more than `tokens` tokens.

    Tokenizing a megabyte takes a second and 150 MB, so a long text is counted in slices.
    """
    for start in range(0, len(text) - _SLICE, _SLICE):
        ids = tokenizer.encode(
            text[start : start + _SLICE], add_special_tokens=False, verbose=False
        )
        tokens -= len(ids) - _TOKENS_FROM_A_CUT
        if tokens < 0:
            return True
    return False

"""Between text and tokens. Everything downstream works on the bytes that each token spells."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..arrays import Array
from ..errors import InvalidRequest, quote
from ..params import Chat, Prompt

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_SLICE, _TOKENS_FROM_A_CUT = 1 << 16, 64
_CHAT_ARGUMENTS = {
    *("self", "conversation", "messages", "chat_template", "tools", "tokenize", "padding"),
    *("add_generation_prompt", "continue_final_message", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask", "tokenizer_kwargs"),
}


class Vocabulary:
    def __init__(
        self, tokenizer: Any, size: int, has_encoder: bool, chat_template: str | None = None
    ) -> None:
        self.tokenizer = tokenizer
        self.size = size  # of the logits, which may be wider than the tokenizer
        self.chat_template: str | None = chat_template or tokenizer.chat_template
        self._has_encoder = has_encoder
        self._names: list[str | None] = tokenizer.convert_ids_to_tokens(
            list(range(min(size, max(tokenizer.get_vocab().values()) + 1)))
        )
        self._names += [None] * (size - len(self._names))
        self.pieces = _pieces(tokenizer, self._names)  # empty for special tokens
        # SentencePiece marks a text's first word with a space that is not part of the text.
        self._adds_space = self.join(self._encode(["a"])[0]).startswith(b" ")
        self.lead = " " if self._adds_space and has_encoder else ""

    def bytes_of(self, token: int) -> bytes:
        return self.pieces[token]

    def join(self, tokens: Sequence[int]) -> bytes:
        return b"".join(map(self.pieces.__getitem__, tokens))

    def label(self, token: int) -> str:
        piece = self.pieces[token].decode(errors="backslashreplace")
        return piece or self._names[token] or f"<id {token}>"

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        if len(ids) and not 0 <= min(ids) <= max(ids) < self.size:
            bad = next(token for token in ids if not 0 <= token < self.size)
            message = f"{param} holds token id {quote(bad)}; ids run from 0 to {self.size - 1}."
            raise InvalidRequest(message, param)

    def encode_prompt(
        self, prompt: Prompt, add_special_tokens: bool = True, give_up_at: int | None = None
    ) -> list[int]:
        """Text with far more tokens than `give_up_at` is refused without being read to its end."""
        field = "messages" if isinstance(prompt, Chat) else "prompt"
        if isinstance(prompt, Chat):
            # The template writes the special tokens itself.
            prompt, add_special_tokens = self._render(prompt), False
        if isinstance(prompt, str):
            if give_up_at is not None and self._surely_exceeds(prompt, give_up_at):
                message = f"The prompt is longer than the limit of {give_up_at} tokens. Shorten it."
                raise InvalidRequest(message, field)
            prompt = self.tokenizer.encode(
                prompt, add_special_tokens=add_special_tokens, verbose=False
            )
        ids = list(prompt)
        self.check_ids(ids, "prompt")
        return ids

    def encode_output(self, text: str) -> list[int]:
        """The tokens in which the model would most likely write `text`."""
        return [token for token in self._encode([text])[0] if token < self.size]

    def spell(self, text: str, param: str) -> list[int]:
        """Tokens whose bytes are exactly `text`: the usual ones wherever those are exact."""
        (tokens,) = self.spell_all([text])
        if tokens is None:
            raise InvalidRequest(f"This model's vocabulary cannot spell {quote(text)}.", param)
        return tokens

    def spell_all(self, texts: Sequence[str]) -> list[list[int] | None]:
        usual = self._encode([t.removeprefix(" ") for t in texts] if self._adds_space else texts)
        return [
            tokens if self.join(tokens) == text.encode() else self._spell_inside_word(text)
            for text, tokens in zip(texts, usual, strict=True)
        ]

    def continuations(self, data: bytes) -> list[int]:
        """The tokens that spell a beginning of `data`, or all of it and more."""
        lengths = range(1, min(len(data), self._longest + 1))
        tokens = [token for length in lengths for token in self._ids.get(data[:length], ())]
        index = bisect_left(self._sorted, data)
        while index < len(self._sorted) and self._sorted[index].startswith(data):
            tokens += self._ids[self._sorted[index]]
            index += 1
        return tokens

    def _surely_exceeds(self, text: str, tokens: int) -> bool:
        """Tokenizing a megabyte takes a second and 150 MB, so a long text is counted in slices."""
        for start in range(0, len(text) - _SLICE, _SLICE):
            tokens -= len(self._encode([text[start : start + _SLICE]])[0]) - _TOKENS_FROM_A_CUT
            if tokens < 0:
                return True
        return False

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        side = "text_target" if self._has_encoder else "text"
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self.tokenizer(**{side: list(texts)}, **options)["input_ids"] if texts else []

    def _spell_inside_word(self, text: str) -> list[int] | None:
        """For text that the tokenizer would change: it adds a space, normalises, or finds a
        special token's name. A mark in front takes the added space; failing that, longest match.
        """
        data = text.encode()
        mark, marked = self._encode(["#", "#" + text])
        if self.join(marked[len(mark) :]) == data:
            return marked[len(mark) :]
        tokens, start = [], 0
        while start < len(data):
            ends = range(min(len(data), start + self._longest), start, -1)
            end = next((end for end in ends if data[start:end] in self._ids), None)
            if end is None:
                return None
            tokens.append(self._ids[data[start:end]][-1])  # Byte fallbacks have the lower ids.
            start = end
        return tokens

    @cached_property
    def piece_array(self) -> Array:
        return np.array(self.pieces, object)

    @cached_property
    def _ids(self) -> dict[bytes, list[int]]:
        ids: dict[bytes, list[int]] = {}
        for token, piece in enumerate(self.pieces):
            if piece:
                ids.setdefault(piece, []).append(token)
        return ids

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.pieces))

    def _render(self, chat: Chat) -> str:
        if self.chat_template is None:
            message = "This model has no chat template: send a prompt, or set --chat-template."
            raise InvalidRequest(message, "messages")
        if reserved := sorted(_CHAT_ARGUMENTS.intersection(chat.template_kwargs)):
            message = f"chat_template_kwargs cannot set {reserved[0]}."
            raise InvalidRequest(message, "chat_template_kwargs")
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(chat.messages),
                tools=chat.tools,
                chat_template=self.chat_template if isinstance(self.chat_template, str) else None,
                add_generation_prompt=chat.add_generation_prompt
                and not chat.continue_final_message,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.template_kwargs,
            )
        except (TemplateError, ValueError, TypeError, LookupError) as error:
            message = f"The chat template refused these messages: {quote(str(error), 300)}"
            raise InvalidRequest(message, "messages") from error
        return text


def _pieces(tokenizer: Any, names: list[str | None]) -> list[bytes]:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else "Metaspace"
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(token for token in added if added[token].special)}

    def piece(token: int, name: str | None) -> bytes:
        if name is None or token in special:
            return b""
        if "ByteLevel" in decoder:
            spelled = token not in added and all(character in byte_of for character in name)
            return bytes(map(byte_of.__getitem__, name)) if spelled else name.encode()
        if "ByteFallback" in decoder and (match := _BYTE_PIECE.fullmatch(name)):
            return bytes.fromhex(match[1])
        if "WordPiece" in decoder:
            return (name[2:] if name.startswith("##") else " " + name).encode()
        if decoder == "null":  # Such a tokenizer decodes by joining its tokens with spaces.
            return (" " + name).encode()
        return name.replace("\u2581", " ").encode()

    return [piece(token, name) for token, name in enumerate(names)]

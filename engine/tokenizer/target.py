"""What a transformers tokenizer says about the model's output: its tokens' names and bytes, and
how it splits a text. An encoder-decoder's target side may differ from its source side.
"""

import copy
import json
import re
from collections.abc import Sequence
from typing import Any

from transformers import ByT5Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ..errors import LoadError, quote
from .languages import language_tokens

NO_TOKEN = -1  # stands for a piece of text that the model has no logit for

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}
_SAMPLE_TEXT = "The café is open in 日本 and Ελλάδα 🎉"
_SAMPLE_TOKENS = 64


class TargetTokenizer:
    """The tokenizer for the model's output. It is safe to use from any thread.

    transformers tokenizes a target by switching the tokenizer's mode and switching it back, and
    meanwhile another thread's prompt would be split as a target. Nothing here switches a shared
    tokenizer.
    """

    def __init__(self, tokenizer: Any, size: int, has_encoder: bool) -> None:
        self._size, self._backend = size, getattr(tokenizer, "backend_tokenizer", None)
        self.is_separate = bool(getattr(tokenizer, "separate_vocabs", False))
        self.names = self._read_names(tokenizer)
        self.ids = {name: token for token, name in enumerate(self.names) if name is not None}

        added = {token.content: token.special for token in tokenizer.added_tokens_decoder.values()}
        special = [*tokenizer.all_special_tokens, *(name for name in added if added[name])]
        self.added, self.special = self._ids_of([*added, *special]), self._ids_of(special)
        self.control = self._ids_of([tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token])
        languages = frozenset(t for t in language_tokens(tokenizer).values() if t < size)
        self.special, self.control = self.special | languages, self.control | languages
        self.unknown = self.ids.get(tokenizer.unk_token)
        self.pieces = self._read_pieces(tokenizer)  # Special tokens spell their names here.

        if self._backend:
            self._backend.no_truncation()  # as transformers does before each of its own calls
            self._backend.no_padding()
        elif has_encoder and not languages and hasattr(tokenizer, "_switch_to_target_mode"):
            tokenizer = copy.deepcopy(tokenizer)
            tokenizer._switch_to_target_mode()
        self._tokenizer = tokenizer
        self._check_pieces()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenizes each text, without adding start and end tokens."""
        if not self._backend:
            names = map(self._tokenizer.tokenize, texts)
            return [[self.ids.get(name, NO_TOKEN) for name in text] for text in names]
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [
            ids
            if max(ids := encoding.ids, default=0) < self._size
            else [token if token < self._size else NO_TOKEN for token in ids]
            for encoding in encodings
        ]

    def keeps(self, text: str, spelled: bytes) -> bool:
        """Whether `spelled` equals `text` up to normalization. BPE drops unknown characters."""
        if not self._backend:  # Slow tokenizers give the unknown token instead.
            return True
        texts = [text, spelled.decode(errors="replace")]
        if normalizer := self._backend.normalizer:
            texts = [normalizer.normalize_str(text) for text in texts]
        given, kept = ("".join(text.replace("\u2581", " ").split()) for text in texts)
        return given == kept

    def _ids_of(self, names: Sequence[str | None]) -> frozenset[int]:
        return frozenset(self.ids[name] for name in names if name in self.ids)

    def _read_names(self, tokenizer: Any) -> list[str | None]:
        vocab = tokenizer.target_encoder if self.is_separate else tokenizer.get_vocab()
        names: list[str | None] = [None] * self._size
        for name, token in vocab.items():
            if token < self._size:
                names[token] = name
        if not self.is_separate:  # An added token takes over the id of an ordinary one.
            for token, added in tokenizer.added_tokens_decoder.items():
                if token < self._size:
                    names[token] = added.content
        return names

    def _read_pieces(self, tokenizer: Any) -> list[bytes]:
        backend = self._backend
        decoder = json.dumps(json.loads(backend.to_str())["decoder"]) if backend else "Metaspace"
        has_bytes = isinstance(tokenizer, ByT5Tokenizer)

        def piece(token: int, name: str | None) -> bytes:
            if name is None:
                return b""
            if has_bytes:
                return name.encode("utf-8" if token in self.added else "latin-1")
            if "ByteLevel" in decoder:
                spelled = token not in self.added and all(letter in _BYTE_OF for letter in name)
                return bytes(map(_BYTE_OF.__getitem__, name)) if spelled else name.encode()
            if "ByteFallback" in decoder and (match := _BYTE_PIECE.fullmatch(name)):
                return bytes.fromhex(match[1])
            if "WordPiece" in decoder:
                return (name[2:] if name.startswith("##") else " " + name).encode()
            if decoder == "null":  # Such a tokenizer decodes by joining its tokens with spaces.
                return (" " + name).encode()
            return (name if token in self.special else name.replace("\u2581", " ")).encode()

        return [piece(token, name) for token, name in enumerate(self.names)]

    def _check_pieces(self) -> None:
        """Checks that the pieces join to what the tokenizer decodes.

        Otherwise a tokenizer of an unknown kind would silently give wrong text.
        """
        [sentence] = self.encode([_SAMPLE_TEXT])
        sentence = [token for token in sentence if token not in (NO_TOKEN, *self.special)]
        # The sentence may have no word in a small vocabulary, so some single tokens are tried too.
        spread = range(0, self._size, 1 + self._size // _SAMPLE_TOKENS)
        words = [[t] for t in spread if t not in self.added and self.pieces[t].strip().isalnum()]
        for tokens in (sentence, *words):
            joined = b"".join(self.pieces[token] for token in tokens).decode(errors="replace")
            decoded = self._decode(tokens)
            if joined.split() != decoded.split():
                raise LoadError(
                    f"its tokenizer decodes tokens to {quote(decoded)} whose pieces join to "
                    f"{quote(joined)}; this kind of tokenizer is not supported"
                )

    def _decode(self, tokens: list[int]) -> str:
        if self.is_separate:  # `decode` would take some ids for the source's special tokens.
            return str(self._tokenizer.spm_target.decode_pieces([self.names[t] for t in tokens]))
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

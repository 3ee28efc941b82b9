"""llguidance, set up for one vocabulary. Imported when the first grammar is."""

import json
import threading
from typing import Any
from weakref import proxy

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..arrays import Array
from ..errors import InvalidRequest
from ..model.vocabulary import Vocabulary

_CACHED_GRAMMARS = 64
# llguidance counts work, not seconds. These hold a compilation to about a second and a step to
# some milliseconds for each beam.
_LIMITS = LLParserLimits(max_grammar_size=100_000, max_lexer_states=50_000, verbose_errors=False)


class _Spelling:
    """The tokenizer, in the shape that llguidance asks for."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = proxy(vocabulary)
        # 0xFF marks a token as special. Requests differ in their end tokens, so llguidance gets
        # one of its own, beyond the vocabulary.
        self.tokens = [
            piece if piece and piece[0] != 0xFF else b"\xff" + vocabulary.label(token).encode()
            for token, piece in enumerate(vocabulary.pieces)
        ]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"\xff<end>")

    def __call__(self, text: str) -> list[int]:
        """The usual tokens for as much of `text` as can be spelled."""
        while (tokens := self._vocabulary.spell_all(["" + text])[0]) is None:
            text = text[:-1]
        return list(tokens)


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._lead, self._words = vocabulary.lead, -(-vocabulary.size // 32)
        self._tokenizer = LLTokenizer(TokenizerWrapper(_Spelling(vocabulary)))
        self._cache: LRUCache[str, LLMatcher] = LRUCache(_CACHED_GRAMMARS)
        self._lock = threading.Lock()

    def compile(self, lark: str) -> LLMatcher:
        """A matcher at the start of the grammar, for the caller alone."""
        with self._lock:
            matcher = self._cache.get(lark)
        if matcher is None:
            grammars: list[dict[str, Any]] = [{"name": "body", "lark_grammar": lark}]
            if self._lead:
                grammars.insert(0, {"lark_grammar": f"start: {json.dumps(self._lead)} @body"})
            source = json.dumps({"grammars": grammars})
            matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS)
            if problems := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
                raise InvalidRequest(_one_line(problems))
            self.mask(matcher)  # The first is the dearest, and so belongs off the engine's thread.
        with self._lock:
            self._cache[lark] = matcher
            return matcher.deep_copy()

    def mask(self, matcher: LLMatcher) -> Array:
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._words]
        if matcher.is_error():
            if matcher.stop_reason() == "NoExtensionBias":  # The vocabulary has no way on.
                return np.zeros_like(words)
            message = f"The grammar cannot be followed: {_one_line(matcher.get_error())}"
            raise InvalidRequest(message, "logits_processors")
        return words

    def run(self, matcher: LLMatcher) -> tuple[list[int], bool]:
        """The tokens that are forced next, and whether the output must end after them."""
        tokens = matcher.compute_ff_tokens()
        if tokens:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(tokens)
        return tokens, matcher.is_stopped()

    def tokenize(self, text: bytes) -> list[int]:
        return self._tokenizer.tokenize_bytes(text)


def _one_line(message: str) -> str:
    return " ".join(message.split())[:500]

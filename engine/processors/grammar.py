"""Regexes, JSON schemas and Lark grammars, through llguidance: one matcher for each beam."""

import json
import threading
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from .. import limits
from ..arrays import Array, Ints
from ..errors import InvalidRequest
from ..model.vocabulary import Vocabulary
from .base import Constraint, Plan, Setting
from .mask import Mask

_COMPILERS: WeakKeyDictionary[Vocabulary, Any] = WeakKeyDictionary()
_FIRST_USE = threading.Lock()


class _Matching(Constraint):
    closed = True
    merges_texts = True

    def __init__(self, setting: Setting, lark: str) -> None:
        from .matchers import Compiler

        setting.require_end_token()
        if len(lark) > limits.GRAMMAR_BYTES:
            raise InvalidRequest(f"it is larger than {limits.GRAMMAR_BYTES} bytes.")
        self._vocabulary, self._end_tokens = setting.vocabulary, setting.end_tokens
        with _FIRST_USE:
            if self._vocabulary not in _COMPILERS:
                _COMPILERS[self._vocabulary] = Compiler(self._vocabulary)
        self._compiler = _COMPILERS[self._vocabulary]
        self._start = self._compiler.compile(lark)

    def initial(self, plan: Plan) -> Array:
        return np.array([self._start], object)

    def advance(self, states: Array, tokens: Ints) -> Array:
        matchers = [matcher.deep_copy() for matcher in states]
        for matcher, token in zip(matchers, tokens.tolist(), strict=True):
            matcher.consume_token(token)
        return np.array(matchers, object)

    def restrict(self, states: Array, mask: Mask) -> None:
        legal = mask.empty()
        for row, matcher in enumerate(states):
            legal.words[row] = self._compiler.mask(matcher)
        legal.set_ends(self._end_tokens, np.array([matcher.is_accepting() for matcher in states]))
        mask.keep(legal)

    def accepts(self, text: bytes) -> bool:
        matcher, tokens = self._start.deep_copy(), self._compiler.tokenize(text)
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    def runs(self, states: Array, limit: int) -> Ints:
        runs = np.full((len(states), limit), -1)
        for row, matcher in enumerate(states):
            tokens, ends = self._compiler.run(matcher)
            runs[row, : len(tokens)] = tokens[: runs.shape[1]]
            if not ends and not (runs := runs[:, : len(tokens)]).size:
                break
        return runs


class Regex(_Matching):
    r"""Every output matches `pattern` as a whole. \d is ASCII."""

    def __init__(self, setting: Setting, pattern: str) -> None:
        from llguidance import regex_to_lark

        super().__init__(setting, f"start: /{regex_to_lark(pattern, 'd')}/")


class JsonSchema(_Matching):
    """Every output is JSON that is valid under `schema`."""

    def __init__(
        self, setting: Setting, schema: dict[str, Any], flexible_whitespace: bool = False
    ) -> None:
        if "x-guidance" in schema:  # It could make llguidance skip keywords without a word.
            raise InvalidRequest("the schema keyword x-guidance is not supported.")
        style: dict[str, Any] = {"whitespace_flexible": flexible_whitespace}
        if not flexible_whitespace:
            style |= {"item_separator": ", ", "key_separator": ": "}
        super().__init__(setting, f"start: %json {json.dumps({**schema, 'x-guidance': style})}")


class Grammar(_Matching):
    """Every output is a sentence of `lark`, a grammar in llguidance's dialect of Lark."""

    def __init__(self, setting: Setting, lark: str) -> None:
        super().__init__(setting, lark)

"""Regexes, JSON schemas and Lark grammars, through llguidance: one matcher for each beam."""

import json
import threading
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ... import limits
from ...arrays import Array, Ints
from ...errors import InvalidRequest
from ...tokenizer.output_start import OutputStart
from ...tokenizer.vocabulary import Vocabulary
from ..base import Constraint, Plan, Setting
from ..mask import Mask
from ..specs import Arguments
from .json_keys import Position, advance
from .schema import as_rule

if TYPE_CHECKING:
    from llguidance import LLMatcher

_COMPILERS: WeakKeyDictionary[Vocabulary, Any] = WeakKeyDictionary()
_FIRST_USE = threading.Lock()


class _Matching(Constraint):
    # A state is a matcher, the unfinished name of a marker that the text ends in, if any, and the
    # text's `Position` in JSON.

    closed = True
    merges_texts = True
    opens_output = True
    as_lark: Callable[..., str]  # writes the processor's arguments as a grammar

    @classmethod
    def needs_compiling(cls, args: Arguments, vocabulary: Vocabulary) -> bool:
        if (compiler := _COMPILERS.get(vocabulary)) is None:
            return True
        try:
            return not compiler.has_compiled(cls.as_lark(**args))
        except (InvalidRequest, TypeError, ValueError):  # Building it will say what is wrong.
            return False

    def __init__(self, setting: Setting, lark: str) -> None:
        from .matchers import Compiler

        setting.vocabulary.require_tokenizer("a grammar")
        setting.require_end_token()
        self._vocabulary, self._end_tokens = setting.vocabulary, setting.end_tokens
        with _FIRST_USE:
            if self._vocabulary not in _COMPILERS:
                _COMPILERS[self._vocabulary] = Compiler(self._vocabulary)
        self._compiler: Compiler = _COMPILERS[self._vocabulary]
        self.shows = self._vocabulary.special_markers
        named = self._vocabulary.special_within([lark.replace("\\", "")])
        self._named = np.array(list(named), np.int64)
        self._outputs: dict[int, list[list[int]] | None] = {}
        self._begin(lark, setting.output_start)

    def _begin(self, lark: str, output_start: OutputStart) -> None:
        """Puts the output start's lead before the grammar, except where training had none."""
        self._lead, self.fits_start = output_start.lead.encode(), True
        compiled = self._compiler.compile(lark, output_start.lead)
        self._start = self._body = compiled.matcher
        self.is_narrowed = compiled.is_narrowed
        self._keys = self._compiler.json_keys if compiled.has_json else None
        self._bare_markers: Array | None = None  # masks the markers that need no lead
        if not (output_start.lead or output_start.changes_prompt):
            return
        tokens = self._compiler.tokens
        if output_start.lead:
            self._body = self._after(self._start, tokens.byte_tokens[ord(output_start.lead)])
        markers, others = tokens.split(self._compiler.mask(self._body, self._named))
        only_markers = markers.any() and not (others.any() or self._body.is_accepting())
        if output_start.fallback:
            spaces = (tokens.byte_tokens[byte] for byte in b" \t\n")
            has_own_space = any(self._body.validate_tokens([space]) for space in spaces)
            if (has_own_space and output_start.lead) or (
                only_markers and output_start.changes_prompt
            ):
                self._begin(lark, output_start.fallback)
                self.fits_start = False
                return
        if (
            markers.any()
            and output_start.lead
            and not (output_start.prefix.text and output_start.prefix.before_all)
        ):
            self._start = self._body if only_markers else self._start
            self._bare_markers = None if only_markers else markers

    def initial(self, plan: Plan) -> Array:
        return _as_states([(self._start, "", Position())])

    def advance(self, states: Array, tokens: Ints) -> Array:
        stem_after, pieces = self._compiler.tokens.stem_after, self._vocabulary.marked_pieces
        after = [
            (self._advance(matcher, t), stem_after(stem, t), self._keys and advance(at, pieces[t]))
            for (matcher, stem, at), t in zip(states.tolist(), tokens.tolist(), strict=True)
        ]
        return _as_states(after)

    def restrict(self, states: Array, mask: Mask) -> None:
        legal = mask.empty()
        for row, (matcher, stem, position) in enumerate(states):
            legal.words[row] = self._compiler.mask(matcher, self._named, stem)
            if self._bare_markers is not None and matcher is self._start:
                legal.words[row] |= self._bare_markers
            elif self._bare_markers is not None and matcher is self._body:
                legal.words[row] &= ~self._bare_markers
            if self._keys and (illegal := self._keys.illegal(position)):
                legal.ban(np.array(row), np.array(illegal))
        legal.set_ends(
            self._end_tokens, np.array([matcher.is_accepting() for matcher in states[:, 0]])
        )
        mask.keep(legal)

    def accepts(self, text: bytes) -> bool:
        matcher = self._body.deep_copy()
        tokens = self._compiler.tokenize(text.removeprefix(self._lead))
        return bool(matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting())

    def outputs(self, most: int) -> list[list[int]] | None:
        from .language import few_texts

        if most not in self._outputs:  # All the prompts of a request ask.
            texts = few_texts(self._body, self._compiler.tokens, most)
            if texts and self._keys:
                texts = [text for text in texts if advance(Position(), text)]
            self._outputs[most] = (
                None if texts is None else [t for t in map(self._spell, texts) if t is not None]
            )
        return self._outputs[most]

    def _spell(self, body: bytes) -> list[int] | None:
        text = body.decode(errors="replace")
        is_bare = self._bare_markers is not None and self._vocabulary.markers.begins(text)
        if not (is_bare or self._start is self._body):
            text = self._lead.decode() + text
        return self._vocabulary.spell_exactly(text) if text else []

    def runs(self, states: Array, limit: int) -> Ints:
        if self._bare_markers is not None and states[0, 0] is self._start:
            return super().runs(states, limit)
        runs = np.full((len(states), limit), -1)
        for row, matcher in enumerate(states[:, 0]):
            tokens, ends = self._compiler.forced_run(matcher)
            runs[row, : len(tokens)] = tokens[: runs.shape[1]]
            if not ends and not (runs := runs[:, : len(tokens)]).size:
                break
        return runs

    def _advance(self, matcher: "LLMatcher", token: int) -> "LLMatcher":
        if self._bare_markers is not None and matcher is self._start:
            piece = self._vocabulary.marked_pieces[token]
            if piece == self._lead:
                return self._body
            if not piece.startswith(self._lead):
                matcher = self._body
        return self._after(matcher, token)

    def _after(self, matcher: "LLMatcher", token: int) -> "LLMatcher":
        matcher = matcher.deep_copy()
        self._compiler.tokens.consume(matcher, token)
        return matcher


class Regex(_Matching):
    r"""Every output matches `pattern` as a whole. \d is ASCII."""

    def __init__(self, setting: Setting, pattern: str) -> None:
        from .matchers import BadGrammar

        try:
            super().__init__(setting, self.as_lark(pattern))
        except BadGrammar as error:  # Its line and column are of the grammar around the pattern.
            raise InvalidRequest(error.cause) from error

    @staticmethod
    def as_lark(pattern: str) -> str:
        from llguidance import regex_to_lark

        return f"start: /{regex_to_lark(_sized(pattern), 'd')}/"


class JsonSchema(_Matching):
    """Every output is JSON that is valid under `schema`."""

    def __init__(
        self, setting: Setting, schema: dict[str, Any], flexible_whitespace: bool = False
    ) -> None:
        super().__init__(setting, self.as_lark(schema, flexible_whitespace))

    @staticmethod
    def as_lark(schema: dict[str, Any], flexible_whitespace: bool = False) -> str:
        _sized(json.dumps(schema, ensure_ascii=False, separators=(",", ":")))
        return f"start: {as_rule(schema, flexible_whitespace)}"


class Grammar(_Matching):
    """Every output is a sentence of `lark`, a grammar in llguidance's dialect of Lark."""

    def __init__(self, setting: Setting, lark: str) -> None:
        super().__init__(setting, self.as_lark(lark))

    @staticmethod
    def as_lark(lark: str) -> str:
        return _sized(lark)


def _as_states(rows: list[tuple[Any, ...]]) -> Array:
    """`np.array` would take a position for one more dimension."""
    return np.fromiter(chain.from_iterable(rows), object, 3 * len(rows)).reshape(-1, 3)


def _sized(text: str) -> str:
    if len(text) > limits.GRAMMAR_CHARACTERS:
        raise InvalidRequest(f"it is larger than {limits.GRAMMAR_CHARACTERS} characters.")
    return text

"""Sets up llguidance for one vocabulary. Imported only when the first grammar is used."""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from cachetools import LRUCache
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ... import limits
from ...arrays import Array, Ints
from ...errors import InvalidRequest, quote
from ...tokenizer.vocabulary import Vocabulary
from .clashes import EMPTY, Unchecked, find_clash
from .json_keys import JsonKeys
from .lark import Lark
from .tokens import FORCED_CHARACTERS, GrammarTokens
from .trial_compiler import TrialCompilers

_CACHED_GRAMMARS = 64  # at most; those slow to compile count for more, as they hold more memory
_LIMITS: dict[str, Any] = {
    "max_grammar_size": 100_000,
    "max_lexer_states": 50_000,
    "step_max_items": 20_000,
    "verbose_errors": False,
}
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


class BadGrammar(InvalidRequest):
    """An error from llguidance itself, as opposed to a refusal for a grammar's size."""

    def __init__(self, report: str) -> None:
        self.cause = _cause(report)
        place = re.search(r"(\d+)\((\d+)\): ", report[:80])
        where = f"line {place[1]}, column {place[2]}: " if place else ""
        super().__init__(where + self.cause)


@dataclass(frozen=True)
class Compiled:
    matcher: LLMatcher
    is_narrowed: bool  # The matcher may rule out texts that the grammar describes.
    has_json: bool = False


class Compiler:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens, self._words = GrammarTokens(vocabulary), -(-vocabulary.size // 32)
        self._pieces = vocabulary.marked_pieces
        self._tokenizer = LLTokenizer(TokenizerWrapper(self.tokens))
        self._trials = TrialCompilers(
            limits.GRAMMAR_COMPILERS, self.tokens.tokens, _LIMITS, limits.GRAMMAR_SECONDS
        )
        self._cache: LRUCache[tuple[str, str], tuple[Compiled, float]] = LRUCache(
            1, lambda item: item[1]
        )
        self._lock = threading.Lock()
        # llguidance takes for granted that forced text can be tokenized. A word-level vocabulary
        # has no token for part of a word, or even for the space before one.
        self._options = "" if vocabulary.spell_exactly(" ") else _NO_FORCING

    @cached_property
    def json_keys(self) -> JsonKeys:
        return JsonKeys(self._pieces)

    def compile(self, lark: str, lead: str) -> Compiled:
        """Compiles `lead` followed by the grammar. The caller gets its own copy of the matcher."""
        with self._lock:
            cached = self._cache.get((lark, lead))
        if cached is None:
            began = time.thread_time()
            compiled = self._compile(Lark(lark), lead)
            cached = compiled, min(1, max(1 / _CACHED_GRAMMARS, time.thread_time() - began))
        with self._lock:
            self._cache[lark, lead] = cached
            return replace(cached[0], matcher=cached[0].matcher.deep_copy())

    def has_compiled(self, lark: str) -> bool:
        """Whether `lark` is cached. Skips the lock, which copying a large matcher holds."""
        return any((lark, lead) in self._cache for lead in ("", " "))

    def _compile(self, grammar: Lark, lead: str) -> Compiled:
        if grammar.schemas:
            return self._compile_json(grammar, lead)
        matcher, refusal = None, None
        try:
            matcher = self._matcher(grammar.text, lead)
        except BadGrammar:
            raise
        except InvalidRequest as error:  # A clash, as in `/a+/ "ab"`, may force text without end.
            refusal = error
        if matcher and grammar.is_one_item:
            return Compiled(matcher, is_narrowed=False)
        with suppress(Unchecked, RecursionError):
            if clash := find_clash(grammar, self._first_bytes):
                refusal = InvalidRequest(clash)
            elif matcher:
                return Compiled(matcher, is_narrowed=False)
        if "%ignore" not in (statement[0].text for statement in grammar.statements):
            with suppress(InvalidRequest):  # A single lexeme has nothing to clash with.
                return Compiled(self._matcher(grammar.as_terminal(), lead), is_narrowed=False)
        if refusal:
            raise refusal
        assert matcher
        return Compiled(matcher, is_narrowed=True)

    def _compile_json(self, grammar: Lark, lead: str) -> Compiled:
        try:
            matcher = self._matcher(grammar.text, lead)
        except BadGrammar as error:
            for where, schema in grammar.schemas:
                if problem := schema.locate(error.cause, self._fault):
                    raise InvalidRequest(where + problem) from error
            raise
        is_narrowed = not grammar.is_one_item or grammar.schemas[0][1].is_narrowed
        return Compiled(matcher, is_narrowed, has_json=True)

    def _fault(self, lark: str) -> str | None:
        try:
            self._matcher(lark, "")
        except BadGrammar as error:
            return error.cause
        return None

    def _first_bytes(self, lark: str) -> set[int]:
        matcher = self._matcher(lark, "")
        found = {EMPTY} if matcher.is_accepting() else set()
        return found | set(self.tokens.next_bytes(matcher))

    def _matcher(self, lark: str, lead: str) -> LLMatcher:
        grammars: list[dict[str, Any]] = [{"name": "body", "lark_grammar": lark}]
        if lead or self._options:
            start = f"start: {json.dumps(lead) if lead else ''} @body"
            grammars.insert(0, {"lark_grammar": self._options + start})
        source = json.dumps({"grammars": grammars})
        if not self._trials.survives(source):
            seconds = limits.GRAMMAR_SECONDS
            raise InvalidRequest(f"it nests too deeply or takes over {seconds} s to compile.")
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(**_LIMITS))
        if problems := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            raise BadGrammar(problems)
        # The first mask is the slowest to compute, so do it here, off the engine's thread.
        self.mask(matcher, np.empty(0, np.int64))
        return matcher

    def mask(self, matcher: LLMatcher, named: Ints, stem: str = "") -> Array:
        words = np.frombuffer(matcher.compute_bitmask(), np.uint32)
        if matcher.is_error():
            if "NoExtensionBias" in matcher.get_error():  # No token can continue the text.
                return np.zeros(self._words, np.uint32)
            message = f"The grammar cannot be followed: {_cause(matcher.get_error())}"
            raise InvalidRequest(message, "logits_processors")
        if len(matcher.compute_ff_bytes()) > limits.FORCED_BYTES:  # Each beam holds a copy.
            message = f"The grammar forces more than {limits.FORCED_BYTES} bytes in a row."
            raise InvalidRequest(message, "logits_processors")
        return self.tokens.own_mask(matcher, words, named, stem)

    def forced_run(self, matcher: LLMatcher) -> tuple[list[int], bool]:
        """Returns the tokens that are forced next, and whether the output must end after them."""
        tokens, own = self.tokens.forced(matcher)
        if tokens:
            matcher = matcher.deep_copy()
            matcher.consume_tokens(tokens)
        return own, matcher.is_stopped()

    def tokenize(self, text: bytes) -> list[int]:
        pieces = (
            text[at : at + FORCED_CHARACTERS] for at in range(0, len(text), FORCED_CHARACTERS)
        )
        return [token for piece in pieces for token in self._tokenizer.tokenize_bytes(piece)]


def _cause(report: str) -> str:
    """Extracts the reason from an llguidance error, without its grammar listing and backtrace."""
    if found := re.search(r"regex parse error:\n {4}(.*)\n {4}( *)\^.*\nerror: (.*)", report):
        pattern, before, cause = found.groups()
        return f"{cause}, at character {len(before) + 1} of {quote(pattern)}"
    noise = r"(?m)^ *\d* \|.*|^ *\^+$|(?s:<backtrace>.*)|<non-verbose/>"
    report = re.sub(rf"{noise}|(at )?\d+\(\d+\): (failed to compile JSON schema:)?", "", report)
    return " ".join(word for line in report.splitlines() for word in line[:200].split())[:600]

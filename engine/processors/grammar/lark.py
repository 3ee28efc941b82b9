"""Parses llguidance's dialect of Lark, as far as Hornbeam needs to rewrite and check a grammar."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from ...errors import InvalidRequest
from .schema import Rewritten, rewrite
from .schema_reader import Effort

_WORD = re.compile(
    r"""(?P<space>[ \t\r]+|(\#|//)[^\n]*)
    | (?P<string>"(\\.|[^"\\])*"i?(\s*\.\.\s*"(\\.|[^"\\])*")?)
    | (?P<regex>/(\\.|[^/\\])+/[imslux]*)
    | (?P<token><[^<>\s]+>)
    | (?P<inline>%(json|regex|llguidance)\s*(?=\{))
    | (?P<imports>%import[^\n]*)
    | (?P<keyword>[%@][\w-]+ | ::)
    | (?P<alias>->\s*[\w-]+)
    | (?P<repeat>[*+?] | \{[\d\s,]+\} | ~\s*\d+(\s*\.\.\s*\d+)?)
    | (?P<rule>_?[a-z][\w-]*) | (?P<terminal>_?[A-Z][\w-]*)
    | (?P<sign>.)""",
    re.VERBOSE | re.DOTALL,
)


class Word(NamedTuple):
    kind: str  # a group of `_WORD`
    text: str


class Lark:
    """A grammar whose inline JSON schemas are rewritten. llguidance reports any other errors."""

    def __init__(self, source: str) -> None:
        self.schemas: list[tuple[str, Rewritten]] = []  # (prefix for its error messages, schema)
        self._words = list(self._read(source))
        self.text = "".join(word.text for word in self._words)

    @property
    def is_one_item(self) -> bool:
        """Whether it is a lone regex or schema, which has no neighbour to clash with."""
        return [len(statement) for statement in self.statements] == [3]  # start, a colon, the item

    @cached_property
    def statements(self) -> list[list[Word]]:
        """The lexemes of each definition or directive, minus those that do not affect matching."""
        statements: list[list[Word]] = []
        begins_line = True
        for word in self._words:
            if word.text == "\n":
                begins_line = True
            elif word.kind not in ("space", "alias") and not (begins_line and word.text in "?!"):
                if begins_line and not (statements and word.text == "|"):
                    statements.append([])
                statements[-1].append(word)
                begins_line = False
        return statements

    def as_terminal(self) -> str:
        """Returns the grammar with every rule made a terminal. That compiles unless recursive."""

        def spell(word: Word) -> str:
            return f"RULE__{word.text.encode().hex().upper()}" if word.kind == "rule" else word.text

        lines = (" ".join(map(spell, line)) for line in self.statements)
        return "\n".join([f"start: {spell(Word('rule', 'start'))}", *lines])

    def _read(self, source: str) -> Iterator[Word]:
        at, effort, rule, begins_line = 0, Effort(), "start", True
        while found := _WORD.match(source, at):
            kind, at = str(found.lastgroup), found.end()
            if kind == "rule" and begins_line:
                rule = found[0]
            begins_line = found[0] == "\n" or (begins_line and not found[0].strip(" \t?!"))
            value = None
            if kind == "inline":
                with suppress(ValueError, RecursionError):
                    value, at = json.JSONDecoder().raw_decode(source, at)
            text = source[found.start() : at]
            if value is not None and text.startswith("%json"):
                # Keep the newlines, so that later errors have the right line numbers.
                text = "%json " + "\n" * text.count("\n") + self._rewrite(value, rule, effort)
            yield Word(kind, text)

    def _rewrite(self, schema: dict[str, object], rule: str, effort: Effort) -> str:
        where = "" if rule == "start" else f"{rule}: "
        try:
            self.schemas.append((where, rewritten := rewrite(schema, effort)))
        except InvalidRequest as error:
            raise InvalidRequest(where + error.message) from error
        return json.dumps(rewritten.schema, ensure_ascii=False, separators=(",", ":"))

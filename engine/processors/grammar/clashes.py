"""Finds where llguidance's lexer would lose some of a grammar's texts.

A *lexeme* is a string, regex or terminal in a rule. The lexer ends one only when no lexeme can take
the next byte, and never goes back. So under `("a" | "abq") "bQ"` it takes the b of "abQ" for part
of "abq", and that text cannot be written.
"""

import json
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import count

from ...errors import InvalidRequest, quote
from .lark import Lark, Word

_MOST_WORDS, _MOST_SECONDS = 1024, 1  # A grammar that needs more goes unchecked.
_START = Word("rule", "start")
_ANY = "/(?s:.*)/"
EMPTY = -1  # In a terminal's set of first bytes, this means that it matches the empty text.

Productions = dict[Word, list[list[Word]]]


class Unchecked(Exception):
    """The grammar cannot be checked for clashes: it steers the lexer itself, or is too large."""


def find_clash(grammar: Lark, first_bytes: Callable[[str], set[int]]) -> str | None:
    """Returns a description of a clash that loses texts, or None. Raises `Unchecked`.

    `first_bytes` takes a grammar, and returns the bytes with which its texts begin.
    """
    statements = grammar.statements
    lexemes = _Lexemes(statements, first_bytes)
    first, follow = _neighbours(_productions(statements), lexemes)
    rivals = _rivals(first, follow, lexemes)
    is_doubtful = False
    for lexeme, followers in sorted(follow.items()):
        lexemes.check_time()
        for rival in sorted(rivals[lexeme]):
            if not lexemes.runs_on(lexeme, followers, rival):
                continue
            for follower in sorted(followers):
                if not lexemes.runs_on(lexeme, {follower}, rival):
                    continue
                if rival != lexeme or not lexemes.absorbs(lexeme, follower):
                    names = (quote(word.text) for word in (follower, lexeme, rival))
                    return (
                        "{} cannot always follow {}: the lexer would take its beginning for more "
                        "of {}. Put a separator between them, or both in one terminal."
                    ).format(*names)
                is_doubtful = True
    if is_doubtful:
        raise Unchecked
    return None


def _rivals(
    first: set[Word], follow: dict[Word, set[Word]], lexemes: "_Lexemes"
) -> dict[Word, set[Word]]:
    """Maps each lexeme to the lexemes that the lexer may be looking for at the same place."""
    rivals: dict[Word, set[Word]] = defaultdict(set)
    pending, seen = {frozenset(first)}, set[frozenset[Word]]()
    while pending:
        seen.add(expected := pending.pop())
        for lexeme in expected:
            lexemes.check_time()
            rivals[lexeme] |= expected
            readings = (other for other in expected if lexemes.overlap(lexeme, other))
            pending |= {frozenset().union(*map(follow.__getitem__, readings))} - seen
    return rivals


def _productions(statements: list[list[Word]]) -> Productions:
    """Returns the rules in BNF. A counted repetition becomes unbounded: neighbours are the same."""
    productions: Productions = {}
    numbers = count()

    def define(alternatives: list[list[Word]]) -> Word:
        productions[rule := Word("rule", str(next(numbers)))] = alternatives
        return rule

    def choice(words: Iterator[Word]) -> list[list[Word]]:
        """Parses alternatives, up to a closing bracket or the end."""
        found: list[list[Word]] = [[]]
        for word in words:
            if word.text in ")]":
                break
            if word.text == "|":
                found.append([])
            elif word.text in "([":
                found[-1].append(define(choice(words) + [[]] * (word.text == "[")))
            elif word.kind == "repeat":
                found[-1].append(repeat(found[-1].pop(), word.text))
            elif word.kind in ("sign", "keyword"):
                raise Unchecked
            else:
                found[-1].append(word)
        return found

    def repeat(item: Word, times: str) -> Word:
        rule = define([[item], *[[]] * bool(re.match(r"[*?]|[{~]\s*[0,]", times))])
        productions[rule] += [[rule, item]] * (times != "?")
        return rule

    for head, *rest in statements:
        if head.kind == "keyword" or (head.kind == "rule" and rest[0].text != ":"):
            raise Unchecked  # %ignore, or a rule with options such as [lazy]
        if head.kind == "rule":
            productions[head] = choice(iter(rest[1:]))
    if sum(len(each) for rule in productions.values() for each in rule) > _MOST_WORDS:
        raise Unchecked
    return productions


def _neighbours(
    productions: Productions, lexemes: "_Lexemes"
) -> tuple[set[Word], dict[Word, set[Word]]]:
    """Returns the grammar's FIRST set, and the FOLLOW set of each lexeme."""
    words = {word for rule in productions.values() for each in rule for word in each}
    first = {word: set() if word.kind == "rule" else {word} for word in {*words, *productions}}
    follow: dict[Word, set[Word]] = {word: set() for word in first}
    optional = {w for w in words if w.kind != "rule" and EMPTY in lexemes.first_bytes(w)}
    size = -1
    while size != (size := sum(map(len, [optional, *first.values(), *follow.values()]))):
        lexemes.check_time()
        for rule, alternatives in productions.items():
            for alternative in alternatives:
                after, leading = follow[rule], set[Word]()
                for word in reversed(alternative):
                    follow[word] |= after
                    after = first[word] | after if word in optional else first[word]
                    leading = first[word] | leading if word in optional else first[word]
                first[rule] |= leading
                if optional.issuperset(alternative):
                    optional.add(rule)
    return first[_START], {word: follow[word] for word in words if word.kind != "rule"}


class _Lexemes:
    """Answers questions about what lexemes match, by having llguidance intersect regexes."""

    def __init__(self, statements: list[list[Word]], ask: Callable[[str], set[int]]) -> None:
        terminals = (line for line in statements if line[0].kind != "rule")
        self._terminals = "\n".join(" ".join(word.text for word in line) for line in terminals)
        self._ask, self._deadline = ask, time.thread_time() + _MOST_SECONDS
        self.first_bytes = cache(self._first_bytes)

    def check_time(self) -> None:
        if time.thread_time() > self._deadline:
            raise Unchecked

    def overlap(self, one: Word, other: Word) -> bool:
        """Whether some text matches both."""
        if one == other or not self.first_bytes(one) & self.first_bytes(other) - {EMPTY}:
            return one == other
        if _literal(one) and _literal(other):
            return _literal(one) == _literal(other)
        return bool(self._begin(f"{one.text} & {other.text}") - {EMPTY})

    def runs_on(self, lexeme: Word, followers: set[Word], rival: Word) -> bool:
        """Whether `rival` can take the lexeme's text, and then a byte that begins a follower."""
        if not self.first_bytes(lexeme) & self.first_bytes(rival) - {EMPTY}:
            return False
        following = set().union(*map(self.first_bytes, followers)) - {EMPTY}
        short, long = _literal(lexeme), _literal(rival)
        if short and long:
            return long.startswith(short) and long != short and long[len(short)] in following
        some = f"({lexeme.text} & /(?s:.+)/) /[{''.join(map(_characters, following))}]/ {_ANY}"
        return bool(following and self._begin(f"({some}) & {rival.text}"))

    def absorbs(self, lexeme: Word, follower: Word) -> bool:
        """Whether the lexeme alone also matches itself plus `follower`, which it can then replace.

        Examples are `WORD+`, and white space after white space.
        """
        is_spare = follower == lexeme or EMPTY in self.first_bytes(follower)
        return is_spare and not self._begin(f"({lexeme.text} {follower.text}) & ~{lexeme.text}")

    def _first_bytes(self, lexeme: Word) -> set[int]:
        if lexeme.kind == "token":  # A special token is no text.
            return set()
        return {text[0]} if (text := _literal(lexeme)) else self._begin(lexeme.text)

    def _begin(self, terminal: str) -> set[int]:
        self.check_time()
        try:
            return self._ask(f"start: ASKED__\nASKED__: {terminal}\n{self._terminals}")
        except InvalidRequest as error:
            raise Unchecked from error


def _characters(lead: int) -> str:
    """Returns a character-class range for the characters whose UTF-8 begins with this byte."""
    more = (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)  # continuation bytes, of 6 bits each
    low = (lead & 0x3F >> more if more else lead) << 6 * more
    high = {0xED: 0xD7FF, 0xF4: 0x10FFFF}.get(lead, low + (1 << 6 * more) - 1)
    return rf"\x{{{max(low, (0, 0x80, 0x800, 0x10000)[more]):X}}}-\x{{{high:X}}}"


def _literal(lexeme: Word) -> bytes | None:
    with suppress(ValueError):  # a range, or a string that ignores case
        if lexeme.kind == "string":
            return str(json.loads(lexeme.text)).encode()
    return None

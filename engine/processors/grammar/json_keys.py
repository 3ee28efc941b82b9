"""Enforces the rules on JSON object keys that a grammar cannot.

A grammar cannot remember which keys an object already has. And llguidance treats "\\u0061" as a
different key from "a", so it escapes the schema of "a". So no key may repeat, or use a needless
escape.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from ...tokenizer.pieces import Pieces

_QUOTE, _BACKSLASH = b'"\\'
_BETWEEN_STRINGS = frozenset(b" \t\r\n:+-.0123456789Eaeflnrstu")
# Matches an escape that JSON does not need, at the first byte that shows it to be one. The
# backslashes before it must be even in number.
_NEEDLESS_ESCAPE = re.compile(
    rb"(?<!\\)(\\\\)*\\(/|u(?:[^0]|0[^0]|00[^017]|000[^0-7bef]|001[A-F]|007[^f]))$"
)
_OPEN_ESCAPE = re.compile(rb"\\(u[0-9]{0,3})?$")


class Position(NamedTuple):
    """The state of a JSON scanner after some text. Text that is not JSON resets it."""

    keys: frozenset[bytes] | None = None  # the open object's keys; None in an array or outside
    outer: "Position | None" = None  # the state in which that object or array began
    expects_key: bool = False
    string: bytes | None = None  # inside a string: a key's text so far, or a value's open escape


class JsonKeys:
    def __init__(self, pieces: Pieces) -> None:
        self._pieces = pieces
        self._with_escapes: list[int] = []
        self._with_key: dict[bytes, list[int]] = defaultdict(list)  # tokens that may hold a key
        for token in range(len(pieces)):
            if b"\\u" in (piece := pieces[token]) or b"\\/" in piece:
                self._with_escapes.append(token)
            for key in piece.split(b'"')[1:-1]:
                self._with_key[key].append(token)

    def illegal(self, position: Position) -> list[int]:
        """Returns the tokens that would repeat a key, or write it with a needless escape."""
        if position.keys is None:
            return []
        suspects = [t for key in position.keys & self._with_key.keys() for t in self._with_key[key]]
        suspects += self._with_escapes * position.expects_key
        if position.expects_key and (begun := position.string) is not None:
            rests = [key[len(begun) :] + b'"' for key in position.keys if key.startswith(begun)]
            if escape := _OPEN_ESCAPE.search(begun):
                rests += (bytes([c]) for c in (b"0123456789abcdefABCDEF" if escape[1] else b"u/"))
            suspects += (token for rest in rests for token in self._pieces.continuations(rest))
        return [token for token in suspects if advance(position, self._pieces[token]) is None]


def advance(position: Position, text: bytes) -> Position | None:
    """Returns the position after `text`, or None if a key in `text` is illegal."""
    keys, outer, expects_key, string = position
    for byte in text:
        if string is not None and byte >= 0x20:
            is_escaped = (len(string) - len(string.rstrip(b"\\"))) % 2 == 1
            if byte == _QUOTE and not is_escaped:
                if expects_key and keys is not None:
                    if string in keys:
                        return None
                    keys |= {string}
                expects_key, string = False, None
            elif not expects_key:
                string = b"\\" * (byte == _BACKSLASH and not is_escaped)
            elif _BACKSLASH in (string := string + bytes([byte])) and _NEEDLESS_ESCAPE.search(
                string
            ):
                return None
        elif string is None and byte in _BETWEEN_STRINGS:
            pass
        elif byte == _QUOTE and outer:
            string = b""
        elif byte in b"{[":
            outer, expects_key = Position(keys, outer), byte == ord("{")
            keys = frozenset() if expects_key else None
        elif byte == ord(","):
            expects_key = keys is not None
        else:
            keys, outer, expects_key, string = outer if byte in b"}]" and outer else Position()
    return Position(keys, outer, expects_key, string)

"""Markers: added tokens that are no words, such as `<a_12>`, `<extra_id_0>` or `<|assistant|>`.

A tokenizer finds them in a text before it splits the rest, and no space is needed beside them.
"""

import re
from collections.abc import Iterator, Mapping

_WORD = re.compile(r"[^\W\d_]+([ '-]\w+)*|\s+")
_NUMBER = re.compile(r"[0-9]+")
_NUMBERED = re.compile(r"<[^<>\s0-9]*[0-9][^<>\s]*>|\[[^][\s0-9]*[0-9][^][\s]*]")


def is_word(name: str) -> bool:
    """Whether an added token is ordinary text, such as "covid-19" or a run of spaces."""
    return _WORD.fullmatch(name) is not None


def family(name: str) -> str:
    """Returns the name shared by markers that differ only in numbers: `<a_12>` gives `<a_0>`."""
    return _NUMBER.sub("0", name)


class Markers:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self._lengths = sorted({len(name) for name in ids}, reverse=True)
        self._initials = frozenset(name[0] for name in ids)
        self._families = {family(name) for name in ids if _NUMBERED.fullmatch(name)}

    def begins(self, text: str) -> bool:
        return text[:1] in self._initials and any(text[:n] in self.ids for n in self._lengths)

    def ends(self, text: str) -> bool:
        return any(text[-length:] in self.ids for length in self._lengths)

    def within(self, text: str) -> Iterator[int]:
        """Yields the ids of the markers whose whole names occur in `text`."""
        for start in (at for at, letter in enumerate(text) if letter in self._initials):
            names = (text[start : start + length] for length in self._lengths)
            yield from (self.ids[name] for name in names if name in self.ids)

    def misspelled(self, text: str) -> str | None:
        """Returns a name in `text` that is not a token, but differs from one only in its number."""
        names = _NUMBERED.findall(text) if self._families else ()
        return next((n for n in names if n not in self.ids and family(n) in self._families), None)

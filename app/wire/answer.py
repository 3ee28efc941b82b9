"""An assistant's output, split into its reasoning, its text and its tool call. A stream and a
whole output take the same path, so they cannot disagree.
"""

import re
from dataclasses import dataclass

from .calls import Call, Calls

_SPACE = " \t\r\n"


@dataclass(frozen=True)
class AnswerDelta:
    """The parts of an output that one `AnswerReader.read` has newly settled."""

    reasoning: str = ""
    text: str = ""
    call: Call | None = None  # only at the end


class AnswerReader:
    """Splits one output as it arrives. `marker` ends the reasoning, if there is any."""

    def __init__(self, calls: Calls | None, marker: str | None, is_bare: bool) -> None:
        """With `is_bare`, the answer's leading space is removed."""
        self._lead = " " * is_bare  # empty once the answer has begun
        self._calls = calls  # None once no call can come
        self._marker = marker or ""  # empty once the marker has been read
        # "</think>" has the opening tag "<think>", which is also left out of the reasoning.
        is_tag = re.fullmatch(r"\s*(</\w+>|\[/\w+])\s*", self._marker)
        self._opening = self._marker.strip().replace("/", "") if is_tag else ""
        self._held = ""  # text held back because it may be the start of a marker or a call
        self._call: list[str] | None = None  # the call's text so far, once a call has begun

    def read(self, delta: str, finish_reason: str | None = None) -> AnswerDelta:
        """Reads the next piece of the output. Pass `finish_reason` with the last piece."""
        reasoning, rest = self._reasoning(delta) if self._marker else ("", delta)
        if self._marker:
            return AnswerDelta(reasoning + self._held if finish_reason else reasoning)
        if rest:
            rest, self._lead = rest.removeprefix(self._lead), ""
        text = self._text(rest)
        if finish_reason is None:
            return AnswerDelta(reasoning, text)
        if self._calls and self._call is not None:
            call = self._calls.parse("".join(self._call), finish_reason == "stop")
            return AnswerDelta(reasoning, text, call)
        is_cut_call = self._calls and self._calls.is_required
        return AnswerDelta(reasoning, "" if is_cut_call else text + self._held)

    def _reasoning(self, delta: str) -> tuple[str, str]:
        """Returns the new reasoning, and the text after the marker."""
        text, self._held = self._held + delta, ""
        if self._opening and (start := text.lstrip(_SPACE)).startswith(self._opening):
            text = start.removeprefix(self._opening)
        elif self._opening and self._opening.startswith(start):
            self._held = text
            return "", ""
        self._opening = ""
        end = _find_start(self._marker, text)
        if not text.startswith(self._marker, end):
            self._held = text[end:]
            return text[:end], ""
        rest, self._marker = text[end + len(self._marker) :], ""
        return text[:end], rest

    def _text(self, delta: str) -> str:
        if self._calls is None:
            return delta
        if self._call is not None:
            self._call.append(delta)
            return ""
        text, sign, self._held = self._held + delta, self._calls.sign, ""
        if self._calls.may_follow_text:
            start = _find_start(sign, text)
        else:
            start = len(text) - len(text.lstrip(_SPACE))
            if not sign.startswith(text[start : start + len(sign)]):
                self._calls = None
                return text
        before = text[:start].rstrip(_SPACE)
        if text.startswith(sign, start):
            self._call = [text[start:]]
        else:
            self._held = text[len(before) :]
        return before


def _find_start(marker: str, text: str) -> int:
    """Returns where `marker` first starts, even if cut off by the end of `text`, or len(text)."""
    if (start := text.find(marker)) >= 0:
        return start
    starts = range(max(0, len(text) - len(marker)), len(text) + 1)
    return next(start for start in starts if marker.startswith(text[start:]))

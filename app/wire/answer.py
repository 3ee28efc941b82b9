"""An assistant's output, split into its text and its tool call. A stream and a whole output take
the same path, so they cannot disagree.
"""

from dataclasses import dataclass

from .calls import Call, Calls

_SPACE = " \t\r\n"


@dataclass(frozen=True)
class Said:
    """What has newly become certain."""

    text: str = ""
    call: Call | None = None  # only at the end


class AnswerReader:
    """For one output."""

    def __init__(self, calls: Calls | None) -> None:
        self._calls = calls  # None once no call can come
        self._held = ""  # text that may turn out to lead to a call
        self._call: list[str] | None = None  # its pieces, once it has begun

    def read(self, delta: str, finish_reason: str | None = None) -> Said:
        """`finish_reason` comes with the last piece."""
        text = self._text(delta)
        if finish_reason is None:
            return Said(text)
        if self._calls and self._call is not None:
            return Said(text, self._calls.parse("".join(self._call), finish_reason == "stop"))
        is_cut_call = self._calls and self._calls.is_required
        return Said("" if is_cut_call else text + self._held)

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
    """Where `marker` first stands in `text`, or else where it may be about to."""
    if (start := text.find(marker)) >= 0:
        return start
    starts = range(max(0, len(text) - len(marker)), len(text) + 1)
    return next(start for start in starts if marker.startswith(text[start:]))

"""Drafts copied from text: from the prompt and output, or from a request's `prediction`."""

import numpy as np

from ..arrays import Ints
from .base import NO_DRAFTS, Drafter, Drafts, line

_LONGEST_MATCH = 8


class Lookup(Drafter):
    """Prompt lookup: proposes what followed the last earlier match of the history's ending."""

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        places, matched = _continuations(history[:-1], history)
        if not len(places):
            return NO_DRAFTS
        # A short match gets a short draft. A copy that reaches the end of the history repeats.
        length = min(depth, room, depth if matched == _LONGEST_MATCH else 2 * matched)
        return line(np.resize(history[places[-1] :], length))


class PredictionDrafter(Drafter):
    """Follows the expected text, and after a mismatch looks for its place again."""

    def __init__(self, expected: Ints, prompt_length: int) -> None:
        self._expected, self._prompt_length = expected, prompt_length
        self._offset = 0  # how far the expected text is ahead of the output

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        output, place = history[self._prompt_length :], 0
        if len(output):
            places, _ = _continuations(self._expected[:-1], output)
            if not len(places):
                return NO_DRAFTS
            place = int(places[np.abs(places - len(output) - self._offset).argmin()])
            self._offset = place - len(output)
        return line(self._expected[place : place + min(depth, room)])


def _continuations(text: Ints, history: Ints) -> tuple[Ints, int]:
    """Finds the longest suffix of `history` in `text`. Returns each match's end, and the length."""
    places, matched = np.flatnonzero(text == history[-1]) + 1, 1
    while matched < min(_LONGEST_MATCH, len(history)):
        longer = places[places > matched]
        if not len(longer := longer[text[longer - matched - 1] == history[-matched - 1]]):
            break
        places, matched = longer, matched + 1
    return places, matched

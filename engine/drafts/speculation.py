"""Which drafts a request makes for each pass, and when it had better make none."""

from dataclasses import dataclass

import numpy as np

from ..arrays import Ints
from ..cache.span import NO_DRAFTS, Drafts
from ..processors.chain import Chain
from .base import Drafter

DEPTH = 16  # unless --draft-tokens says otherwise
_FIRST_DEPTH = 6
_LONGEST_PAUSE = 16  # passes


@dataclass(frozen=True)
class Room:
    """How many drafts a pass can take from one request."""

    forced: int = 0  # These would be computed anyway, so they may fill the batch.
    guessed: int = 0  # These may be wasted, so they only take rows that cost next to nothing.


class Speculation:
    def __init__(self, chain: Chain, drafter: Drafter | None, prompt: Ints, depth: int) -> None:
        self.drafter, self._chain, self._most = drafter, chain, depth
        self.drafted = self.accepted = 0
        self._history = prompt
        self._depth, self._failures, self._pause = min(depth, _FIRST_DEPTH), 0, 0
        self.guessed = 0  # the depth of this pass's guess
        self._accepted_before = 0

    def propose(self, tips: int, room: Room) -> Drafts:
        if self.drafter:
            self._adapt(self.drafter)
        # The last token is chosen but never computed.
        depth = min(self._most, self._chain.bounds.max_tokens - self._chain.length - 1)
        drafts = self._forced(min(depth, room.forced // tips))
        if self.drafter and not len(drafts) and min(depth, room.guessed) > 0:
            if self._pause:
                self._pause -= 1
            else:
                drafts = self.drafter.propose(self._history, min(depth, self._depth), room.guessed)
                self.guessed = int(drafts.depths.max(initial=0))
        self.drafted += len(drafts)
        return drafts

    def advance(self, tokens: Ints, accepted: Ints | None) -> None:
        if self.drafter:
            self._history = np.concatenate([self._history, tokens])
        if accepted is not None:
            self.accepted += len(np.unique(accepted))

    def _forced(self, depth: int) -> Drafts:
        """Where constraints leave every beam one way to go on, that way."""
        runs = self._chain.runs(depth) if depth > 0 else None
        if runs is None or not runs.size:
            return NO_DRAFTS
        drafted = runs >= 0
        tips = np.arange(len(runs))
        rows = len(runs) - 1 + drafted.cumsum().reshape(runs.shape)
        parents = np.concatenate([tips[:, None], rows[:, :-1]], axis=1)
        return Drafts(parents[drafted], runs[drafted], np.nonzero(drafted)[1] + 1)

    def _adapt(self, drafter: Drafter) -> None:
        """Guesses further after a success, and pauses for longer after each failure in a row."""
        accepted, self._accepted_before = self.accepted - self._accepted_before, self.accepted
        if self.guessed and accepted:
            wanted = 2 * self._depth if accepted == self.guessed else self._depth - 1
            self._depth, self._failures = max(wanted, accepted + 2), 0
        elif self.guessed:
            self._failures += 1
            self._pause = min(max(0, self._failures - drafter.patience) ** 2, _LONGEST_PAUSE)
            self._depth -= 2
        self._depth = min(max(self._depth, drafter.least_depth), self._most)
        self.guessed = 0

"""Which drafts a request makes for each pass, and when it had better make none."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..arrays import Ints
from ..kernels.transfer import download
from ..search.beam.generation import Generation
from .base import NO_DRAFTS, Drafter, Drafts

DEPTH = 16  # unless --draft-tokens says otherwise
_FIRST_DEPTH = 6
_LONGEST_PAUSE = 16  # passes


@dataclass(frozen=True)
class Room:
    """How many drafts a pass can take from one request."""

    forced: int = 0  # These would be computed anyway, so they may fill the batch.
    guessed: int = 0  # These may be wasted, so they only take rows that cost next to nothing.


class Speculation:
    """What a request proposes in Python. The runs of its catalog are drafted in `forced.py`."""

    def __init__(
        self, search: Generation, drafter: Drafter | None, prompt: Ints, depth: int
    ) -> None:
        self._search, self._chain = search, search.chain
        self.drafter, self.most_depth = drafter, depth
        self.is_active = depth > 0 and (drafter is not None or self._chain.has_constraints)
        self._prompt = prompt
        self._depth, self._failures, self._pause = min(depth, _FIRST_DEPTH), 0, 0
        self.guessed = 0  # the depth of this pass's guess
        self._accepted_before = 0

    def propose(self, room: Room) -> Drafts:
        search, state = self._search, self._search.state.record
        if self.drafter:
            self._adapt(self.drafter, int(state["counters"]["accepted_tokens"]))
        if state["draft_count"]:  # Its catalog leaves no choice.
            return NO_DRAFTS
        # The last token is chosen but never computed.
        depth = min(self.most_depth, self._chain.bounds.max_tokens - search.length - 1)
        drafts = self._forced(min(depth, room.forced // int(state["beam_count"])))
        if self.drafter and not len(drafts) and min(depth, room.guessed) > 0:
            if self._pause:
                self._pause -= 1
            else:
                history = np.concatenate([self._prompt, search.generated()[0]])
                drafts = self.drafter.propose(history, min(depth, self._depth), room.guessed)
                self.guessed = int(drafts.depths.max(initial=0))
        return drafts

    def observe(self, logits_of: Callable[[Ints], Tensor]) -> None:
        """Shows the drafter the likeliest tokens after those of its rows that it asks for."""
        if self.drafter and self.guessed and (watched := self.drafter.watched()) is not None:
            self.drafter.observe(download([logits_of(watched).argmax(1)])[0])

    def _forced(self, depth: int) -> Drafts:
        """Drafts the tokens that follow where constraints leave every beam one way to go on."""
        runs = self._chain.runs(depth) if depth > 0 else None
        if runs is None or not runs.size:
            return NO_DRAFTS
        drafted = runs >= 0
        tips = np.arange(len(runs))
        rows = len(runs) - 1 + drafted.cumsum().reshape(runs.shape)
        parents = np.concatenate([tips[:, None], rows[:, :-1]], axis=1)
        return Drafts(parents[drafted], runs[drafted], np.nonzero(drafted)[1] + 1)

    def _adapt(self, drafter: Drafter, accepted_so_far: int) -> None:
        """Guesses further after a success, and pauses for longer after each failure in a row."""
        accepted, self._accepted_before = accepted_so_far - self._accepted_before, accepted_so_far
        if self.guessed and accepted:
            wanted = 2 * self._depth if accepted == self.guessed else self._depth - 1
            self._depth, self._failures = max(wanted, accepted + 2), 0
        elif self.guessed:
            self._failures += 1
            self._pause = min(max(0, self._failures - drafter.patience) ** 2, _LONGEST_PAUSE)
            self._depth -= 2
        self._depth = min(max(self._depth, drafter.least_depth), self.most_depth)
        self.guessed = 0

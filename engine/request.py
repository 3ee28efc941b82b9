"""A request inside the engine: its tree of tokens, its search, and the link between the two."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from .arrays import Ints
from .cache.span import NO_DRAFTS, Span
from .cache.tree import Tree
from .drafts.speculation import Room, Speculation
from .errors import HornbeamError, Unavailable
from .kernels.transfer import download
from .model.logits import Logits, gather
from .search.base import Search
from .search.candidates import Candidates, Hypotheses, Ranking
from .search.prompt_scores import PromptScores
from .search.scorer import Scorer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Snapshot:
    """The search after `length` steps, for a reader on another thread."""

    length: int
    live: Candidates
    finished: Hypotheses


@dataclass(frozen=True)
class Done:
    """The engine has let go of the request."""


Update = Snapshot | Done | HornbeamError


class Request:
    def __init__(
        self,
        prompt: Ints,
        tree: Tree,
        search: Search,
        speculation: Speculation,
        prompt_scores: PromptScores | None,
    ) -> None:
        self.prompt, self.tree, self.search = prompt, tree, search
        self.speculation, self.prompt_scores = speculation, prompt_scores
        self.scorer = Scorer(search.params, search.chain)
        self.streams = False
        self.error: HornbeamError | None = None
        self.warning: str | None = None
        self.cached_tokens = self.generated_tokens = 0
        self.submitted = time.monotonic()
        self.started = self.first_token = 0.0
        self._was_preempted = False
        self._drafts, self._first_draft = NO_DRAFTS, 1
        self._scored = 0  # this pass's rows for `prompt_scores`, which come first
        self._beam_rows: Ints = np.empty(0, np.int64)  # each live beam's, after those

    @property
    def is_over(self) -> bool:
        return self.error is not None or not len(self.search.live)

    @property
    def has_rows(self) -> bool:
        """Whether this pass has logits for the search's next step."""
        return len(self._beam_rows) > 0 and not self.is_over

    def reuse(self) -> None:
        reused = self.tree.reuse()
        self.cached_tokens += 0 if self._was_preempted else reused

    def grow(self, tokens: int, room: Room) -> Span:
        """This request's part of the next pass."""
        self.started = self.started or time.monotonic()
        self.reuse()
        tips = self._first_draft = self.tree.tips
        self._drafts = NO_DRAFTS
        if room.forced:
            with self.guard():
                self._drafts = self.speculation.propose(tips, room)
        scoring = self.prompt_scores is not None and not self.search.length
        span = self.tree.grow(tokens, self._drafts, scoring)
        self._scored, self._beam_rows = span.scored, np.arange(min(span.rows, tips))
        return span

    def read(self, logits: Logits, rows: Ints) -> None:
        """Looks at the rows that are not for the search, before any processor edits them."""
        if self.prompt_scores and self._scored:
            self.prompt_scores.read(logits, rows[: self._scored])
        if self.search.chain.bounds.max_tokens == 0 and self.has_rows:
            self.search.cut_short()
        drafter = self.speculation.drafter if len(self._drafts) else None
        if drafter and self.speculation.guessed and (watched := drafter.watched()) is not None:
            values = gather(*logits.take(rows[self._scored + watched]))
            drafter.observe(download([values.argmax(1)])[0])

    def beam_rows(self, rows: Ints) -> Ints:
        """Of this request's logit rows, those of its live beams."""
        return rows[self._scored + self._beam_rows]

    def advance(self, ranking: Ranking) -> None:
        """One step of the search. If every beam lands on a draft, the next step has its rows."""
        tips = len(self._beam_rows)
        self.search.advance(ranking)
        self.first_token = self.first_token or time.monotonic()
        live = self.search.live
        self.generated_tokens += len(live) or tips
        if not len(live):
            return
        accepted = self._drafts.find(self._beam_rows[live.parents], live.tokens)
        self.tree.fork(live.parents, live.tokens, accepted)
        self.speculation.advance(live.tokens, accepted)
        self._beam_rows = live.parents[:0] if accepted is None else self._first_draft + accepted

    def release(self) -> None:
        """Frees every slot. Beams and processor states stay, so the request can run again."""
        self.tree.release()
        self._was_preempted = self.started > 0
        self.cached_tokens *= self._was_preempted
        if self.prompt_scores and not self.search.length and not self.is_over:
            self.prompt_scores.clear()
        if self.speculation.drafter:
            self.speculation.drafter.release()

    def update(self) -> Update | None:
        search = self.search
        if self.is_over:
            return self.error or Done()
        return Snapshot(search.length, search.live, search.finished) if self.streams else None

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Whatever goes wrong inside fails this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if isinstance(error, HornbeamError):
            self.error = error
        elif is_out_of_memory(error):
            self.error = Unavailable(
                "The device ran out of memory during this request. Try again; if it recurs, "
                "lower --max-batch-tokens or --cache-tokens."
            )
        else:
            log.error("A request failed inside the engine", exc_info=error)
            self.error = HornbeamError("The engine failed; the server's log has the cause.")


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)

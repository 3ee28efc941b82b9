"""A request inside the engine: its prompt, its search, and its Python hooks."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..arrays import Ints
from ..cache.nodes import History
from ..cache.trunk import Trunk
from ..drafts.forced import add_drafts
from ..drafts.speculation import Room, Speculation
from ..errors import HornbeamError, Unavailable
from ..model.logits import Logits
from ..search.base import BeamSnapshot, Search
from ..search.prompt_scores import PromptScores
from ..state import Forest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Done:
    """The engine has let go of the request."""


Update = BeamSnapshot | Done | HornbeamError


@dataclass(frozen=True)
class SentIds:
    """What the report needs to know of a request's `history`."""

    id_type: type | None = None  # int or str, if the results' ids are to have that type too
    unknown: list[int | str] | None = None


class Footprint(NamedTuple):
    """The most bytes that a request may come to hold, beside its slots of the cache."""

    search: int = 0
    entries: int = 0  # the ids and attributes in its result


class Request:
    def __init__(
        self,
        prompt: Ints,
        trunk: Trunk,
        search: Search,
        speculation: Speculation | None = None,
        prompt_scores: PromptScores | None = None,
    ) -> None:
        self.prompt, self.trunk, self.search, self.state = prompt, trunk, search, search.state
        self.speculation, self.prompt_scores = speculation, prompt_scores
        hooks = self.state.record["hooks"]
        if prompt_scores:
            self.state.set(scores_prompt=True)
            hooks["reads_rows"] = True
        if speculation:
            self.state.set(draft_depth=speculation.most_depth)
            hooks["proposes_drafts"] = speculation.is_active
            hooks["reads_rows"] |= speculation.drafter is not None
        self.has_python_hooks = any(hooks.item())
        self.request_index: int | None = None  # while it runs
        self.has_begun = self.streams = False
        self.error: HornbeamError | None = None
        self.warning: str | None = None
        self.sent_ids, self.footprint = SentIds(), Footprint()
        self.cached_tokens = 0
        self.submitted = time.monotonic()
        self._was_preempted, self._reported_length = False, 0

    @property
    def is_over(self) -> bool:
        return not self.state.record["beam_count"]

    @property
    def counters(self) -> Any:
        """The request's `Counters` record."""
        return self.state.record["counters"]

    @property
    def started(self) -> float:
        """The time of its first pass by the monotonic clock, or 0 until then."""
        return float(self.counters["started"])

    @property
    def has_news(self) -> bool:
        """True if the search has taken a step since the last `update`."""
        return self.search.length > self._reported_length

    def begin(self, forest: Forest, history: History) -> None:
        self.search.begin(forest, self._request_index, history)
        self.has_begun = True

    def reuse(self) -> None:
        reused = self.trunk.reuse()
        self.cached_tokens += 0 if self._was_preempted else reused

    def propose(self, forest: Forest, room: Room) -> None:
        """Adds drafts to the next pass."""
        assert self.speculation
        with self.guard():
            drafts = self.speculation.propose(room)
            if len(drafts):
                parents, tokens = np.array([drafts.parents, drafts.tokens], np.int64)
                add_drafts(forest, self._request_index, parents, tokens)

    def read(self, forest: Forest, logits: Logits, first_row: int, beam_row: int) -> None:
        """Looks at the rows that are not for the search. Its beams' rows begin at `beam_row`."""
        if self.prompt_scores and first_row < beam_row:
            self.prompt_scores.read(logits, np.arange(first_row, beam_row))
        state = self.state.record
        if state["output"]["max_tokens"] == 0 and state["has_rows"]:
            self.search.cut_short(forest, self._request_index)
        if self.speculation and state["draft_count"]:
            self.speculation.observe(lambda rows: logits.rows(beam_row + rows))

    def outgrow(self, forest: Forest, capacity: int) -> None:
        """Ends the search where it stands, since its next step would not fit the whole cache."""
        warning = (
            f"The request outgrew the cache of {capacity} tokens and was cut "
            "short. Lower beam_width, n or max_tokens, or raise --cache-tokens."
        )
        self.warning = f"{self.warning} {warning}" if self.warning else warning
        with self.guard():
            self.search.cut_short(forest, self._request_index)

    def release(self) -> None:
        """Frees the slots of its prompt, and forgets what it will have to compute again."""
        self.trunk.release()
        self._was_preempted = self.started > 0
        self.cached_tokens *= self._was_preempted
        if self.prompt_scores and not self.search.length and not self.is_over:
            self.prompt_scores.clear()
        if self.speculation and self.speculation.drafter:
            self.speculation.drafter.release()

    def update(self) -> Update:
        if self.is_over:
            return self.error or Done()
        self._reported_length = self.search.length
        return self.search.snapshot()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an exception inside it fail this request, and no other."""
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self.state.set(beam_count=0, has_rows=False)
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

    @property
    def _request_index(self) -> int:
        assert self.request_index is not None
        return self.request_index


def is_out_of_memory(error: Exception) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "CPUAllocator" in str(error)

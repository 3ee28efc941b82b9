"""The engine's step."""

import logging
from collections import deque
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from ..arrays import Ints
from ..cache.slots import Slots
from ..drafts.draft_model import DraftModel
from ..kernels.devices import choose_batch_limits, device_error, select_kernel
from ..model.loaded import Model
from ..model.loading import load_model
from ..model.logits import Logits
from ..options import Options
from ..search.selection import Selection
from .grow import grow
from .pack import Pass, pack
from .request import Request, Update
from .sampler import Sampler
from .scheduler import Schedule, Scheduler
from .warm_up import warm_up

log = logging.getLogger(__name__)

_DRAFT_CACHE_TOKENS = 32_768
_BATCH_TOKENS_BESIDE_TRAINER = 8192  # It waits for whole batches, so no request's latency counts.


@dataclass(frozen=True)
class _Flight:
    """A pass that is launched, and not yet committed."""

    packed: Pass
    logits: Logits
    selection: Selection | None


class Core:
    def __init__(self, model: Model, options: Options, draft: Model | None = None) -> None:
        self.limits = batch_limits = choose_batch_limits(model.device, options)
        self.model, self.slots = model, Slots(model.cache_tokens)
        self.draft_model = DraftModel(draft, model, batch_limits.batch_tokens) if draft else None
        self.scheduler = Scheduler(self.slots, batch_limits.batch_tokens, batch_limits.cheap_tokens)
        self.last_rows = 0
        self.failure: str | None = None  # why the device can never run a pass again
        self._running, select = self.scheduler.running, select_kernel(model.device, options)
        self._sampler = Sampler(self._running, select, model.vocabulary.size)
        self._flights: deque[_Flight] = deque()
        warm_up()

    @classmethod
    def load(cls, model: str | nn.Module, options: Options, tokenizer: Any | None = None) -> Self:
        if isinstance(model, nn.Module) and options.max_batch_tokens is None:
            options = replace(options, max_batch_tokens=_BATCH_TOKENS_BESIDE_TRAINER)
        draft = None
        if options.draft_model:  # It loads first: the model's cache takes what memory is left.
            size = min(options.cache_tokens or _DRAFT_CACHE_TOKENS, _DRAFT_CACHE_TOKENS)
            draft_options = replace(
                options, cache_tokens=size, adapter=None, enable_generation_config=False
            )
            draft = load_model(options.draft_model, draft_options)
        return cls(load_model(model, options, tokenizer), options, draft)

    @torch.no_grad()
    def step(self) -> list[tuple[Request, Update]]:
        """Commits one pass. A GPU gets its next ones first, and runs them during the rest."""
        self.last_rows = 0
        if not self._flights:
            self._launch(self.scheduler.schedule())
        self._launch_ahead()
        if self._flights:
            self._commit()
        self._launch_ahead()
        updates = self.scheduler.retire()
        if any(request.error for request, _ in updates):
            self._check_device()
        return updates

    def _launch_ahead(self) -> None:
        while len(self._flights) < self.limits.passes_ahead:
            # A small second pass would cost a whole reading of the weights. It waits, and joins
            # the requests of the first.
            least = self.limits.cheap_tokens if self._flights else 1
            schedule = self.scheduler.schedule_ahead(least)
            if not (schedule and self._launch(schedule)):
                return

    def _launch(self, schedule: Schedule) -> bool:
        """Returns whether a pass is now on its way."""
        running, has_encoder = self._running, self.model.info.is_encoder_decoder
        if not len(schedule.segments):
            return False
        try:
            growth = grow(running, schedule)
            if not len(growth.segments):
                return False
            packed = pack(running.forest(), growth.segments, growth.nodes, has_encoder)
            logits = Logits(self.model, self.model.forward(packed.batch), growth.has_drafts)
            self.scheduler.count_pass()
            self._read_other_rows(packed, logits)
            self._flights.append(_Flight(packed, logits, self._sampler.launch(packed, logits)))
        except Exception as error:
            self._abandon(schedule.segments["request_index"], error)
            return False
        running.in_flight[packed.request_indices] = True
        if len(self._flights) > 1:
            for flight in self._flights:
                flight.logits.evict()
        return True

    def _commit(self) -> None:
        flight = self._flights.popleft()
        self._running.in_flight[flight.packed.request_indices] = False
        selection, self.last_rows = flight.selection, len(flight.logits)
        try:
            # This repeats for as long as some request's beams all land on drafts.
            while selection and self._sampler.commit(selection):
                selection = self._sampler.launch(flight.packed, flight.logits)
        except Exception as error:
            self._abandon(flight.packed.request_indices, error)

    def _abandon(self, request_indices: Ints, error: Exception) -> None:
        """Fails a whole pass, when no one request is to blame, as when memory runs out."""
        for request in self._running.requests[request_indices]:
            request.fail(error)
        while self._flights:
            self._flights[0].logits.evict()
            self._commit()
        self.scheduler.recover()

    def _check_device(self) -> None:
        if not self.failure and (error := device_error(self.model.device)):
            log.error("The device is lost", exc_info=error)
            self.failure = "The device is lost: restart the server. Its log has the cause."

    def _read_other_rows(self, packed: Pass, logits: Logits) -> None:
        """Hands out the rows that score a prompt, and those that a drafter learns from."""
        for at, request in self._running.with_flag(packed.request_indices, "reads_rows"):
            rows = int(packed.row_bounds[at]), int(packed.beam_rows[at])
            request.read(self._running.forest(), logits, *rows)

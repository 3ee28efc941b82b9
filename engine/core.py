"""The engine's step."""

from dataclasses import replace
from typing import Self

import torch

from .cache.slots import Slots
from .choose import Chooser
from .drafts.draft_model import DraftModel
from .grow import grow
from .kernels.devices import select_kernel
from .model.loaded import Model
from .model.loading import load_model
from .model.logits import Logits
from .options import Options
from .pack import Pass, pack
from .request import Request, Update
from .scheduler import Schedule, Scheduler
from .warm_up import warm_up

# Up to about this many tokens, a pass takes as long as reading the weights does.
_CHEAP_ROWS = {"cpu": 32, "cuda": 256}
_DRAFT_CACHE_TOKENS = 32_768


class Core:
    def __init__(self, model: Model, options: Options, draft: Model | None = None) -> None:
        budget = options.max_batch_tokens
        self.model, self.slots = model, Slots(model.cache_tokens)
        self.draft_model = DraftModel(draft, model, budget) if draft else None
        self.scheduler = Scheduler(self.slots, budget, _CHEAP_ROWS[model.device.type])
        self.last_rows = 0
        self._running, select = self.scheduler.running, select_kernel(model.device, options)
        self._chooser = Chooser(self._running, select, model.vocabulary)
        warm_up()

    @classmethod
    def load(cls, name: str, options: Options) -> Self:
        draft = None
        if options.draft_model:  # First, since the model's cache takes what memory is left.
            size = min(options.cache_tokens or _DRAFT_CACHE_TOKENS, _DRAFT_CACHE_TOKENS)
            draft_options = replace(options, cache_tokens=size, adapter=None)
            draft = load_model(options.draft_model, draft_options)
        return cls(load_model(name, options), options, draft)

    @torch.no_grad()
    def step(self) -> list[tuple[Request, Update]]:
        schedule, self.last_rows = self.scheduler.schedule(), 0
        try:
            if len(schedule.segments):
                self._run(schedule)
        except Exception as error:  # No one request is to blame, as when memory runs out.
            for request in self._running.requests[schedule.segments["seat"]]:
                request.fail(error)
            self.scheduler.recover()
        return self.scheduler.retire()

    def _run(self, schedule: Schedule) -> None:
        growth = grow(self._running, schedule)
        if not len(growth.segments):
            return
        has_encoder = self.model.info.is_encoder_decoder
        packed = pack(self._running.forest(), growth.segments, growth.nodes, has_encoder)
        logits = Logits(self.model, self.model.forward(packed.batch), growth.has_drafts)
        self.scheduler.count_pass()
        self.last_rows = len(logits)
        self._read_other_rows(packed, logits)
        # Once, and again for as long as some request's beams all land on drafts.
        while selection := self._chooser.launch(packed, logits):
            if not self._chooser.commit(selection):
                break

    def _read_other_rows(self, packed: Pass, logits: Logits) -> None:
        """Those that score a prompt, and those that a drafter learns from."""
        for at, request in self._running.bringing(packed.seats, "reads_rows"):
            rows = int(packed.row_bounds[at]), int(packed.beam_rows[at])
            request.read(self._running.forest(), logits, *rows)

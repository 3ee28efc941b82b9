"""The engine's step."""

from dataclasses import replace
from typing import Self

import torch

from .cache.slots import Slots
from .choose import choose
from .drafts.draft_model import DraftModel
from .kernels.devices import select_kernel
from .model.batch import Batch
from .model.loaded import Model
from .model.loading import load_model
from .model.logits import Logits
from .options import Options
from .pack import Packed, pack
from .request import Request, Update
from .scheduler import Scheduler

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
        self._select = select_kernel(model.device, options)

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
        plan, self.last_rows = self.scheduler.schedule(), 0
        try:
            if plan:
                self._run(pack(plan))
        except Exception as error:  # No one request is to blame, as when memory runs out.
            for grant in plan:
                grant.request.fail(error)
            self.scheduler.recover()
        return self.scheduler.retire(plan)

    def _run(self, batch: Packed) -> None:
        logits = Logits(self.model, self.model.forward(Batch.of(batch.spans)), batch.has_drafts)
        self.scheduler.count_pass()
        self.last_rows = len(logits)
        for request, rows in batch.rows.items():
            request.read(logits, rows)
        # Once, and again for as long as some request's beams all land on drafts.
        while turns := {request: rows for request, rows in batch.rows.items() if request.has_rows}:
            choose(turns, logits, self._select)

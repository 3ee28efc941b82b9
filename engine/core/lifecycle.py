"""What a trainer does to an engine between its batches: new weights, sleep and waking."""

import torch

from ..errors import Unavailable
from ..kernels.host import give_back_memory
from ..model.state_dict import StateDict
from .request import is_out_of_memory
from .step import Core

_ASLEEP = "The engine is asleep. Send requests after the `with engine.asleep()` block."
_NO_WEIGHTS = (
    "The engine has no whole set of weights, since reading them failed. Call update_weights."
)


class Lifecycle:
    """Its methods run on the engine's thread, while no request does."""

    def __init__(self, core: Core) -> None:
        self._core, self._sleepers = core, 0  # Blocks of sleep may be nested.
        self._drafts = [core.draft_model.model] if core.draft_model else []
        self.refusal: str | None = None  # why no request can run now

    def update(self, weights: StateDict) -> None:
        """Asleep, it does nothing: waking reads the same source."""
        if not self._sleepers:
            self._load(weights)

    def sleep(self) -> None:
        self._sleepers, self.refusal = self._sleepers + 1, _ASLEEP
        for model in self._core.model, *self._drafts:
            model.release()
        give_back_memory()
        if self._core.model.device.type == "cuda":  # Others cannot use what this stream has freed.
            torch.cuda.empty_cache()

    def wake(self) -> None:
        self._sleepers -= 1
        if not self._sleepers:
            self._load(None)

    @torch.no_grad()
    def _load(self, weights: StateDict | None) -> None:
        model, self.refusal = self._core.model, _NO_WEIGHTS
        self._core.slots.forget_prefixes()
        try:
            model.load(weights or model.source.again())
            for draft in self._drafts:
                if not draft.cache:
                    draft.load(draft.source.again())
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            message = "There is no memory for the weights and cache. Free some, and update_weights."
            raise Unavailable(message) from error
        self.refusal = None

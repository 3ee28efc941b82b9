"""Drafts from a smaller model, which has a cache of its own."""

from itertools import zip_longest

import numpy as np

from ..arrays import Ints
from ..cache.slots import Slots
from ..errors import LoadError
from ..kernels.transfer import download
from ..model.batch import EMPTY
from ..model.loaded import Model
from ..model.spans import Span, batch_of
from .base import NO_DRAFTS, Drafter, Drafts, line


class DraftModel:
    def __init__(self, model: Model, target: Model, chunk: int) -> None:
        name, pieces = model.info.name, (model.vocabulary.pieces, target.vocabulary.pieces)
        if any(ours != theirs for ours, theirs in zip_longest(*pieces, fillvalue=b"")):
            raise LoadError(f"--draft-model {name} has another vocabulary than {target.info.name}.")
        if model.info.is_encoder_decoder != target.info.is_encoder_decoder:
            raise LoadError(f"--draft-model {name} needs an encoder exactly if the model has one.")
        self.model, self.chunk, self.slots = model, chunk, Slots(model.cache_tokens)
        self.vocab = min(model.info.vocab_size, target.info.vocab_size)


class ModelDrafter(Drafter):
    def __init__(self, shared: DraftModel, source: Ints) -> None:
        self._shared, self._source = shared, source
        self._tokens = self._slots = self._source_slots = EMPTY

    def propose(self, history: Ints, depth: int, room: int) -> Drafts:
        shared, info = self._shared, self._shared.model.info
        self._rewind(history)
        length = min(depth, room, info.context - len(history))
        unseen = len(self._source) - len(self._source_slots) + len(history) - len(self._tokens)
        known = max(history.max(), self._source.max(initial=0)) < info.vocab_size
        fits = unseen + length <= shared.slots.available and len(self._source) <= info.context
        if length < 1 or not (known and fits):
            return NO_DRAFTS
        new = history[len(self._tokens) :]
        for start in range(0, len(new), shared.chunk):
            guess = self._likeliest_after(new[start : start + shared.chunk])
        guesses = [guess]
        while len(guesses) < length:
            guesses.append(self._likeliest_after(guesses[-1]))
        return line(np.concatenate(guesses))

    def release(self) -> None:
        self._shared.slots.free(np.concatenate([self._source_slots, self._slots]))
        self._tokens = self._slots = self._source_slots = EMPTY

    def _rewind(self, history: Ints) -> None:
        """Forgets rejected drafts, and leaves at least one token to compute."""
        length = min(len(self._tokens), len(history) - 1)
        keep = np.append(self._tokens[:length] != history[:length], True).argmax()
        self._shared.slots.free(self._slots[keep:])
        self._tokens, self._slots = self._tokens[:keep], self._slots[:keep]

    def _likeliest_after(self, tokens: Ints) -> Ints:
        model, pool = self._shared.model, self._shared.slots
        if len(source := self._source[len(self._source_slots) :]):
            self._source_slots = pool.allocate(len(source))
        self._tokens = np.concatenate([self._tokens, tokens])
        self._slots = np.concatenate([self._slots, pool.allocate(len(tokens))])
        span = Span(
            self._slots, tokens, rows=1, source_slots=self._source_slots, source_tokens=source
        )
        logits = model.project(model.forward(batch_of([span])))
        return download([logits[:, : self._shared.vocab].argmax(1)])[0]

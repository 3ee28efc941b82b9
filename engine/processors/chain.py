"""A request's processors in order, with every live beam's states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from ..arrays import Array, Ints
from .base import Constraint, Plan, Processor, Restriction
from .mask import Mask

P = TypeVar("P", bound=Processor)


@dataclass(frozen=True)
class Bounds:
    """How an output begins and ends."""

    vocab: int
    end_tokens: Ints
    min_tokens: int
    max_tokens: int
    forced_first: int | None = None  # the checkpoint's own; constraints begin after it
    forced_last: int | None = None


class Chain:
    def __init__(self, processors: Sequence[Processor], bounds: Bounds) -> None:
        self.processors, self.bounds = processors, bounds
        self.length = 0  # tokens generated
        self.only_restricts = all(isinstance(p, Restriction) for p in processors)
        constraints = [p for p in processors if isinstance(p, Constraint)]
        self.closed = any(constraint.closed for constraint in constraints)
        self.merges_texts = any(constraint.merges_texts for constraint in constraints)
        self.ends_without_token = any(constraint.ends_without_token for constraint in constraints)
        self.treats_rows_independently = all(p.treats_rows_independently for p in processors)
        self.longest = longest_output(processors, bounds.forced_first)
        self._no_end = Mask(1, bounds.vocab)
        self._no_end.remove(Mask.of(bounds.end_tokens, bounds.vocab))

        self._forced: dict[int, int] = {}
        if bounds.forced_first is not None:
            self._forced[0] = bounds.forced_first
        if bounds.forced_last is not None and not self.closed:  # Those end by themselves.
            self._forced[bounds.max_tokens - 1] = bounds.forced_last
        tokens = bounds.max_tokens - len(self._forced)
        self._states = [
            processor.initial(Plan(tokens - sum(p.reserves for p in processors[at:]), self.closed))
            for at, processor in enumerate(processors, 1)
        ]

    @property
    def forced(self) -> int | None:
        """The token that the checkpoint demands at this step. It overrides every built-in."""
        return self._forced.get(self.length)

    def each(self, kind: type[P]) -> Iterator[tuple[P, Array]]:
        """The processors of one kind that have begun, with their states."""
        for processor, states in zip(self.processors, self._states, strict=True):
            if isinstance(processor, kind) and not self._waits(processor):
                yield processor, states

    def mask(self, beams: slice) -> Mask | None:
        """What all the restrictions together leave. It has one row, if that stands for all."""
        own = self._own_mask()
        if self.forced is not None or not (restrictions := list(self.each(Restriction))):
            return own
        mask = Mask(beams.stop - beams.start, self.bounds.vocab)
        if own:
            mask.keep(own)
        for restriction, states in restrictions:
            restriction.restrict(states[beams], mask)
        return mask

    def apply(self, scores: Tensor, beams: slice) -> Tensor:
        """Every processor in order, on whole rows, which it may edit in place."""
        binding = []  # A later plugin cannot give back what these took.
        if mask := self._own_mask():
            scores = mask.apply(scores if self.forced is None else torch.zeros_like(scores))
            binding.append(mask)
        for processor, states in self.each(Processor):
            if self.forced is not None and not processor.is_plugin:
                continue
            if isinstance(processor, Restriction):
                mask = Mask(len(scores), self.bounds.vocab)
                processor.restrict(states[beams], mask)
                scores = mask.apply(scores)
                binding += [mask] if isinstance(processor, Constraint) else []
            else:
                scores = processor.apply(states[beams], scores)
                for mask in binding if processor.is_plugin else ():
                    scores = mask.apply(scores)
        return scores

    def advance(self, parents: Ints, tokens: Ints) -> None:
        self._states = [
            states[parents]
            if self._waits(processor)
            else processor.advance(states[parents], tokens)
            for processor, states in zip(self.processors, self._states, strict=True)
        ]
        self.length += 1

    def runs(self, limit: int) -> Ints | None:
        """The longest of the constraints' forced runs."""
        runs = [constraint.runs(states, limit) for constraint, states in self.each(Constraint)]
        return max(runs, key=lambda run: run.shape[1], default=None)

    def _waits(self, processor: Processor) -> bool:
        before_start = self.length == 0 and self.bounds.forced_first is not None
        return before_start and isinstance(processor, Constraint)

    def _own_mask(self) -> Mask | None:
        if self.forced is not None:
            return Mask.of(np.array([self.forced]), self.bounds.vocab)
        return self._no_end if self.length < self.bounds.min_tokens else None


def longest_output(processors: Sequence[Processor], forced_first: int | None) -> int | None:
    """The most tokens that the constraints leave an output, if they set a limit."""
    limits = [p.longest for p in processors if isinstance(p, Constraint) and p.longest]
    return min(limits) + (forced_first is not None) if limits else None

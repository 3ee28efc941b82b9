"""A request's processors in order, with every live beam's states."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from torch import Tensor

from ..arrays import Array, Bools, Ints
from ..errors import InvalidRequest
from .base import Constraint, Goal, Plan, Processor, Remembering, Restriction
from .mask import Mask

P = TypeVar("P", bound=Processor)


@dataclass(frozen=True)
class Bounds:
    """How an output begins and ends."""

    vocab: int
    end_tokens: Ints  # sorted
    min_tokens: int
    max_tokens: int
    forced_first: int | None = None  # the checkpoint's own; constraints begin after it
    forced_last: int | None = None


class Chain:
    """Runs a request's processors, except for one trie that the step walks in compiled code."""

    def __init__(self, processors: Sequence[Processor], bounds: Bounds) -> None:
        self.processors, self.bounds = processors, bounds
        self.length = 0  # tokens generated; it moves only in a request that `has_states`
        self.constraints = constraints = [p for p in processors if isinstance(p, Constraint)]
        self.closed = any(constraint.closed for constraint in constraints)
        self.merges_texts = any(constraint.merges_texts for constraint in constraints)
        self.ends_without_token = any(constraint.ends_without_token for constraint in constraints)
        self.treats_rows_independently = all(p.treats_rows_independently for p in processors)
        self.only_lowers_scores = all(p.only_lowers_scores for p in processors)
        self.has_plugins = any(processor.is_plugin for processor in processors)
        self.has_goals = any(isinstance(constraint, Goal) for constraint in constraints)
        self.longest = longest_output(processors, bounds.forced_first)
        # A closed constraint ends the output by itself.
        self.forced_last = None if self.closed else bounds.forced_last

        with_tries = [constraint for constraint in constraints if constraint.trie]
        if len({(c.ends_without_token, c.closers is None) for c in with_tries}) > 1:
            message = "catalog: the catalogs of one request must end alike. Give each the same end."
            raise InvalidRequest(message, "logits_processors")
        walked = next(iter(with_tries), None)
        self.trie = walked.trie if walked else None
        self.closers = walked.closers if walked else None
        self.ends_at_boundary = self.closers is not None
        # A plugin must see the effect of the processors before it, so with one, all run here.
        self._walked, self.trie_begins_late = walked, bool(walked and walked.begins_late)
        all_run_here = self.has_plugins or self.trie_begins_late
        self._own = [p for p in processors if p is not walked or all_run_here]
        self.has_states = bool(self._own)
        self.has_masks = self.has_states and not self.has_plugins
        self.has_constraints = any(isinstance(processor, Constraint) for processor in self._own)

        self._forced: dict[int, int] = {}
        if bounds.forced_first is not None:
            self._forced[0] = bounds.forced_first
        if self.forced_last is not None:
            self._forced[bounds.max_tokens - 1] = self.forced_last
        tokens = bounds.max_tokens - len(self._forced)
        self._states = [
            processor.initial(Plan(tokens - sum(p.reserves for p in self._own[at:]), self.closed))
            for at, processor in enumerate(self._own, 1)
        ]

    @property
    def forced(self) -> int | None:
        """The token that the checkpoint demands at this step. It overrides every built-in."""
        return self._forced.get(self.length)

    def each(self, kind: type[P]) -> Iterator[tuple[P, Array]]:
        """Yields the processors of one kind that have begun, with their states."""
        for processor, states in zip(self._own, self._states, strict=True):
            if isinstance(processor, kind) and not self._waits(processor):
                yield processor, states

    def restrict(self, mask: Mask) -> None:
        """Clears what the restrictions rule out. `mask` has a row for each beam."""
        for restriction, states in self.each(Restriction) if self.forced is None else ():
            restriction.restrict(states, mask)

    def apply(self, scores: Tensor, beams: slice) -> Tensor:
        """Applies every processor in order to whole rows of scores, possibly in place."""
        binding = []  # masks that are applied again after each plugin, so that it cannot undo them
        if mask := self._own_mask():
            scores = mask.apply(scores)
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

    def advance(self, parents: Ints, tokens: Ints, generated: Callable[[], Ints]) -> None:
        """Advances every state by a token. `generated()` gives the new beams, [beams, length]."""
        histories = generated() if any(isinstance(p, Remembering) for p in self._own) else None
        for at, processor in enumerate(self._own):
            if histories is not None and isinstance(processor, Remembering):
                self._states[at] = histories
            elif self._waits(processor):
                self._states[at] = self._states[at][parents]
            else:
                self._states[at] = processor.advance(self._states[at][parents], tokens)
        self.length += 1

    def is_free(self) -> Bools | None:
        """Which beams are still writing the free text before a marker, if there is one."""
        each = (constraint.is_free(states) for constraint, states in self.each(Constraint))
        return next((is_free for is_free in each if is_free is not None), None)

    def trie_nodes(self) -> Ints:
        """Returns each beam's node in a trie that begins late, which the step cannot walk."""
        assert self._walked
        return self._walked.trie_nodes(self._states[self._own.index(self._walked)])

    def offers(self) -> tuple[Ints, Ints]:
        """Returns (beam, token) for each token that brings a beam nearer to some goal."""
        offers = [goal.offers(states) for goal, states in self.each(Goal)]
        beams, tokens = map(np.concatenate, zip(*offers, strict=True))
        return beams, tokens

    def distances(self, parents: Ints, tokens: Ints) -> Ints:
        """How many tokens each of these candidates still needs to meet every goal."""
        each = [
            goal.needed(goal.advance(states[parents], tokens)) for goal, states in self.each(Goal)
        ]
        distances: Ints = np.sum(each, axis=0)
        return distances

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
        if self.length >= self.bounds.min_tokens:
            return None
        mask = Mask(1, self.bounds.vocab)
        mask.remove(Mask.of(self.bounds.end_tokens, self.bounds.vocab))
        return mask


def longest_output(processors: Sequence[Processor], forced_first: int | None) -> int | None:
    """The most tokens that the constraints leave an output, if they set a limit."""
    limits = [p.longest for p in processors if isinstance(p, Constraint) and p.longest]
    return min(limits) + (forced_first is not None) if limits else None

"""What one request adds to one forward pass."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..arrays import Ints

NOTHING: Ints = np.empty(0, np.int32)


@dataclass(frozen=True)
class Nodes:
    """Tokens to compute. The last three fields mean what they do in `Sight`."""

    tokens: Ints
    slots: Ints
    visible: Ints
    depth: Ints
    private_start: Ints

    @classmethod
    def chain(cls, tokens: Ints, slots: Ints, start: int) -> Self:
        """A run of the trunk, from position `start`: each sees the trunk up to itself."""
        none = np.zeros(len(tokens), np.int32)
        return cls(tokens, slots, np.arange(start + 1, start + len(tokens) + 1), none, none)


@dataclass(frozen=True)
class Span:
    nodes: list[Nodes]
    shared: Ints  # the trunk's slots
    private: Ints = field(default_factory=NOTHING.view)  # paths, for `private_start` to point into
    rows: int = 0  # this many of the last tokens need logits: the tips, then the drafts
    scored: int = 0  # and this many of the first, for the prompt's log-probabilities
    source_slots: Ints = field(default_factory=NOTHING.view)  # an encoder's output
    source_tokens: Ints = field(default_factory=NOTHING.view)  # its input, in the pass that runs it

    @property
    def size(self) -> int:
        return sum(len(nodes.tokens) for nodes in self.nodes)


@dataclass(frozen=True)
class Drafts:
    """Branches that may be cut. Rows number the tips first, then these, parents first."""

    parents: Ints  # the row that each follows
    tokens: Ints
    depths: Ints  # 1 for the child of a tip

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, parents: Ints, tokens: Ints) -> Ints | None:
        """Which draft each (row, token) is, if all of them are drafts."""
        if not len(self):
            return None
        keys = self.parents.astype(np.int64) << 32 | self.tokens
        wanted = parents.astype(np.int64) << 32 | tokens
        order = keys.argsort()
        found = order[keys.searchsorted(wanted, sorter=order).clip(max=len(keys) - 1)]
        return found if (keys[found] == wanted).all() else None


NO_DRAFTS = Drafts(NOTHING, NOTHING, NOTHING)

"""One request's tokens, as a tree whose nodes each hold one slot."""

import numpy as np

from ..arrays import Ints
from .slots import Slots
from .span import NO_DRAFTS, NOTHING, Drafts, Nodes, Span


class Tree:
    """A trunk that all tips share, and a table with one row of branch nodes for each tip.

    Rows with a common ancestor repeat its slot, so a fork reorders the table and copies no keys.
    There are no phases: some nodes are computed, and `grow` catches up on the rest, whether they
    are a new prompt, the newest tips, or a whole tree that was preempted.
    """

    def __init__(
        self,
        slots: Slots,
        prompt: Ints,
        *,
        source: Ints = NOTHING,
        shares: bool = False,
        salt: str | None = None,
    ) -> None:
        self._pool = slots
        self._source, self._source_slots = source, NOTHING
        self._trunk, self._trunk_slots = prompt[:-1], NOTHING
        self._tokens: Ints = prompt[None, -1:]  # [tips, depth]; the prompt's end is the first tip
        self._slots: Ints = np.zeros((1, 1), np.int32)
        self._computed_depth = 0
        self._draft_slots = NOTHING  # -1 once accepted
        # The trunk's first `_lent` slots belong to the prefix cache, down to `_prefix`.
        self._shareable = len(self._trunk) if shares else 0
        self._salt = salt
        self._prefix, self._lent = slots.prefixes.root, 0

    @property
    def tips(self) -> int:
        return len(self._tokens)

    @property
    def backlog(self) -> int:
        """How many nodes are not computed, and so how many slots it takes to catch up."""
        columns = self._slots.T[self._computed_depth : -1]
        inner = sum(len(np.unique(column)) for column in columns)
        return self._unencoded + len(self._trunk) - len(self._trunk_slots) + inner + self.tips

    @property
    def least_growth(self) -> int:
        """An encoder's input is never split, and neither is a column of the table."""
        if len(self._trunk_slots) < len(self._trunk):
            return self._unencoded + 1
        return self._unencoded + len(self._column(self._computed_depth)[0])

    @property
    def _unencoded(self) -> int:
        return len(self._source) - len(self._source_slots)

    def reuse(self) -> int:
        """Adopts as much of the prompt as the prefix cache holds; returns how much."""
        before = self._lent
        while self._lent < self._shareable:
            wanted = self._trunk[self._lent : self._shareable]
            if not (prefix := self._pool.prefixes.follow(self._prefix, wanted, self._salt)):
                break
            self._trunk_slots = np.concatenate([self._trunk_slots, prefix.slots])
            self._prefix, self._lent = prefix, len(self._trunk_slots)
        return self._lent - before

    def grow(self, budget: int, drafts: Drafts = NO_DRAFTS, scoring: bool = False) -> Span:
        """Gives slots to the next `budget` nodes, and to drafts if that reaches the tips.

        Call `reuse` first. With `scoring`, the trunk's tokens need logits too.
        """
        source = self._source[len(self._source_slots) :]
        if len(source):
            self._source_slots = self._pool.allocate(len(source))
        budget -= len(source)
        nodes = self._grow_trunk(budget)
        chunk = sum(len(run.tokens) for run in nodes)

        paths, depth = self._slots, self._slots.shape[1]
        if len(drafts):
            paths = np.zeros((self.tips + len(drafts), depth + drafts.depths.max()), np.int32)
        nodes += self._grow_branches(budget - chunk, stride=paths.shape[1])
        rows = self.tips + len(drafts) if self._computed_depth == depth else 0
        if rows > self.tips:
            nodes.append(self._grow_drafts(drafts, paths))
        scored = chunk if scoring else 0
        shared = self._trunk_slots
        return Span(nodes, shared, paths.flatten(), rows, scored, self._source_slots, source)

    def fork(self, parents: Ints, tokens: Ints, accepted: Ints | None = None) -> None:
        """Replaces the tips by their chosen children, and frees the branches that have none.

        `accepted` says which drafts the children are; they are then computed already.
        """
        childless = np.ones(self.tips, np.bool_)
        childless[parents] = False
        if childless.any():
            self._pool.free(np.setdiff1d(self._slots[childless], self._slots[~childless]))
        if accepted is None:
            slots: Ints = np.zeros(len(parents), np.int32)
        else:
            slots = self._draft_slots[accepted]
            self._draft_slots[accepted] = -1
            self._computed_depth += 1
        self._tokens = np.concatenate([self._tokens[parents], tokens[:, None]], axis=1)
        self._slots = np.concatenate([self._slots[parents], slots[:, None]], axis=1)
        if accepted is None:
            self._cut_drafts()
            self._settle()

    def release(self) -> None:
        """Frees every slot. The tree keeps its shape, so `grow` can compute it again."""
        self._cut_drafts()
        self._pool.free(np.unique(self._slots[:, : self._computed_depth]))
        self._pool.free(self._trunk_slots[self._lent :])
        self._pool.free(self._source_slots)
        self._pool.prefixes.release(self._prefix)
        self._prefix, self._lent = self._pool.prefixes.root, 0
        self._source_slots = self._trunk_slots = NOTHING
        self._computed_depth = 0

    def _grow_trunk(self, budget: int) -> list[Nodes]:
        start = len(self._trunk_slots)
        tokens = self._trunk[start : start + budget]
        if not len(tokens):
            return []
        slots = self._pool.allocate(len(tokens))
        self._trunk_slots = np.concatenate([self._trunk_slots, slots])
        # Others may use these in this very pass: each layer stores all keys before it reads any.
        if (count := min(len(tokens), self._shareable - start)) > 0:
            prefixes = self._pool.prefixes
            self._prefix = prefixes.add(self._prefix, tokens[:count], slots[:count], self._salt)
            self._lent += count
        return [Nodes.chain(tokens, slots, start)]

    def _grow_branches(self, budget: int, stride: int) -> list[Nodes]:
        nodes = []
        for column in range(self._computed_depth, self._slots.shape[1]):
            rows, node_of_row = self._column(column)
            if (budget := budget - len(rows)) < 0:
                break
            slots = self._pool.allocate(len(rows))
            self._slots[:, column] = slots[node_of_row]
            self._computed_depth += 1
            visible, depth = np.full(len(rows), len(self._trunk)), np.full(len(rows), column + 1)
            nodes.append(Nodes(self._tokens[rows, column], slots, visible, depth, rows * stride))
        return nodes

    def _column(self, column: int) -> tuple[Ints, Ints]:
        """A row for each distinct node at this depth, and each row's node."""
        if column == self._slots.shape[1] - 1:
            tips = np.arange(self.tips)
            return tips, tips
        # After a preemption, the slots that the nodes once held still tell them apart.
        _, rows, nodes = np.unique(self._slots[:, column], return_index=True, return_inverse=True)
        return rows, nodes

    def _grow_drafts(self, drafts: Drafts, paths: Ints) -> Nodes:
        slots = self._pool.allocate(len(drafts))
        self._draft_slots = slots.copy()
        depth, rows = self._slots.shape[1], self.tips + np.arange(len(drafts))
        paths[: self.tips, :depth] = self._slots
        for level in range(paths.shape[1] - depth):
            here = drafts.depths == level + 1
            paths[rows[here]] = paths[drafts.parents[here]]
            paths[rows[here], depth + level] = slots[here]
        visible = np.full(len(drafts), len(self._trunk))
        return Nodes(drafts.tokens, slots, visible, depth + drafts.depths, rows * paths.shape[1])

    def _cut_drafts(self) -> None:
        if len(self._draft_slots):
            self._pool.free(self._draft_slots[self._draft_slots >= 0])
            self._draft_slots = NOTHING

    def _settle(self) -> None:
        """Moves the nodes that every tip shares to the trunk, which attention reads only once."""
        count = 0
        while (
            count < self._computed_depth and (self._slots[:, count] == self._slots[0, count]).all()
        ):
            count += 1
        if count:
            self._trunk = np.concatenate([self._trunk, self._tokens[0, :count]])
            self._trunk_slots = np.concatenate([self._trunk_slots, self._slots[0, :count]])
            self._tokens, self._slots = self._tokens[:, count:], self._slots[:, count:]
            self._computed_depth -= count

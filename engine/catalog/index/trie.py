"""Token sequences as a trie in one flat array."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from ...arrays import NONE, Array, Bools, Ints, expand, offsets
from ...jit.decorators import compiled, compiled_without_gil, jit_helper
from ...jit.records import I16, I32, Record
from ..entries.ragged import Ragged
from .levels import Levels, find_levels


class TrieNode(Record):
    token: I32
    first_child: I32  # The children end where those of the next node begin.
    first_entry: I32  # the positions of the entries that end here or below; those here come first
    stop_entry: I32
    shortest: I16  # the fewest and the most tokens of those entries
    longest: I16


TRIE_NODE = TrieNode.dtype


@dataclass(frozen=True, eq=False)
class Trie:
    """Nodes are numbered level by level from the root, 0, so that a node's children are one run,
    sorted by token. An entry's *position* is its place when all are sorted by their tokens, so
    that the entries below a node are one run too.
    """

    nodes: Array
    order: Ints  # position to entry
    positions: Ints  # entry to position; NONE for one that has been deleted
    nested: int  # nodes at which one entry ends and another goes on
    most_shared: int  # the most entries that have the same tokens

    @staticmethod
    def build(entries: Ragged, between_levels: Callable[[], None] = lambda: None) -> "Trie":
        """Builds the trie of each entry's tokens. `between_levels` may raise to stop the work."""
        tokens, starts, lengths = entries.values, entries.bounds, entries.lengths.astype(np.int16)
        vocab = int(tokens.max()) + 1
        leaves = np.zeros(len(lengths), np.int64)  # where each entry has got to, within its level
        first_entries = np.zeros(len(lengths), np.int32)  # of the node where each entry ends
        going = np.arange(len(lengths))
        levels, count = [_level(np.array([NONE]), leaves, lengths)], 1
        levels[0]["stop_entry"] = len(lengths)
        for depth in range(lengths.max()):
            between_levels()
            steps = leaves * vocab + tokens[starts[going] + depth]
            keys, leaves, sizes = np.unique(steps, return_inverse=True, return_counts=True)
            level = _level(keys % vocab, leaves, lengths[going])
            _link(levels[-1], level, keys // vocab, sizes, count)
            first_entries[going] = level["first_entry"][leaves]
            longer = lengths[going] > depth + 1
            going, leaves, count = going[longer], leaves[longer], count + len(level)
            levels.append(level)
        levels.append(np.zeros(1, TRIE_NODE))  # only to end the last node's children
        levels[-1]["first_child"] = levels[-2]["first_child"] = count
        order = first_entries.argsort(kind="stable").astype(np.int32)
        positions = np.empty_like(order)
        positions[order] = np.arange(len(order))
        nodes = np.concatenate(levels)
        inner = nodes[np.flatnonzero(np.diff(nodes["first_child"]))]
        is_nested = nodes["first_entry"][inner["first_child"]] > inner["first_entry"]
        most_shared = int(np.bincount(first_entries).max())
        return Trie(nodes, order, positions, int(is_nested.sum()), most_shared)

    @property
    def longest(self) -> int:
        return int(self.nodes[0]["longest"])

    @property
    def is_nested(self) -> bool:
        return self.nested > 0

    @property
    def nbytes(self) -> int:
        return self.nodes.nbytes + self.order.nbytes + self.positions.nbytes

    @cached_property
    def levels(self) -> Levels:
        return find_levels(self.nodes)

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Returns (index into `nodes`, child) for every child."""
        first_child = self.nodes["first_child"]
        return expand(first_child[nodes], first_child[nodes + 1])

    def has_children(self, nodes: Ints) -> Bools:
        first_child: Ints = self.nodes["first_child"]
        return first_child[nodes + 1] > first_child[nodes]

    def follow(self, nodes: Ints, tokens: Ints, starts: Ints, stops: Ints) -> Ints:
        """Returns the node that each run of `tokens` leads to from one of `nodes`, or NONE."""
        return _follow(self.nodes, *(np.array(a, np.int64) for a in (nodes, tokens, starts, stops)))

    def find(self, sequences: Sequence[Sequence[int]]) -> Ints:
        """Returns each sequence's node, or NONE."""
        bounds = offsets(list(map(len, sequences)))
        tokens = np.fromiter(chain.from_iterable(sequences), np.int64, bounds[-1])
        return self.follow(np.zeros(len(sequences), np.int64), tokens, bounds[:-1], bounds[1:])

    def count_ending_at(self, nodes: Ints) -> Ints:
        starts, stops = _own_ranges(self.nodes, np.array(nodes, np.int64))
        return stops - starts

    def entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Returns (index into `nodes`, entry) for every entry that ends at one of `nodes`."""
        owners, positions = expand(*_own_ranges(self.nodes, np.array(nodes, np.int64)))
        return owners, self.order[positions]

    def tokens(self, positions: Ints) -> Ragged:
        """Returns the tokens of the entries at these positions."""
        return Ragged(*_spell(self.nodes, np.array(positions, np.int64)))

    def sequences(self, positions: Ints) -> list[list[int]]:
        """Like `tokens`, but as lists."""
        return self.tokens(positions).lists()

    def greatest_below(self, values: Ints) -> Ints:
        """Returns for each node the greatest value among its entries. `values` are by position."""
        greatest = np.zeros(len(self.nodes) - 1, np.int32)
        _find_greatest(self.nodes, values.astype(np.int32), greatest)
        return greatest


def _level(tokens: Ints, nodes: Ints, lengths: Ints) -> Array:
    """Makes the nodes at one depth. Entry `i` goes through `nodes[i]`, with `lengths[i]` tokens."""
    shortest, longest = np.full(len(tokens), lengths.max()), np.zeros(len(tokens), lengths.dtype)
    np.minimum.at(shortest, nodes, lengths)
    np.maximum.at(longest, nodes, lengths)
    level = np.zeros(len(tokens), TRIE_NODE)
    level["token"], level["shortest"], level["longest"] = tokens, shortest, longest
    return level


def _link(above: Array, level: Array, parents: Ints, sizes: Ints, first: int) -> None:
    """Hangs a level, whose first node has the number `first`, below the one above it."""
    bounds = offsets(np.bincount(parents, minlength=len(above)))
    above["first_child"] = first + bounds[:-1]
    # The entries of a parent's last child end where the parent's own do.
    before = offsets(sizes)
    in_later_siblings = before[bounds[parents + 1]] - before[1:]
    level["stop_entry"] = above["stop_entry"][parents] - in_later_siblings
    level["first_entry"] = level["stop_entry"] - sizes


@jit_helper
def child_for(trie: Array, node: int, token: int) -> int:
    # `count_below` on a view of the tokens would do the same, but more slowly.
    low, high = int(trie[node].first_child), int(trie[node + 1].first_child)
    while low < high:
        middle = (low + high) >> 1
        if trie[middle].token == token:
            return middle
        if trie[middle].token < token:
            low = middle + 1
        else:
            high = middle
    return NONE


@jit_helper
def has_children(trie: Array, node: int) -> bool:
    return bool(trie[node + 1].first_child > trie[node].first_child)


@jit_helper
def own_stop(trie: Array, node: int) -> int:
    """Returns the position after those of the entries that end at a node."""
    if has_children(trie, node):
        return int(trie[trie[node].first_child].first_entry)
    return int(trie[node].stop_entry)


@compiled
def _own_ranges(trie: Array, nodes: Ints) -> tuple[Ints, Ints]:
    """Returns the range of the entries that end at each node. That of NONE is empty."""
    starts, stops = np.zeros(len(nodes), np.int64), np.zeros(len(nodes), np.int64)
    for at, node in enumerate(nodes):
        if node != NONE:
            starts[at], stops[at] = trie[node].first_entry, own_stop(trie, node)
    return starts, stops


@compiled_without_gil
def _find_greatest(trie: Array, values: Ints, greatest: Ints) -> None:
    for node in range(len(greatest) - 1, -1, -1):  # Children come after their parent.
        for position in range(trie[node].first_entry, own_stop(trie, node)):
            greatest[node] = max(greatest[node], values[position])
        for child in range(trie[node].first_child, trie[node + 1].first_child):
            greatest[node] = max(greatest[node], greatest[child])


@compiled
def _spell(trie: Array, positions: Ints) -> tuple[Ints, Ints]:
    """Returns the bounds of each entry's tokens, and all the tokens end to end."""
    tokens, count = np.empty(len(positions) * trie[0].longest, np.int32), 0
    bounds = np.zeros(len(positions) + 1, np.int64)
    for at, position in enumerate(positions):
        low, high = int(trie[0].first_child), int(trie[1].first_child)
        while low < high and trie[low].first_entry <= position:  # Or it has ended.
            while high - low > 1:
                middle = (low + high) >> 1
                low, high = (
                    (middle, high) if trie[middle].first_entry <= position else (low, middle)
                )
            tokens[count] = trie[low].token
            count += 1
            low, high = int(trie[low].first_child), int(trie[low + 1].first_child)
        bounds[at + 1] = count
    return bounds, tokens[:count]


@compiled
def _follow(trie: Array, nodes: Ints, tokens: Ints, starts: Ints, stops: Ints) -> Ints:
    for row in range(len(nodes)):
        for place in range(starts[row], stops[row]):
            if nodes[row] != NONE:
                nodes[row] = child_for(trie, nodes[row], tokens[place])
    return nodes

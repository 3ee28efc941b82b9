"""Token sequences as a trie in one flat array."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np

from ..arrays import Array, Bools, Ints, expand, offsets
from ..compiled import I16, I32, NONE, Record, compiled, part


class TrieNode(Record):
    token: I32
    first_child: I32  # The children end where those of the next node begin.
    first_entry: I32  # the positions of the entries that end here or below; those here come first
    stop_entry: I32
    shortest: I16  # the fewest and the most tokens of those entries
    longest: I16


TRIE_NODE = TrieNode.dtype


class Trie:
    """Nodes are numbered level by level from the root, 0, so that a node's children are one run,
    sorted by token. An entry's *position* is its place when all are sorted by their tokens, so
    that the entries below a node are one run too.
    """

    def __init__(self, tokens: Ints, lengths: Ints, vocab: int) -> None:
        """`tokens` holds the entries end to end."""
        self.longest = int(lengths.max())
        starts, lengths = offsets(lengths)[:-1], lengths.astype(np.int16)
        leaves = np.zeros(len(lengths), np.int64)  # where each entry has got to, within its level
        first_entries = np.zeros(len(lengths), np.int32)  # of the node where each entry ends
        going = np.arange(len(lengths))
        levels, count = [_level(np.array([NONE]), leaves, lengths)], 1
        levels[0]["stop_entry"] = len(lengths)
        for depth in range(self.longest):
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
        self.nodes: Array = np.concatenate(levels)
        self.order = first_entries.argsort(kind="stable").astype(np.int32)  # position to entry
        self.positions = np.empty_like(self.order)  # entry to position
        self.positions[self.order] = np.arange(len(self.order))
        inner = np.flatnonzero(np.diff(self.nodes["first_child"]))
        self.is_nested = bool((self._own_stops(inner) > self.nodes["first_entry"][inner]).any())

    @property
    def nbytes(self) -> int:
        return self.nodes.nbytes + self.order.nbytes + self.positions.nbytes

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Every child, after the index of its parent in `nodes`."""
        first_child = self.nodes["first_child"]
        return expand(first_child[nodes], first_child[nodes + 1])

    def has_children(self, nodes: Ints) -> Bools:
        first_child: Ints = self.nodes["first_child"]
        return first_child[nodes + 1] > first_child[nodes]

    def follow(self, nodes: Ints, tokens: Ints, starts: Ints, stops: Ints) -> Ints:
        """Where each node's run of `tokens` leads from it, or -1."""
        return _follow(self.nodes, *(np.array(a, np.int64) for a in (nodes, tokens, starts, stops)))

    def find(self, sequences: Sequence[Sequence[int]]) -> Ints:
        """Each sequence's node, or -1."""
        bounds = offsets(list(map(len, sequences)))
        tokens = np.fromiter(chain.from_iterable(sequences), np.int64, bounds[-1])
        return self.follow(np.zeros(len(sequences), np.int64), tokens, bounds[:-1], bounds[1:])

    def ending_at(self, nodes: Ints) -> tuple[Ints, Ints]:
        """The position of every entry that ends at one of `nodes`, after that node's index."""
        starts = self.nodes["first_entry"][nodes]
        return expand(starts, np.where(nodes == NONE, starts, self._own_stops(nodes)))

    def entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        """The same, with each entry's number in place of its position."""
        owners, positions = self.ending_at(nodes)
        return owners, self.order[positions]

    def sequences(self, positions: Ints) -> list[list[int]]:
        """The tokens of the entries at these positions."""
        tokens = _spell(self.nodes, np.array(positions, np.int64))
        ends = np.flatnonzero(tokens == NONE).tolist()
        flat = tokens.tolist()
        return [flat[start + 1 : stop] for start, stop in pairwise([-1, *ends])]

    def greatest_below(self, values: Array) -> Array:
        """For each node, the greatest of `values`, which are by position, among its entries."""
        bounds = np.stack([self.nodes["first_entry"], self.nodes["stop_entry"]], axis=1)[:-1]
        # `reduceat` also reduces the stretches between the nodes' own, which are of no use.
        greatest: Array = np.maximum.reduceat(np.append(values, 0), bounds.ravel())[::2]
        return greatest

    def _own_stops(self, nodes: Ints) -> Ints:
        below = self.nodes["first_entry"][self.nodes["first_child"][nodes]]
        return np.where(self.has_children(nodes), below, self.nodes["stop_entry"][nodes])


def _level(tokens: Ints, nodes: Ints, lengths: Ints) -> Array:
    """The nodes at one depth. Entry `i` passes through `nodes[i]`, and has `lengths[i]` tokens."""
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


@part
def child_for(trie: Array, node: int, token: int) -> int:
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


@compiled
def _spell(trie: Array, positions: Ints) -> Ints:
    """Each entry's tokens, and a NONE after them."""
    tokens, count = np.empty(len(positions) * (trie[0].longest + 1), np.int32), 0
    for position in positions:
        low, high = int(trie[0].first_child), int(trie[1].first_child)
        while low < high and trie[low].first_entry <= position:  # Else it ends above these.
            while high - low > 1:
                middle = (low + high) >> 1
                low, high = (
                    (middle, high) if trie[middle].first_entry <= position else (low, middle)
                )
            tokens[count] = trie[low].token
            count += 1
            low, high = int(trie[low].first_child), int(trie[low + 1].first_child)
        tokens[count] = NONE
        count += 1
    return tokens[:count]


@compiled
def _follow(trie: Array, nodes: Ints, tokens: Ints, starts: Ints, stops: Ints) -> Ints:
    for row in range(len(nodes)):
        for place in range(starts[row], stops[row]):
            if nodes[row] != NONE:
                nodes[row] = child_for(trie, nodes[row], tokens[place])
    return nodes

"""Token sequences as a trie in flat arrays, searched for all beams at once."""

import numpy as np

from ..arrays import Bools, Ints, expand, offsets


class Trie:
    """Nodes are numbered level by level, so each node's children are one run (CSR).

    Node 0 is the root. `_keys[node]` is `parent * vocab + token`, which is thus sorted: one
    array gives a node's parent, its token, and the child for a token.
    """

    def __init__(self, tokens: Ints, lengths: Ints, vocab: int) -> None:
        """`tokens` holds the entries end to end."""
        self._vocab = vocab
        self.longest = int(lengths.max())
        starts = offsets(lengths)[:-1]
        self.leaves = np.zeros(len(lengths), np.int32)  # the node where each entry ends
        keys, weights, count = [np.array([-1])], [np.array([len(lengths)], np.int32)], 1
        lengths = lengths.astype(np.int16)
        spans = [_span(np.zeros_like(self.leaves), lengths)]
        for depth in range(self.longest):
            going = np.flatnonzero(lengths > depth)
            steps = self.leaves[going].astype(np.int64) * vocab + tokens[starts[going] + depth]
            level, nodes, sizes = np.unique(steps, return_inverse=True, return_counts=True)
            self.leaves[going] = count + nodes
            keys.append(level)
            weights.append(sizes.astype(np.int32))
            spans.append(_span(nodes, lengths[going]))
            count += len(level)
        self._keys = np.concatenate(keys)
        self.weights = np.concatenate(weights)  # how many entries end at or below each node
        self.spans = np.concatenate(spans, axis=1)  # [2, nodes]: their least and greatest length
        self._first_child = np.ones(count + 1, np.int32)
        self._first_child[1:] += np.bincount(self._keys[1:] // vocab, minlength=count).cumsum()
        self._entries = self.leaves.argsort(kind="stable").astype(np.int32)
        self._entry_nodes = self.leaves[self._entries]
        self.is_nested = bool(self.has_children(self.leaves).any())

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in vars(self).values() if isinstance(value, np.ndarray))

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Every child, after the index of its parent in `nodes`."""
        return expand(self._first_child[nodes], self._first_child[nodes + 1])

    def has_children(self, nodes: Ints) -> Bools:
        return self._first_child[nodes + 1] > self._first_child[nodes]

    def tokens(self, nodes: Ints) -> Ints:
        return self._keys[nodes] % self._vocab  # type: ignore[no-any-return]

    def step(self, nodes: Ints, tokens: Ints) -> Ints:
        """Each node's child for its token, or -1."""
        wanted = nodes.astype(np.int64) * self._vocab + tokens
        found = np.minimum(self._keys.searchsorted(wanted), len(self._keys) - 1)
        return np.where((self._keys[found] == wanted) & (nodes >= 0), found, -1)

    def find(self, sequences: list[list[int]]) -> Ints:
        """Each sequence's node, or -1."""
        nodes = np.zeros(len(sequences), np.int64)
        for depth in range(min(max(map(len, sequences), default=0), self.longest + 1)):
            going = [number for number, tokens in enumerate(sequences) if len(tokens) > depth]
            nodes[going] = self.step(nodes[going], np.array([sequences[n][depth] for n in going]))
        return nodes

    def entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Every entry that ends at one of `nodes`, after the index of that node."""
        nodes = nodes.astype(np.int32)  # Else NumPy would widen the whole array to search it.
        starts = self._entry_nodes.searchsorted(nodes, "left")
        owners, places = expand(starts, self._entry_nodes.searchsorted(nodes, "right"))
        return owners, self._entries[places]

    def paths(self, entries: Ints) -> Ints:
        """The nodes on the way to each entry, repeated for each entry that they lead to."""
        levels = [self.leaves[entries].astype(np.int64)]
        while len(inner := levels[-1][levels[-1] > 0]):
            levels.append(self._keys[inner] // self._vocab)
        return np.concatenate(levels)


def _span(nodes: Ints, lengths: Ints) -> Ints:
    """[2, nodes]: the least and the greatest of each node's `lengths`."""
    span = np.empty((2, nodes.max() + 1), lengths.dtype)
    span[0], span[1] = lengths.max(), 0
    np.minimum.at(span[0], nodes, lengths)
    np.maximum.at(span[1], nodes, lengths)
    return span

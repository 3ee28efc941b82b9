"""A catalog as one request sees it: the trie, less the entries that the request rules out.

An entry is *open* if the request may return it, and a node is if some entry below it is.
"""

from typing import get_args

import numpy as np

from ...arrays import NONE, Array, Bools, Ints
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.records import I8, Flag, Record, Ref, Struct
from ...jit.sorting import count_below
from ...results import SoftmaxOver
from ..index.bitmap import WORD, members_before
from ..index.levels import Levels
from ..index.trie import TRIE_NODE, Trie, has_children, own_stop

OVER_VOCABULARY, OVER_LEVEL, OVER_CATALOG = range(3)  # in the order of `SoftmaxOver`


class CatalogState(Record):
    trie: Ref  # empty without a catalog
    passing: Ref  # the bitmap of the entries that pass a filter; empty without one
    listed: Ref  # int32 positions, sorted and distinct, of entries that pass
    lists_open: Flag  # The listed entries are the only open ones. Otherwise they are closed.
    scores_end: Flag  # An end follows each entry.
    begins_late: Flag  # It follows a marker: masks say what is legal, and Python walks the trie.
    softmax_over: I8
    levels: Ref  # the two arrays of `Levels`, under OVER_LEVEL
    level_tokens: Ref


class TrieView:
    """Holds a `CatalogState`, and lets Python ask about many nodes at once."""

    def __init__(
        self,
        trie: Trie,
        passing: Array,
        listed: Ints,
        lists_open: bool,
        scores_end: bool,
        softmax_over: SoftmaxOver = "vocabulary",
        levels: Levels | None = None,
    ) -> None:
        self.trie, self.scores_end = trie, scores_end
        self.has_support = softmax_over != "vocabulary"  # as in `search/support.py`
        self.state = Struct(
            CatalogState, trie=trie.nodes, lists_open=lists_open, scores_end=scores_end
        )
        if len(passing) or len(listed):
            self.state.set(passing=passing, listed=listed)
        if self.has_support:
            self.state.set(softmax_over=get_args(SoftmaxOver).index(softmax_over))
        if levels:
            self.state.set(levels=levels.records, level_tokens=levels.tokens)

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Returns (index into `nodes`, child) for every open child."""
        owners, children = self.trie.children(nodes)
        found = self.trie.nodes[children]
        is_open = self.count_open(found["first_entry"], found["stop_entry"]) > 0
        return owners[is_open], children[is_open]

    def entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Returns (index into `nodes`, entry) for every open entry that ends at one of `nodes`."""
        owners, positions = _open_entries(self.state.array, np.array(nodes, np.int64))
        return owners, self.trie.order[positions]

    def is_entry(self, nodes: Ints) -> Bools:
        return np.bincount(self.entries(nodes)[0], minlength=len(nodes)) > 0

    def count_open(self, starts: Ints, stops: Ints) -> Ints:
        """Counts the open entries in each range of positions."""
        return _count_each(self.state.array, np.array([starts, stops], np.int64))


@compiled
def _count_each(catalogs: Array, ranges: Ints) -> Ints:
    counts = np.empty(ranges.shape[1], np.int64)
    for at in range(len(counts)):
        counts[at] = count_open(catalogs[0], ranges[0, at], ranges[1, at])
    return counts


@compiled
def _open_entries(catalogs: Array, nodes: Ints) -> tuple[Ints, Ints]:
    catalog, count = catalogs[0], 0
    trie = view(catalog.trie, TRIE_NODE)
    for node in nodes:
        if node != NONE:
            count += count_open(catalog, trie[node].first_entry, own_stop(trie, node))
    owners, positions, count = np.empty(count, np.int64), np.empty(count, np.int64), 0
    for at, node in enumerate(nodes):
        if node != NONE:
            for position in range(trie[node].first_entry, own_stop(trie, node)):
                if count_open(catalog, position, position + 1):
                    owners[count], positions[count] = at, position
                    count += 1
    return owners, positions


@jit_helper
def has_catalog(catalog: CatalogState) -> bool:
    """Returns whether there is a trie for the step to walk."""
    return len(view(catalog.trie, TRIE_NODE)) > 0 and not catalog.begins_late


@jit_helper
def count_open(catalog: CatalogState, start: int, stop: int) -> int:
    """Counts the open entries in a range of positions."""
    listed, passing = view(catalog.listed, np.int32), view(catalog.passing, WORD)
    count = count_below(listed, stop) - count_below(listed, start)
    if catalog.lists_open:
        return count
    if len(passing):
        return members_before(passing, stop) - members_before(passing, start) - count
    return stop - start - count


@jit_helper
def next_open(catalog: CatalogState, start: int, stop: int) -> int:
    """Returns the first open position in a range, or `stop`."""
    size = 1
    while start < stop:  # The stride grows over closed entries, and shrinks near an open one.
        if not count_open(catalog, start, min(start + size, stop)):
            start, size = start + size, 2 * size
        elif size == 1:
            return start
        else:
            size = max(1, size // 4)
    return stop


@jit_helper
def is_open(catalog: CatalogState, number: int) -> bool:
    node = view(catalog.trie, TRIE_NODE)[number]
    size = node.stop_entry - node.first_entry
    only_excludes = not (catalog.lists_open or len(view(catalog.passing, WORD)))
    if only_excludes and size > len(view(catalog.listed, np.int32)):
        return True
    return count_open(catalog, node.first_entry, node.stop_entry) > 0


@jit_helper
def is_entry(catalog: CatalogState, number: int) -> bool:
    """Returns whether an open entry ends at a node."""
    trie = view(catalog.trie, TRIE_NODE)
    return count_open(catalog, trie[number].first_entry, own_stop(trie, number)) > 0


@jit_helper
def certain_leaf(catalog: CatalogState, number: int) -> int:
    """Under OVER_CATALOG an only child has the probability 1. Returns the leaf that a node leads
    to by only children, with no end to score, or else the node itself.
    """
    trie, leaf = view(catalog.trie, TRIE_NODE), number
    if catalog.softmax_over != OVER_CATALOG or catalog.scores_end:
        return number
    while trie[leaf + 1].first_child - trie[leaf].first_child == 1:
        leaf = trie[leaf].first_child
    is_alone = trie[leaf].first_entry == trie[number].first_entry  # No entry ends on the way.
    return leaf if is_alone and not has_children(trie, leaf) else number

"""A catalog as one request sees it: the trie, less the entries that the request rules out."""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array, Bools, Ints
from ...jit.decorators import jit_helper
from ...jit.pointers import view
from ...jit.sorting import count_below
from ...state import CatalogState, State
from ..index.bitmap import WORD, count_members, members_before
from ..index.trie import TRIE_NODE, Trie, own_stop


@dataclass(frozen=True)
class TrieView:
    """An entry is *open* if the request may return it, and a node if some entry below it is."""

    trie: Trie
    passing: Array  # the bitmap of the entries that pass a filter; empty without one
    listed: Ints  # int32 positions, sorted and distinct, of entries that pass
    lists_open: bool  # whether the listed entries are the only open ones, or the closed ones
    scores_end: bool  # whether an end token follows the entry

    def attach(self, state: State) -> None:
        """From then on the step walks the trie itself, with the functions below."""
        state.refer(trie=self.trie.nodes, passing=self.passing, listed=self.listed)
        state.set(lists_open=self.lists_open, scores_end=self.scores_end)

    def children(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Every open child, after the index of its parent in `nodes`."""
        owners, children = self.trie.children(nodes)
        found = self.trie.nodes[children]
        is_open = self._any_open(found["first_entry"], found["stop_entry"])
        return owners[is_open], children[is_open]

    def entries(self, nodes: Ints) -> tuple[Ints, Ints]:
        """Every open entry that ends at one of `nodes`, after the index of that node."""
        owners, positions = self.trie.ending_at(nodes)
        is_open = self._any_open(positions, positions + 1)
        return owners[is_open], self.trie.order[positions[is_open]]

    def is_entry(self, nodes: Ints) -> Bools:
        return np.bincount(self.entries(nodes)[0], minlength=len(nodes)) > 0

    def _any_open(self, starts: Ints, stops: Ints) -> Bools:
        listed = self.listed.searchsorted(stops) - self.listed.searchsorted(starts)
        if self.lists_open:
            return listed > 0
        passing = self.passing
        return listed < (count_members(passing, starts, stops) if len(passing) else stops - starts)


@jit_helper
def has_catalog(request: CatalogState) -> bool:
    """Whether the step walks one."""
    return len(view(request.trie, TRIE_NODE)) > 0 and not request.trie_begins_late


@jit_helper
def count_open(request: CatalogState, start: int, stop: int) -> int:
    """Of the entries at these positions."""
    listed, passing = view(request.listed, np.int32), view(request.passing, WORD)
    count = count_below(listed, stop) - count_below(listed, start)
    if request.lists_open:
        return count
    if len(passing):
        return members_before(passing, stop) - members_before(passing, start) - count
    return stop - start - count


@jit_helper
def is_open(request: CatalogState, number: int) -> bool:
    node = view(request.trie, TRIE_NODE)[number]
    size = node.stop_entry - node.first_entry
    only_excludes = not (request.lists_open or len(view(request.passing, WORD)))
    if only_excludes and size > len(view(request.listed, np.int32)):
        return True
    return count_open(request, node.first_entry, node.stop_entry) > 0


@jit_helper
def has_children(request: CatalogState, number: int) -> bool:
    trie = view(request.trie, TRIE_NODE)
    return bool(trie[number + 1].first_child > trie[number].first_child)


@jit_helper
def is_entry(request: CatalogState, number: int) -> bool:
    """Whether an open entry ends at a node."""
    trie = view(request.trie, TRIE_NODE)
    return count_open(request, trie[number].first_entry, own_stop(trie, number)) > 0

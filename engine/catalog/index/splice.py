"""Removes entries from a trie and adds others, without rebuilding it.

The changes form a small trie of their own. Only the nodes on its paths are worked out anew; the
runs between them are copied, with their numbers shifted. The result is exactly what a build would
give, so a search costs the same after any number of patches.
"""

from dataclasses import replace

import numpy as np

from ...arrays import NONE, Array, Ints, offsets
from ...jit.decorators import compiled_without_gil, jit_helper
from ...jit.records import I16, I32, Flag, Record
from ...jit.sorting import count_below
from ..entries.ragged import Ragged
from .trie import TRIE_NODE, Trie, own_stop


class Site(Record):
    """Where a node of the changes' trie lies in the old one."""

    exists: Flag
    node: I32  # the old node; if there is none, the one before which it belongs
    position: I32  # the old position at which its entries begin
    depth: I16
    size: I32  # how many entries end at or below it after the changes
    number: I32  # its node number in the new trie, unless its size is 0


SITE = Site.dtype


def splice(trie: Trie, removed: Ints, added: Ints, tokens: Ragged, entry_count: int) -> Trie:
    """Returns `trie` without the entries `removed` and with the entries `added`.

    Both hold entry numbers below `entry_count`, and `tokens` are the tokens of `added`. An entry
    may be in both. At least one entry must be left.
    """
    by_number = added.argsort()  # Entries with the same tokens are ordered by number.
    added, tokens = added[by_number], tokens.take(by_number)
    gaps = np.sort(trie.positions[removed])
    old_tokens = trie.tokens(gaps)
    is_same = np.array_equal(np.sort(removed), added) and tokens.equals(
        old_tokens.take(trie.order[gaps].argsort())
    )
    if is_same and entry_count == len(trie.positions):
        return trie
    if is_same:
        unused = np.full(entry_count - len(trie.positions), NONE, np.int32)
        return replace(trie, positions=np.concatenate([trie.positions, unused]))

    changes = Trie.build(Ragged.join([old_tokens, tokens]))
    # By position among the changes: the entry that is added, or NONE for one that is removed.
    entries = np.concatenate([np.full(len(gaps), NONE), added]).astype(np.int32)[changes.order]
    is_added = entries != NONE
    growth = offsets(np.where(is_added, 1, -1))
    sites, places = np.zeros(len(changes.nodes) - 1, SITE), np.empty(len(entries), np.int32)
    _locate(trie.nodes, trie.order, changes.nodes, entries, growth, sites, places)

    order = np.empty(len(trie.order) + growth[-1], np.int32)
    positions, moved = np.full(entry_count, NONE, np.int32), np.empty_like(trie.order)
    _merge_entries(trie.order, gaps, entries[is_added], places[is_added], order, positions, moved)
    count = len(trie.nodes) + np.count_nonzero(sites["size"]) - np.count_nonzero(sites["exists"])
    nodes = np.empty(count, TRIE_NODE)
    _merge_nodes(trie.nodes, moved, changes.nodes, growth, sites, nodes)
    _find_lengths(sites, nodes)
    return _recount(trie, replace(trie, nodes=nodes, order=order, positions=positions), sites)


def _recount(old: Trie, new: Trie, sites: Array) -> Trie:
    """Returns `new` with `nested` and `most_shared` updated. Only changed nodes can alter them."""

    def count(trie: Trie, nodes: Ints) -> tuple[int, int]:
        ending = trie.count_ending_at(nodes)
        return int(np.count_nonzero(ending[trie.has_children(nodes)])), int(ending.max())

    nested_before, shared_before = count(old, sites["node"][sites["exists"]])
    nested, shared = count(new, sites["number"][sites["size"] > 0])
    most_shared = max(old.most_shared, shared)
    if shared_before == most_shared > max(shared, 1):  # The maximum may have dropped.
        most_shared = count(new, np.arange(len(new.nodes) - 1))[1]
    return replace(new, nested=old.nested - nested_before + nested, most_shared=most_shared)


@compiled_without_gil
def _locate(
    old: Array, order: Ints, changes: Array, entries: Ints, growth: Ints, sites: Array, places: Ints
) -> None:
    """Fills in `sites`, and `places`: the old position before which each added entry belongs."""
    sites[0].exists = True
    for number in range(len(sites)):
        site, change = sites[number], changes[number]
        start = stop = ending = int(site.position)
        child = last_child = int(old[site.node].first_child)
        if site.exists:
            stop, ending = old[site.node].stop_entry, own_stop(old, site.node)
            last_child = old[site.node + 1].first_child
        site.size = stop - start + growth[change.stop_entry] - growth[change.first_entry]
        for at in range(change.first_entry, own_stop(changes, number)):
            places[at] = start + count_below(order[start:ending], entries[at])
        for at in range(change.first_child, changes[number + 1].first_child):
            while child < last_child and old[child].token < changes[at].token:
                child += 1
            sites[at].exists = child < last_child and old[child].token == changes[at].token
            sites[at].position = old[child].first_entry if child < last_child else stop
            sites[at].node, sites[at].depth = child, site.depth + 1


@compiled_without_gil
def _merge_entries(
    old: Ints, gaps: Ints, added: Ints, places: Ints, order: Ints, positions: Ints, moved: Ints
) -> None:
    """Fills in the new `order` and `positions`, and where each old position has `moved`."""
    count = next_added = next_gap = 0
    for position in range(len(old) + 1):
        while next_added < len(added) and places[next_added] == position:
            order[count] = added[next_added]
            count, next_added = count + 1, next_added + 1
        if next_gap < len(gaps) and gaps[next_gap] == position:
            next_gap += 1
        elif position < len(old):
            order[count], moved[position] = old[position], count
            count += 1
    for position in range(count):
        positions[order[position]] = position


@compiled_without_gil
def _merge_nodes(
    old: Array, moved: Ints, changes: Array, growth: Ints, sites: Array, new: Array
) -> None:
    """Fills in `new`, except for `shortest` and `longest` in the nodes that changed."""
    done, count, first_child = 0, 0, 1
    for number in range(len(sites) + 1):
        stop = int(sites[number].node) if number < len(sites) else len(old) - 1
        shift = first_child - old[done].first_child
        _copy_nodes(old[done:stop], moved, shift, new[count:])
        count, first_child, done = count + stop - done, old[stop].first_child + shift, stop
        node = new[count]
        node.first_child = first_child
        if number == len(sites):  # the sentinel, which only ends the last node's children
            node.token = node.first_entry = node.stop_entry = node.shortest = node.longest = 0
            break
        site, change = sites[number], changes[number]
        if site.exists:
            first_child += old[done + 1].first_child - old[done].first_child
            done += 1
        for child in sites[change.first_child : changes[number + 1].first_child]:
            first_child += int(child.size > 0) - int(child.exists)
        if site.size:
            node.token, node.first_entry = change.token, site.position + growth[change.first_entry]
            node.stop_entry, site.number = node.first_entry + site.size, count
            count += 1


@jit_helper
def _copy_nodes(old: Array, moved: Ints, shift: int, new: Array) -> None:
    for at in range(len(old)):
        source, target = old[at], new[at]
        target.token, target.first_child = source.token, source.first_child + shift
        target.first_entry = moved[source.first_entry]
        target.stop_entry = target.first_entry + source.stop_entry - source.first_entry
        target.shortest, target.longest = source.shortest, source.longest


@compiled_without_gil
def _find_lengths(sites: Array, new: Array) -> None:
    """Sets `shortest` and `longest` in the nodes that changed, deepest first."""
    for site in sites[::-1]:
        if not site.size:
            continue
        node = new[site.number]
        ends_here = own_stop(new, site.number) > node.first_entry
        node.shortest = site.depth if ends_here else new[node.first_child].shortest
        node.longest = site.depth
        for child in new[node.first_child : new[site.number + 1].first_child]:
            node.shortest = min(node.shortest, child.shortest)
            node.longest = max(node.longest, child.longest)

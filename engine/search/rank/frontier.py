"""What a ranking knows of its catalog: a cut through the trie, as an array of cells.

A cell is either entries that have been scored, or a prefix that has not been continued. Sums only
fall, so a prefix's sum bounds every entry below it.
"""

import math

import numpy as np

from ...arrays import NONE, Array, Floats, Ints
from ...cache.tree import add_early_tip, let_go
from ...catalog.index.trie import TRIE_NODE, child_for, own_stop
from ...catalog.query.walk import count_open, is_entry, is_open
from ...jit.decorators import compiled, jit_helper
from ...jit.pointers import view
from ...jit.records import F64, I8, I32, Flag, Record
from ...jit.sorting import contains
from ...state import BEAM, Forest, RequestState

STAYS, IS_DROPPED, IS_CONTINUED = range(3)


class Cell(Record):
    trie_node: I32
    first_entry: I32  # the positions that it stands for
    stop_entry: I32
    depth: I32
    sum: F64  # of a scored cell, with its end
    parent: I32  # the node that a prefix would hang from, and of which it is a user; else NONE
    end_token: I32  # the likeliest, of a scored cell that ends in one
    is_new: Flag  # whether the last pass found it
    adds_mass: Flag  # It does not if a shorter entry, with no end to set it apart, begins it.
    boost: F64  # at least that of any of its entries
    hope: F64  # the best score that it could still be part of
    fate: I8


CELL = Cell.dtype


@jit_helper
def log_add(first: float, second: float) -> float:
    high, low = max(first, second), min(first, second)
    return high if low == -np.inf else high + math.log1p(math.exp(low - high))


@compiled
def read_pass(
    forest: Forest, request_index: int, cells: Array, bounds: Ints, tokens: Ints, values: Floats
) -> Array:
    """`cells`, and after them those that this pass has found. The tips are let go.

    `tokens` are those that may follow each tip, with the tips' `bounds`, and `values` their
    log-probabilities. A tip's children come in order, and its end tokens after them.
    """
    request = forest.requests[request_index]
    found, count = np.empty(len(cells) + 2 * len(tokens), CELL), len(cells)
    for at in range(count):
        found[at] = cells[at]
        found[at].is_new = False
    tips = view(request.beams, BEAM)[: request.beam_count]
    for at in range(len(tips)):  # Parents come first, so each tip has its sum by its turn.
        own = slice(bounds[at], bounds[at + 1])
        count = _read_tip(forest, request, tips[at].node, tokens[own], values[own], found, count)
    for tip in tips:
        let_go(forest, request, tip.node)
    request.beam_count, request.has_rows = 0, False
    request.length += 1
    return found[:count]


@jit_helper
def _read_tip(
    forest: Forest,
    request: RequestState,
    number: int,
    tokens: Ints,
    values: Floats,
    cells: Array,
    count: int,
) -> int:
    trie, node = view(request.trie, TRIE_NODE), forest.nodes[number]
    adds_mass = request.scores_end or not _passes_an_entry(forest, request, number)
    ending, best, end_token, early = -np.inf, -np.inf, NONE, int(node.first_child)
    for at in range(len(tokens) - 1, -1, -1):  # backwards, as the early children are linked
        token, total = tokens[at], node.sum + min(values[at], 0.0)
        if not (values[at] > -np.inf and total > -np.inf):  # impossible, or NaN
            continue
        if request.scores_end and contains(view(request.end_tokens, np.int32), token):
            ending = log_add(ending, total)
            best, end_token = (total, int(token)) if total >= best else (best, end_token)
            continue
        child = child_for(trie, node.trie_node, token)
        start, is_whole = int(trie[child].first_entry), False
        if not request.scores_end:
            is_whole, start = is_entry(request, child), own_stop(trie, child)
        if is_whole:
            _fill(cells[count], child, trie[child].first_entry, start, node.depth + 1, total)
            cells[count].adds_mass = adds_mass
            count += 1
        while early != NONE and forest.nodes[early].token > token:
            early = forest.nodes[early].sibling
        if early != NONE and forest.nodes[early].token == token:
            forest.nodes[early].sum = total
        elif needs_row(request, child):
            _fill(cells[count], child, start, trie[child].stop_entry, node.depth + 1, total)
            cells[count].parent, cells[count].adds_mass = number, adds_mass and not is_whole
            node.users += 1
            count += 1
    if end_token != NONE:
        start, stop = trie[node.trie_node].first_entry, own_stop(trie, node.trie_node)
        _fill(cells[count], node.trie_node, start, stop, node.depth, ending)
        cells[count].end_token = end_token
        count += 1
    return count


@jit_helper
def _fill(cell: Cell, trie_node: int, start: int, stop: int, depth: int, total: float) -> None:
    cell.trie_node, cell.first_entry, cell.stop_entry = trie_node, start, stop
    cell.depth, cell.sum = depth, total
    cell.parent = cell.end_token = NONE
    cell.is_new = cell.adds_mass = True


@jit_helper
def _passes_an_entry(forest: Forest, request: RequestState, number: int) -> bool:
    while forest.nodes[number].depth:
        if is_entry(request, forest.nodes[number].trie_node):
            return True
        number = forest.nodes[number].parent
    return False


@jit_helper
def needs_row(request: RequestState, trie_node: int) -> bool:
    """Whether some open entry's score depends on the logits after this node."""
    if request.scores_end:
        return is_open(request, trie_node)
    trie = view(request.trie, TRIE_NODE)
    return count_open(request, own_stop(trie, trie_node), trie[trie_node].stop_entry) > 0


@compiled
def move_on(
    forest: Forest, request_index: int, cells: Array, order: Ints, most_tips: int, whole: bool
) -> None:
    """Lets go of the cells that are dropped, and continues those of `order` until there are
    `most_tips` tips. Each takes along all that lies below it if `whole`, else what it forces.

    Before the first pass, when there are no cells, it is the root that takes nodes along.
    """
    request = forest.requests[request_index]
    for cell in cells:
        if cell.fate == IS_DROPPED:
            let_go(forest, request, cell.parent)
    if not request.length:
        _descend(forest, request, request.first_node, most_tips, whole)
    for at in order:
        cell = cells[at]
        if request.beam_count >= most_tips:
            break
        number = _add_tip(forest, request, cell.parent, cell.trie_node)
        forest.nodes[number].sum, cell.fate = cell.sum, IS_CONTINUED
        let_go(forest, request, cell.parent)
        _descend(forest, request, number, most_tips, whole)


@jit_helper
def _descend(forest: Forest, request: RequestState, top: int, most_tips: int, whole: bool) -> None:
    """Adds tips below `top` depth first, so that a small cache is never full of beginnings."""
    trie, number = view(request.trie, TRIE_NODE), top
    child = int(trie[forest.nodes[top].trie_node].first_child)
    while request.beam_count < most_tips:
        node = forest.nodes[number]
        if child == trie[node.trie_node + 1].first_child:
            if number == top or not whole:
                return
            number, child = node.parent, node.trie_node + 1
        elif not needs_row(request, child):
            child += 1
        elif whole or _open_below(request, child) == _open_below(request, node.trie_node):
            number = _add_tip(forest, request, number, child)
            child = trie[child].first_child
        else:
            return


@jit_helper
def _open_below(request: RequestState, trie_node: int) -> int:
    node = view(request.trie, TRIE_NODE)[trie_node]
    return count_open(request, node.first_entry, node.stop_entry)


@jit_helper
def _add_tip(forest: Forest, request: RequestState, parent: int, trie_node: int) -> int:
    number = add_early_tip(forest, request, parent, view(request.trie, TRIE_NODE)[trie_node].token)
    # It gets its sum from its parent's row, unless that row rules it out.
    forest.nodes[number].trie_node, forest.nodes[number].sum = trie_node, -np.inf
    view(request.beams, BEAM)[request.beam_count].node = number
    request.beam_count += 1
    return number


@compiled
def measure(requests: Array, most_rows: int) -> tuple[int, int]:
    """The open entries of `requests[0]`, and the rows that it takes to score them all. Rows are
    counted only until there are more than `most_rows`.
    """
    request = requests[0]
    trie, queue = view(request.trie, TRIE_NODE), np.empty(most_rows + 1, np.int32)
    queue[0], done, rows = 0, 0, 1
    while done < rows <= most_rows:
        for child in range(trie[queue[done]].first_child, trie[queue[done] + 1].first_child):
            if rows <= most_rows and needs_row(request, child):
                queue[rows] = child
                rows += 1
        done += 1
    return _open_below(request, 0), rows

"""An entry may end with any end token or, under `end: "boundary"`, wherever a phrase closes.

After a whole entry, the probability of all those tokens is moved to the likeliest end token. From
there on the search treats it as any other end, and the row still adds up to 1.
"""

import math

import numpy as np
from torch import Tensor

from ..arrays import NONE, Array, Bools, Ints
from ..catalog.index.trie import TRIE_NODE, child_for
from ..catalog.query.walk import is_entry
from ..jit.decorators import compiled
from ..jit.pointers import join_arrays, view
from ..jit.sorting import contains
from ..kernels.transfer import upload
from ..state import Forest


def ending_tokens(forest: Forest, request_indices: Ints) -> Ints | None:
    """Returns the end tokens and closers of the requests that sum their ends, if any does."""
    rules = forest.requests["output"]
    if not len(summing := request_indices[rules["sums_ends"][request_indices]]):
        return None
    closers = rules["closers"][summing]
    # Requests whose outputs start alike share one long array of closers, which is read once.
    distinct = closers[np.unique(closers[:, 0], return_index=True)[1]]
    _, tokens = join_arrays(np.concatenate([distinct, rules["end_tokens"][summing]]))
    return np.unique(tokens).astype(np.int64)


class Boundaries:
    """Finds those of a table's rows that stand after a whole entry, and sums their ends."""

    def __init__(self, forest: Forest, rows: Array, columns: Ints) -> None:
        """`columns` are all the tokens that may end an entry in these rows."""
        self._columns = columns
        self._rows, self._ends, self._closes = find_boundaries(forest, rows, columns)

    def fold(self, values: Tensor, first_row: int = 0) -> None:
        """Sums the ends in place. `values` are logits or log-probabilities from `first_row` on."""
        here = slice(*self._rows.searchsorted([first_row, first_row + len(values)]))
        arrays = [self._rows[here] - first_row, self._ends[here], self._closes[here]]
        rows, ends, closes, columns = upload([*arrays, self._columns], values.device)
        block = values[rows[:, None], columns]
        likeliest = block.nan_to_num().masked_fill_(~ends, -math.inf).argmax(1)
        values[rows[:, None], columns] = block.masked_fill(closes, -math.inf)
        values[rows, columns[likeliest]] = block.masked_fill_(~closes, -math.inf).logsumexp(1)


@compiled
def find_boundaries(forest: Forest, rows: Array, columns: Ints) -> tuple[Ints, Bools, Bools]:
    """Returns the rows after an entry, and for each which columns are end tokens or end it."""
    found, count = np.empty(len(rows), np.int64), 0
    for at in range(len(rows)):
        request = forest.requests[rows[at].request_index]
        node = forest.nodes[rows[at].node].trie_node
        if request.output.sums_ends and node != NONE and is_entry(request.catalog, node):
            found[count] = at
            count += 1
    ends = np.empty((count, len(columns)), np.bool_)
    closes = np.empty((count, len(columns)), np.bool_)
    is_end, is_closer = np.empty(len(columns), np.bool_), np.empty(len(columns), np.bool_)
    request_index = NONE
    for at in range(count):
        row = rows[found[at]]
        request, node = forest.requests[row.request_index], forest.nodes[row.node].trie_node
        if row.request_index != request_index:  # A request's rows stand together, and share these.
            request_index = row.request_index
            for column, token in enumerate(columns):
                is_end[column] = contains(view(request.output.end_tokens, np.int32), token)
                is_closer[column] = contains(view(request.output.closers, np.int32), token)
        trie = view(request.catalog.trie, TRIE_NODE)
        for column, token in enumerate(columns):
            ends[at, column] = is_end[column]
            closes[at, column] = is_end[column] or (
                is_closer[column] and child_for(trie, node, token) == NONE
            )
    return found[:count], ends, closes

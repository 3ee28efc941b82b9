"""A table cut into pieces whose logits fit in memory at once."""

import numpy as np

from ..arrays import Array, Ints
from ..jit.decorators import compiled, jit_helper
from ..state import SPARSE, SPARSE_ALL_LEGAL, RequestState


@compiled
def cut_into_pieces(
    requests: Array, row_bounds: Ints, rows: Array, groups: Array, most: int
) -> tuple[Ints, Ints, Ints, Ints]:
    """Cuts the rows into pieces of at most `most`. A *run* is a group's part in one. Returns:

    - for each piece, its stop row and stop run, whether its logits are consecutive rows, and
      whether its rows are sparse;
    - each run's first row, and then the number of rows;
    - each run's count of candidates;
    - each group's first run, and then the number of runs.
    """
    pieces, run_rows = np.empty((len(rows), 4), np.int64), np.empty(len(rows) + 1, np.int64)
    run_counts, run_bounds = np.empty(len(rows), np.int64), np.empty(len(groups) + 1, np.int64)
    start = count = runs = at = 0
    while start < len(rows):
        stop, is_sparse = start, _is_sparse(requests[rows[start].request_index])
        while stop < len(rows):
            request, end = requests[rows[stop].request_index], row_bounds[at + 1]
            # Sparse rows go apart from the others, so that the head can skip most of their logits.
            if stop > start and (end - start > most or _is_sparse(request) != is_sparse):
                break
            if end - start > most and not request.hooks.keeps_rows_together:
                stop = start + most  # Only a request that exceeds a whole piece is split.
                break
            stop, at = end, at + 1

        are_consecutive = True
        for row in range(start, stop):
            group = rows[row].group
            are_consecutive &= rows[row].logits == rows[start].logits + row - start
            if row == groups[group].first_row:
                run_bounds[group] = runs
            if row == start or row == groups[group].first_row:
                run_rows[runs], run_counts[runs] = row, groups[group].count
                runs += 1
        pieces[count, 0], pieces[count, 1] = stop, runs
        pieces[count, 2], pieces[count, 3] = are_consecutive, is_sparse
        start, count = stop, count + 1
    run_rows[runs], run_bounds[len(groups)] = len(rows), runs
    return pieces[:count], run_rows[: runs + 1], run_counts[:runs], run_bounds


@jit_helper
def _is_sparse(request: RequestState) -> bool:
    return request.sampling.treatment in (SPARSE_ALL_LEGAL, SPARSE)

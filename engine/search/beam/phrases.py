"""What required phrases add to a step. The tokens that make progress toward a phrase are seldom
among the likeliest, so they are probed for, and join the candidates whatever their rank. The
tokens of `coverage.py` join them in the same way.
"""

import numpy as np

from ...arrays import Array, Bools, Ints, expand
from ..candidates import CANDIDATE
from ..selection import BEST, Findings, Probes
from ..table import RowTable


def probes_for(table: RowTable, at: int, beams: Ints, tokens: Ints) -> Probes:
    """For the table's request number `at`: each (beam, token) pair, and each beam's best token."""
    first, stop = table.row_bounds[at : at + 2]
    own = table.rows["beam"][first:stop]
    offers, rows = expand(own.searchsorted(beams, "left"), own.searchsorted(beams, "right"))
    rows = np.concatenate([rows, np.arange(len(own))])
    order = rows.argsort(kind="stable")
    return Probes(first + rows[order], np.append(tokens[offers], np.full(len(own), BEST))[order])


def with_probed(findings: Findings, has_phrases: Bools) -> Array:
    """The candidates, and the legal probes of the requests that have phrases, best first in each
    group. The table's groups then say where their own are among these.
    """
    rows, groups, probed = findings.table.rows, findings.table.groups, findings.probed
    added = np.empty(len(probed.rows), CANDIDATE)
    added["row"], added["token"], added["logprob"] = probed.rows, probed.tokens, probed.logprobs
    added["drawn"] = probed.drawn
    added["sum"] = probed.values + rows["sum"][probed.rows]
    joins = has_phrases[rows["request_index"][probed.rows]] & (added["sum"] > -np.inf)
    both = np.concatenate([findings.candidates, added[joins]])
    both = both[np.unique(both["row"].astype(np.int64) << 32 | both["token"], return_index=True)[1]]
    owners = rows["group"][both["row"]]
    order = np.lexsort((-both["sum"], owners))
    bounds = owners[order].searchsorted(np.arange(len(groups) + 1))
    groups["first_candidate"], groups["stop_candidate"] = bounds[:-1], bounds[1:]
    return both[order]

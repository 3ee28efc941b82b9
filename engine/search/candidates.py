"""Tokens that may follow live beams, read from the selection kernel's keys."""

import numpy as np

from ..arrays import Array, Floats, Ints
from ..jit.decorators import compiled
from ..jit.records import F32, F64, I8, I32, I64, Flag, Record


class Candidate(Record):
    row: I32  # in the table
    token: I32
    sum: F64
    logprob: F32  # the model's own, if the request reports or sums those
    perturbed: F32  # these two as in `Node`; until `judge`, `drawn` is the last token's alone
    drawn: F32

    # `beam/judge.py` finds these, and the request's Python may amend them. A candidate may end,
    # go on, do both (an entry that begins a longer one) or neither.
    beam: I32
    parent: I32
    group: I32
    trie_node: I32
    ending: I8
    goes_on: Flag
    is_merged: Flag  # It could go on, but a better candidate spells the same text.
    is_incomplete: Flag  # A constraint would reject its text, were it to end here.
    text: I64  # as in `Hypothesis`
    distance: I32  # how many tokens it still needs for the required phrases

    # What the search decides.
    is_chosen: Flag  # among the best that go on, whether or not the search does
    beam_after: I32  # its place among the next step's beams, or NONE
    is_finished: Flag


CANDIDATE = Candidate.dtype


@compiled
def read_candidates(
    groups: Array, run_bounds: Ints, run_rows: Ints, keys: Ints, logprobs: Floats, vocab: int
) -> Array:
    """Returns each group's contenders, best first, and notes in the group where they are.

    A group whose logits came in pieces has a run of keys from each, which are merged here.
    `run_bounds` gives each group's runs, and `run_rows` each run's first row in the table.
    """
    heads, place, most = np.empty(len(run_rows), np.int64), 0, 0
    for at in range(len(groups)):
        most += groups[at].contenders
        for run in range(run_bounds[at], run_bounds[at + 1]):
            heads[run] = place
            place += groups[at].count
    candidates, count = np.empty(most, CANDIDATE), 0
    for at in range(len(groups)):
        group = groups[at]
        group.first_candidate = count
        for rank in range(group.count):
            best = run_bounds[at]
            for run in range(best + 1, run_bounds[at + 1]):
                best = run if keys[heads[run]] >> 32 > keys[heads[best]] >> 32 else best
            key = keys[heads[best]]
            value = np.int32(key >> 32 ^ (key >> 63 & 0x7FFFFFFF)).view(np.float32)
            if value == -np.inf or rank == group.contenders:
                group.unseen = max(group.unseen, value)
                break
            candidate = candidates[count]
            row, candidate.token = divmod(~key & 0xFFFFFFFF, vocab)
            candidate.row, candidate.sum = run_rows[best] + row, value
            own = logprobs[heads[best]] if len(logprobs) else np.nan
            candidate.logprob = value if np.isnan(own) else own
            heads[best] += 1
            count += 1
        group.stop_candidate = count
    return candidates[:count]

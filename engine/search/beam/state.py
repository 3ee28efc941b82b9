"""The record that a beam search has beside its `RequestState`."""

import numpy as np

from ...jit.decorators import jit_helper
from ...jit.pointers import view
from ...jit.records import F64, I8, I32, I64, Flag, Record, Ref
from ...state import RequestState
from ..table import at_step

# Why an output ends. These are plain integers, which both NumPy and numba compare quickly.
GOES_ON, END_TOKEN, STOP_STRING, ENTRY, LENGTH, CUT_OFF = range(6)

# The values of `early_stopping`: false, true and "never".
STOP_BY_HEURISTIC, STOP_WHEN_FULL, STOP_WHEN_SURE = range(3)


class Hypothesis(Record):
    """A finished output."""

    node: I32
    group: I32
    score: F64
    text: I64  # a hash of its text, if outputs that spell the same text merge
    ending: I8


class BeamState(Record):
    widths: Ref  # each group's width, by step
    diversity_penalty: F64
    early_stopping: I8
    longest: I32  # the most tokens that its constraints leave an output
    is_closed: Flag  # An output is complete only when a constraint ends it.
    ends_without_token: Flag
    merges_texts: Flag
    reserves_beams: Flag  # It keeps beams for required phrases, or for a grammar's listed texts.

    finished: Ref  # hypotheses: a run of equal size for each group, best first
    finished_counts: Ref
    bound: F64  # the best score that anything the search threw away could have reached


HYPOTHESIS, _BEAM_STATE = Hypothesis.dtype, BeamState.dtype


@jit_helper
def beam_state(request: RequestState) -> BeamState:
    search: BeamState = view(request.search, _BEAM_STATE)[0]
    return search


@jit_helper
def step_width(request: RequestState) -> int:
    """Returns how many beams each group keeps at this step."""
    return at_step(view(beam_state(request).widths, np.int32), request.length)

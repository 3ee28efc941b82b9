"""The records that hold every request's tree and search. A step is compiled code over these."""

from typing import Any, NamedTuple

import numpy as np

from .arrays import Array, Ints
from .jit.pointers import reference_to
from .jit.records import F32, F64, I8, I32, I64, Flag, Record, Ref

# Why an output ends. Plain integers, which both NumPy and numba compare quickly.
GOES_ON, END_TOKEN, STOP_STRING, ENTRY, LENGTH, CUT_OFF = range(6)

# What a request needs done to its rows of logits. A step sorts its requests by this, so that each
# kind of work is one run of rows. PLAIN rows go straight to the selection kernel. SPARSE ones do
# too, and only their legal tokens need logits. LOGPROBS ones also need the model's own values.
PLAIN, LOGPROBS, LOGPROBS_AND_EDITS, EDITS, SPARSE = range(5)

# `early_stopping`: false, true and "never".
STOP_BY_HEURISTIC, STOP_WHEN_FULL, STOP_WHEN_SURE = range(3)


class Node(Record):
    """A token of a beam, sample, draft or finished output."""

    # These never change once the search has chosen the token, so any thread may read them.
    parent: I32
    token: I32
    depth: I32  # tokens generated; the root, which is the prompt's last token, has 0
    beam: I32  # which of its step's beams it continued
    sum: F64  # what the search has added up, from the root to here
    logprob: F32  # the model's own, if the request reports or sums those
    # In stochastic beam search only: what it competes by, and its log-probability in the draw.
    perturbed: F32
    drawn: F32

    trie_node: I32  # where it stands in the request's catalog
    slot: I32  # of its keys and values, while it is computed and has users
    users: I32  # the beams that end here, and the children that have users
    next: I32  # the node that the request made after this one
    row: I32  # among the request's logit rows, in the pass that computes it
    first_child: I32  # of those that are computed in the same pass, such as drafts
    sibling: I32


class Beam(Record):
    """A live beam or sample."""

    node: I32
    group: I32  # whom it competes with: its diverse group, or only itself if it is a sample


class Hypothesis(Record):
    """A finished output."""

    node: I32
    group: I32
    score: F64
    text: I64  # a hash of its text, if outputs that spell the same text merge
    ending: I8


class TreeState(Record):
    """Which of a request's tokens are in the cache. `cache/tree.py` has the picture."""

    source_tokens: Ref  # an encoder's input
    source_slots: Ref
    unencoded: I32  # the source's length until the encoder has run, and then 0
    trunk_tokens: Ref  # with room for every token that may be generated
    trunk_slots: Ref
    trunk_length: I32
    trunk_computed: I32
    settled: I32  # nodes that have moved to the trunk, the root first
    first_node: I32
    last_node: I32
    cursor: I32  # no node before this one is pending
    live: I32  # nodes off the trunk that have users
    pending: I32  # of those, the ones that have no slot
    first_draft: I32
    draft_count: I32
    draft_depth: I32  # the most tokens to draft in a row


class CatalogState(Record):
    """The entries that a request may return. `catalog/walk.py` reads these."""

    trie: Ref  # empty without a catalog
    passing: Ref  # the bitmap of the entries that pass a filter; empty without one
    listed: Ref  # sorted positions of entries that pass
    trie_begins_late: Flag  # after a marker: masks say what is legal, and Python moves `trie_node`
    lists_open: Flag  # whether the listed entries are the only legal ones, or the illegal ones
    scores_end: Flag  # whether an end follows the entry
    ends_at_boundary: Flag  # whether that end is a boundary, which adds no token to the output
    closers: Ref  # sorted: the tokens that make such a boundary
    sums_ends: Flag  # whether the tokens that end an entry count as one; see `search/boundary.py`
    tokens_around: I32  # that an output has beyond its entry's: a forced first one, an end token


class SearchState(Record):
    """The rules of a search, and where it stands."""

    keeps_beams: Flag  # whether `advance` chooses its next tips; else its own `follow` does
    widths: Ref  # of each group, by step
    group_count: I32
    max_rows: I32  # the most beams that can be live at once
    spare: I32  # candidates to rank for each beam that is wanted
    is_sampling: Flag
    is_stochastic: Flag  # beams that are a sample without replacement
    length_penalty: F64
    diversity_penalty: F64
    early_stopping: I8
    end_tokens: Ref  # sorted
    min_tokens: I32
    max_tokens: I32
    longest: I32  # tokens of an output, given its constraints
    forced_first: I32
    forced_last: I32
    is_closed: Flag  # An output is complete only when a constraint ends it.
    ends_without_token: Flag
    merges_texts: Flag
    has_phrases: Flag  # or anything else for whose progress it keeps beams

    length: I32  # steps taken
    beams: Ref
    beam_count: I32  # 0 once the request is over
    finished: Ref  # a run of equal size for each group, best first
    finished_counts: Ref
    bound: F64  # the best score that anything the search threw away could have reached
    has_rows: Flag  # whether this pass has logits for the search's next step


class ScoringState(Record):
    """From logits to the values that the search adds up. docs/scores.md has the order."""

    treatment: I8  # PLAIN, LOGPROBS and so on
    renormalize: Flag
    temperature: F32  # 1 if there is none
    draws: Flag
    seed: I64
    narrows: Flag
    top_k: I32  # 0 if there is none
    top_p: F32
    log_min_p: F32
    top_logprobs: I32  # NONE if the request reports no log-probabilities
    bias_tokens: Ref
    bias_values: Ref
    prompt_tokens: Ref  # the distinct ones, under a repetition penalty
    repetition_penalty: F32
    presence_penalty: F64
    frequency_penalty: F64


class RequestState(TreeState, CatalogState, SearchState, ScoringState):
    has_probes: Flag  # tokens whose values it wants, whatever their rank
    has_masks: Flag  # processors that rule tokens out
    has_plugins: Flag
    keeps_rows_together: Flag  # a plugin that must see all the rows at once
    follows_steps: Flag  # anything that keeps a state of its own: processors, texts, a trace
    proposes_drafts: Flag
    scores_prompt: Flag
    reads_rows: Flag  # that are not for the search: its prompt's, or its drafts'

    last_pass: I64
    passes: I64
    started: F64  # by the monotonic clock; 0 until then
    first_token: F64
    generated_tokens: I64
    drafted_tokens: I64
    accepted_tokens: I64


NODE, BEAM, HYPOTHESIS, REQUEST = Node.dtype, Beam.dtype, Hypothesis.dtype, RequestState.dtype


# A step calls a request's Python objects only where one of these asks for it.
PYTHON_FLAGS = (
    *("has_masks", "has_plugins", "has_probes", "has_phrases", "sums_ends"),
    *("follows_steps", "proposes_drafts", "reads_rows"),
)


class Forest(NamedTuple):
    """The trees and searches of all running requests, as compiled code takes them."""

    requests: Array  # of `RequestState`; a request's place in it is its *request index*
    nodes: Array  # of `Node`
    free_nodes: Ints  # stacks, as in `cache/stack.py`
    free_slots: Ints


class State:
    """Python's handle on one `RequestState`. The record lies in the forest while the request
    runs, and in an array of its own before and after.
    """

    def __init__(self) -> None:
        self._home = np.zeros(1, REQUEST)
        self.record: Any = self._home[0]
        self._referenced: dict[str, Array] = {}

    def set(self, **fields: object) -> None:
        record = self.record
        for name, value in fields.items():
            record[name] = value

    def refer(self, **arrays: Array) -> None:
        """Points `Ref` fields at arrays, which then live as long as this does."""
        for name, array in arrays.items():
            self.record[name] = reference_to(array)
        self._referenced.update(arrays)

    def as_array(self) -> Array:
        """The record alone, for compiled code. Only while the request is not running."""
        return self._home

    def array(self, name: str) -> Array:
        """The one behind a `Ref` field."""
        return self._referenced[name]

    def move_to(self, requests: Array, request_index: int) -> None:
        requests[request_index] = self.record
        self.record = requests[request_index]

    def move_home(self) -> None:
        self.move_to(self._home, 0)

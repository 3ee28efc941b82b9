"""The records that every running request has, whatever its search. A step is compiled code over
these. Each search keeps the rest of its state in a record of its own.
"""

from typing import NamedTuple

import numpy as np

from .arrays import Array, Ints
from .catalog.query.walk import CatalogState
from .jit.records import F32, F64, I8, I32, I64, Flag, Record, Ref, Struct

# The treatments: what a request needs done with its rows of logits. A step sorts its requests by
# treatment, so that each kind of work is one run of rows.
(
    SPARSE_ALL_LEGAL,  # Like ALL_LEGAL, but only its support needs logits.
    ALL_LEGAL,  # The search gets the value of every legal token, not just the best ones.
    PLAIN,  # The rows go straight to the selection kernel.
    LOGPROBS,  # The model's own log-probabilities are read as well.
    LOGPROBS_AND_EDITS,
    EDITS,  # Whole rows are changed first: by biases, penalties, plugins or noise.
    SPARSE,  # Like PLAIN, but only its support or its legal tokens need logits.
) = range(7)


class Node(Record):
    """One token in a request's tree: part of a beam, a sample, a draft or a finished output."""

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

    trie_node: I32  # where it stands in the request's catalog; NONE before one that begins late
    slot: I32  # holds its keys and values, while it is computed and has users
    users: I32  # a reference count: what the search holds here, and the children that have users
    next: I32  # the node that the request made after this one
    row: I32  # its place among the request's logit rows, in the pass that computes it
    first_child: I32  # links the children that are computed in the same pass, such as drafts
    sibling: I32


class Beam(Record):
    """A tip of the tree, which gets a row of logits: a beam, a sample or a prefix being ranked."""

    node: I32
    group: I32  # whom it competes with: its diverse group, or only itself if it is a sample


class OutputRules(Record):
    """How an output begins and ends, and how its length counts."""

    end_tokens: Ref  # sorted
    min_tokens: I32
    max_tokens: I32  # 0 for a search that ends only with its catalog
    forced_first: I32  # the tokens that the checkpoint demands, or NONE
    forced_last: I32
    ends_at_boundary: Flag  # An entry's end is a boundary, which adds no token to the output.
    closers: Ref  # sorted: the tokens that make such a boundary
    sums_ends: Flag  # The tokens that end an entry count as one; see `search/boundary.py`.
    tokens_around: I32  # an output's tokens beyond its entry's: a forced first one, an end token
    length_penalty: F64


class SamplingState(Record):
    """How logits become values, and how many of the best are selected. docs/scores.md has the
    order of the operations.
    """

    treatment: I8
    group_count: I32  # groups of beams, each of which has its own candidates
    contenders: Ref  # by step, the last repeating: the candidates that a group chooses from
    is_sampling: Flag  # There are no beams: each row keeps one token, drawn or greedy.
    is_stochastic: Flag  # The beams are a sample without replacement.
    renormalize: Flag
    temperature: F32  # 1 if there is none
    draws: Flag
    draws_from_list: Flag  # It draws from a catalog, and no edit or report needs its other tokens.
    seed: I64
    narrows: Flag  # It has a top_k, a top_p or a min_p.
    top_k: I32  # 0 if there is none
    top_p: F32
    log_min_p: F32
    top_logprobs: I32
    bias_tokens: Ref
    bias_values: Ref
    prompt_tokens: Ref  # the distinct ones, under a repetition penalty
    repetition_penalty: F32
    presence_penalty: F64
    frequency_penalty: F64


class Hooks(Record):
    """A step calls a request's Python objects only where one of these flags asks for it."""

    has_masks: Flag  # It has processors that rule tokens out.
    has_plugins: Flag
    keeps_rows_together: Flag  # A plugin must see all its rows at once.
    has_offers: Flag  # It names tokens that must be candidates; see `search/offers.py`.
    follows_steps: Flag  # It keeps state in Python: for processors, texts or a trace.
    proposes_drafts: Flag
    reads_rows: Flag  # It reads logits that are not for the search: its prompt's or its drafts'.


class Counters(Record):
    last_pass: I64
    passes: I64
    started: F64  # by the monotonic clock; 0 until then
    first_token: F64
    generated_tokens: I64
    drafted_tokens: I64
    accepted_tokens: I64


class RequestState(Record):
    """A request's token tree, of which `cache/tree.py` has a picture, and its other records."""

    source_tokens: Ref  # an encoder's input
    source_slots: Ref
    unencoded: I32  # the source's length until the encoder has run, and then 0
    trunk_tokens: Ref  # has room for every token that may be generated
    trunk_slots: Ref
    trunk_length: I32
    trunk_computed: I32
    scores_prompt: Flag  # The trunk's tokens need logits too.
    settled: I32  # nodes that have moved to the trunk, the root first
    first_node: I32
    last_node: I32
    cursor: I32  # No node before this one is pending.
    live: I32  # nodes off the trunk that have users
    pending: I32  # live nodes that have no slot
    first_draft: I32
    draft_count: I32
    draft_depth: I32  # the most tokens to draft in a row

    beams: Ref
    beam_count: I32  # 0 once the request is over
    reserved_slots: I32  # the slots that the scheduler sets aside for its next step
    length: I32  # steps taken
    has_rows: Flag  # This pass has the logits for its next step.

    catalog: CatalogState
    output: OutputRules
    sampling: SamplingState
    hooks: Hooks
    counters: Counters
    search: Ref  # the search's own record: a `BeamState` or a `RankState`


NODE, BEAM, REQUEST = Node.dtype, Beam.dtype, RequestState.dtype


class Forest(NamedTuple):
    """The trees and searches of all running requests, as compiled code takes them."""

    requests: Array  # of `RequestState`; a request's place here is its `request_index`
    nodes: Array  # of `Node`
    free_nodes: Ints  # stacks, as in `cache/stack.py`
    free_slots: Ints


class State(Struct):
    """Python's handle on one `RequestState`. The record lies in the forest while the request
    runs, and in the handle's own array before and after.
    """

    def __init__(self, **fields: object) -> None:
        super().__init__(RequestState, **fields)

    def move_to(self, requests: Array, request_index: int) -> None:
        memory = np.ndarray(REQUEST.itemsize, np.uint8, requests, request_index * REQUEST.itemsize)
        memory.data[:] = self._memory
        self._memory, self.record = memory.data, requests[request_index]

    def move_home(self) -> None:
        self.move_to(self.array, 0)

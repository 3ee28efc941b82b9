"""One flat batch, and each request's rows among its logits.

    request   A: middle chunk   B: last chunk   C: 3 beams   D: greedy   E: 1 + 2 drafts
    rows      none              0               1 2 3        4           5 6 7

This is the only place that knows where a request's rows begin, and it changes nothing.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Ints
from ..cache.tree import Segment
from ..jit.decorators import compiled, jit_helper
from ..jit.pointers import view
from ..kernels.interface import AttentionMetadata
from ..model.batch import Batch, EncoderBatch
from ..state import Forest, RequestState


@dataclass(frozen=True)
class Pass:
    batch: Batch
    request_indices: Ints
    # [requests + 1]. A request's rows are its prompt's (if scored), its beams', then its drafts'.
    row_bounds: Ints
    beam_rows: Ints  # [requests] where its beams' rows begin


def pack(forest: Forest, segments: Array, nodes: Ints, has_encoder: bool) -> Pass:
    """`nodes` are the segments' own, end to end."""
    columns, bounds, keep, shared, private = _pack(forest, segments, nodes)
    tokens, slots, positions, visible, depth, private_start = columns
    token_bounds, shared_bounds, row_bounds, request_indices, beam_rows = bounds
    metadata = AttentionMetadata(
        positions, visible, depth, private_start, token_bounds, shared_bounds, shared, private
    )
    source = None
    if has_encoder:
        source_slots, source_bounds, source_tokens = _pack_sources(forest, segments)
        source = EncoderBatch(
            source_slots, source_bounds, segments["encodes"].copy(), source_tokens
        )
    batch = Batch(tokens, slots, keep, metadata, source)
    return Pass(batch, request_indices[:-1], row_bounds, beam_rows[:-1])


_TOKEN, _SLOT, _POSITION, _VISIBLE, _DEPTH, _PRIVATE_START = range(6)  # the rows of `columns`


@compiled
def _pack(forest: Forest, segments: Array, nodes: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    bounds = np.empty((5, len(segments) + 1), np.int32)
    token_bounds, shared_bounds, row_bounds = bounds[0], bounds[1], bounds[2]
    request_indices, beam_rows = bounds[3], bounds[4]
    token_bounds[0] = shared_bounds[0] = row_bounds[0] = private_size = first = 0
    for at in range(len(segments)):
        segment, request = segments[at], forest.requests[segments[at].request_index]
        token_bounds[at + 1] = token_bounds[at] + segment.chunk + segment.nodes
        shared_bounds[at + 1] = shared_bounds[at] + request.trunk_computed
        row_bounds[at + 1] = row_bounds[at] + _scored(request, segment) + segment.rows
        request_indices[at], beam_rows[at] = (
            segment.request_index,
            row_bounds[at + 1] - segment.rows,
        )
        for number in nodes[first : first + segment.nodes]:
            private_size += forest.nodes[number].depth + 1 - request.settled
        first += segment.nodes

    columns = np.empty((6, int(token_bounds[-1])), np.int32)
    keep, shared = (
        np.empty(int(row_bounds[-1]), np.int32),
        np.empty(int(shared_bounds[-1]), np.int32),
    )
    private, written, first = np.empty(private_size, np.int32), 0, 0
    for at in range(len(segments)):
        segment, request = segments[at], forest.requests[segments[at].request_index]
        start, stop = token_bounds[at], token_bounds[at + 1]
        _copy(
            view(request.trunk_slots, np.int32), shared[shared_bounds[at] : shared_bounds[at + 1]]
        )
        _write_chunk(request, segment.chunk, columns, start)
        for column in range(stop - segment.nodes, stop):
            written = _write_node(forest, request, nodes[first], columns, column, private, written)
            first += 1
        for row in range(_scored(request, segment)):
            keep[row_bounds[at] + row] = start + row
        for row in range(1, segment.rows + 1):
            keep[row_bounds[at + 1] - row] = stop - row
    return columns, bounds, keep, shared, private


@jit_helper
def _scored(request: RequestState, segment: Segment) -> int:
    """Returns how many tokens of the chunk need logits, for the prompt's log-probabilities."""
    return segment.chunk if request.scores_prompt and not request.length else 0


@jit_helper
def _write_chunk(request: RequestState, count: int, columns: Ints, start: int) -> None:
    """Each token of the trunk sees the trunk up to itself."""
    tokens, slots = view(request.trunk_tokens, np.int32), view(request.trunk_slots, np.int32)
    for column in range(start, start + count):
        position = request.trunk_computed - count + column - start
        columns[_TOKEN, column], columns[_SLOT, column] = tokens[position], slots[position]
        columns[_POSITION, column], columns[_VISIBLE, column] = position, position + 1
        columns[_DEPTH, column] = columns[_PRIVATE_START, column] = 0


@jit_helper
def _write_node(
    forest: Forest,
    request: RequestState,
    number: int,
    columns: Ints,
    column: int,
    private: Ints,
    written: int,
) -> int:
    """A node sees the whole trunk, and then its own branch. Returns where `private` now ends."""
    node = forest.nodes[number]
    depth = int(node.depth + 1 - request.settled)
    columns[_TOKEN, column], columns[_SLOT, column] = node.token, node.slot
    columns[_POSITION, column] = request.trunk_length + depth - 1
    columns[_VISIBLE, column], columns[_DEPTH, column] = request.trunk_length, depth
    columns[_PRIVATE_START, column] = written
    for place in range(written + depth - 1, written - 1, -1):
        private[place] = forest.nodes[number].slot
        number = forest.nodes[number].parent
    return written + depth


@compiled
def _pack_sources(forest: Forest, segments: Array) -> tuple[Ints, Ints, Ints]:
    bounds, new = np.empty(len(segments) + 1, np.int32), 0
    bounds[0] = 0
    for at in range(len(segments)):
        length = len(view(forest.requests[segments[at].request_index].source_slots, np.int32))
        bounds[at + 1] = bounds[at] + length
        new += length * segments[at].encodes
    slots, tokens, written = np.empty(int(bounds[-1]), np.int32), np.empty(new, np.int32), 0
    for at in range(len(segments)):
        request = forest.requests[segments[at].request_index]
        _copy(view(request.source_slots, np.int32), slots[bounds[at] : bounds[at + 1]])
        if segments[at].encodes:
            source = view(request.source_tokens, np.int32)
            _copy(source, tokens[written : written + len(source)])
            written += len(source)
    return slots, bounds, tokens


@jit_helper
def _copy(source: Ints, target: Ints) -> None:
    """Fills `target` from `source`. numba takes seconds to compile an assignment to a slice."""
    for place in range(len(target)):
        target[place] = source[place]

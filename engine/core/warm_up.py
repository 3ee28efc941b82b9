"""Compiles the step as the engine loads, by running each of its functions on an empty batch."""

import numpy as np

from ..arrays import NONE
from ..cache.grants import demand, grant
from ..cache.nodes import Nodes
from ..cache.slots import Slots
from ..cache.tree import give_slots, release_branches, take_pending
from ..catalog.index.trie import Trie
from ..drafts.forced import add_drafts, draft_catalog_runs
from ..processors.mask import Mask
from ..search.beam.step import advance, cut_short
from ..search.boundary import find_boundaries
from ..search.candidates import judge, read_candidates
from ..search.edits import join_arrays
from ..search.pieces import cut_into_pieces
from ..search.table import build_table, find_ready
from ..state import REQUEST, Forest
from .pack import pack


def warm_up() -> None:
    none, zero = np.empty(0, np.int64), np.zeros(1, np.int64)
    request_indices, nodes = np.empty(0, np.int32), Nodes()
    nodes.plant(0).paths(request_indices)
    nodes.reserve(1)
    forest = Forest(np.zeros(1, REQUEST), nodes.array, nodes.free, Slots(1).stack)
    forest.requests["first_node"] = NONE

    demand(forest.requests, request_indices, 0)
    segments, _ = grant(forest.requests, request_indices, 0, 0)
    draft_catalog_runs(forest, segments, 0)
    add_drafts(forest, 0, none, none)
    give_slots(forest, take_pending(forest, segments, 0.0)[0])
    pack(forest, segments, request_indices, has_encoder=True)
    table = build_table(
        forest, find_ready(forest.requests, request_indices, request_indices), Mask(0, 1).words
    )
    cut_into_pieces(forest.requests, table.row_bounds, table.rows, table.groups, 1)
    candidates = read_candidates(table.groups, zero, none, none, np.empty(0, np.float32), 1)
    judge(forest, table.rows, table.groups, candidates)
    advance(forest, table.group_bounds, table.groups, candidates, 1, 0.0)
    find_boundaries(forest, table.rows, none)
    cut_short(forest, 0, none, none)
    release_branches(forest, 0)
    join_arrays(np.empty((0, 2), np.int64))
    Trie.of_one_token().find([])

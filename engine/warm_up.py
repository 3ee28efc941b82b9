"""Compiles the step as the engine loads, by running each of its functions on an empty batch."""

import numpy as np

from .cache.nodes import Nodes
from .cache.slots import Slots
from .cache.tree import SEGMENT, release_branches, take_pending
from .catalog.trie import Trie
from .compiled import NONE
from .drafts.forced import add_drafts, draft_catalog_runs
from .pack import pack
from .processors.mask import Mask
from .search.beam import advance, cut_short
from .search.boundary import find_boundaries
from .search.candidates import judge, read_candidates
from .search.edits import join_arrays
from .search.rows import build_table
from .state import REQUEST, Forest


def warm_up() -> None:
    none, zero = np.empty(0, np.int64), np.zeros(1, np.int64)
    seats, segments, nodes = np.empty(0, np.int32), np.empty(0, SEGMENT), Nodes()
    nodes.plant(0).paths(seats)
    nodes.reserve(1)
    forest = Forest(np.zeros(1, REQUEST), nodes.array, nodes.free, Slots(1).stack)
    forest.requests["first_node"] = NONE

    draft_catalog_runs(forest, seats, 0)
    add_drafts(forest, 0, none, none)
    pack(forest, segments, take_pending(forest, segments, 0.0), has_encoder=True)
    table = build_table(forest, seats, seats, Mask(0, 1).words, zero)
    candidates = read_candidates(table.groups, zero, none, none, np.empty(0, np.float32), 1)
    judge(forest, table.rows, table.groups, candidates)
    advance(forest, table.group_bounds, table.groups, candidates, 1, 0.0)
    find_boundaries(forest, table.rows, seats, none)
    cut_short(forest, 0, none, none)
    release_branches(forest, 0)
    join_arrays(np.empty((0, 2), np.int64))
    Trie(zero, zero + 1, 1).find([])

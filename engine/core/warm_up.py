"""Compiles all that a request can run as the engine loads, mostly by running it on nothing."""

from functools import cache

import numpy as np

from ..arrays import NONE
from ..cache.grants import demand, grant
from ..cache.nodes import Nodes
from ..cache.slots import Slots
from ..cache.tree import give_slots, release_branches, take_pending
from ..catalog.query.walk import CatalogState
from ..catalog.warm_up import warm_up_catalogs
from ..drafts.forced import add_drafts, draft_catalog_runs
from ..jit.decorators import compile_for
from ..jit.pointers import join_arrays
from ..kernels.cpu.threads import thread_count
from ..processors.mask import Mask
from ..search.beam.judge import judge
from ..search.beam.step import advance_beams, cut_short
from ..search.boundary import find_boundaries
from ..search.candidates import read_candidates
from ..search.draws import draw_from_lists
from ..search.pieces import cut_into_pieces
from ..search.rank.baseline import apply_baseline
from ..search.rank.expand import begin_ranking, plan_ranking
from ..search.rank.ranking import conclude, free_vectors
from ..search.rank.state import RankState
from ..search.rank.step import RankRows, advance_rankings, read_rankings
from ..search.support import find_support
from ..search.table import build_table, find_ready, listed_indices
from ..state import REQUEST, Forest
from .pack import pack


@cache
def warm_up() -> None:
    none, zero, values = np.empty(0, np.int64), np.zeros(1, np.int64), np.empty(0, np.float32)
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
    ready = find_ready(forest.requests, request_indices, request_indices)
    table = build_table(forest, ready, Mask(0, 1).words)
    cut_into_pieces(forest.requests, table.row_bounds, table.rows, table.groups, 1)
    candidates = read_candidates(table.groups, zero, none, none, values, 1)
    judge(forest, table.rows, table.groups, candidates)
    advance_beams(forest, table.group_bounds, table.groups, candidates, 1, 0.0)
    draw_from_lists(forest, table, values, values, 1)
    find_boundaries(forest, table.rows, none)
    find_support(forest, table.rows)
    cut_short(forest, 0, none, none)
    release_branches(forest, 0)
    join_arrays(np.empty((0, 2), np.int64))

    rankings = np.zeros(1, RankState.dtype)
    compile_for(plan_ranking, np.zeros(1, CatalogState.dtype), 0, 0, 0)
    compile_for(begin_ranking, forest, 0)
    read_rankings(thread_count(), forest, RankRows(zero, table.rows, table.lists, values, values))
    advance_rankings(forest, table.request_indices, 0)
    listed_indices(table.rows, table.lists, none, 1)
    conclude(rankings, 0)
    apply_baseline(rankings, none, np.empty((0, 0), np.float32), np.empty(0))
    free_vectors(rankings)
    warm_up_catalogs()

"""The tokens that a trie has at each depth: for semantic ids, each level's codebook."""

from typing import NamedTuple

import numpy as np

from ...arrays import Array, Ints, offsets
from ...jit.records import I32, Flag, Record


class Level(Record):
    """The nodes at one depth, and what may follow any of them."""

    first_node: I32
    first_token: I32  # its children's distinct tokens, as a run of `Levels.tokens`
    stop_token: I32
    has_end: Flag  # Some entry ends at this depth.


LEVEL = Level.dtype


class Levels(NamedTuple):
    records: Array  # of `Level`, by depth
    tokens: Ints  # int32


def find_levels(nodes: Array) -> Levels:
    """`nodes` are a trie's, which are numbered level by level."""
    bounds = [0, 1]
    for _ in range(nodes[0]["longest"] + 1):
        bounds.append(nodes[bounds[-1]]["first_child"])
    levels = np.split(nodes[:-1], bounds[1:-1])  # The last is empty.
    tokens = [np.flatnonzero(np.bincount(level["token"])) for level in levels[1:]]
    records, runs = np.empty(len(tokens), LEVEL), offsets(list(map(len, tokens)))
    records["first_node"] = bounds[:-2]
    records["first_token"], records["stop_token"] = runs[:-1], runs[1:]
    records["has_end"] = [(level["shortest"] == at).any() for at, level in enumerate(levels[:-1])]
    return Levels(records, np.concatenate(tokens).astype(np.int32))

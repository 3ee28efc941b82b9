"""Which entries share an id. Ranking adds up their probabilities."""

import numpy as np

from ...arrays import NONE, Ints, offsets
from ...jit.records import Record, Ref, Struct
from .trie import Trie


class Aliases(Record):
    """The ids that have several entries. All four arrays are empty if none has."""

    groups: Ref  # int32 by position: the number of its id among those, or NONE
    bounds: Ref  # int32 [ids + 1] into `members`
    members: Ref  # int32: each id's positions, in order
    slack: Ref  # float32 by trie node: the log of the most entries that an id below it has


def find_aliases(trie: Trie, ids: Ints) -> Struct:
    """Returns an `Aliases` record. `ids` has a number for each entry's id."""
    ids = ids[trie.order]
    sizes = np.bincount(ids)
    is_shared = sizes > 1
    groups = np.where(is_shared[ids], is_shared.cumsum()[ids] - 1, NONE).astype(np.int32)
    shared = np.flatnonzero(groups >= 0).astype(np.int32)
    members = shared[groups[shared].argsort(kind="stable")]
    slack = np.log(trie.greatest_below(sizes[ids]))
    # It is part of an upper bound, so it is rounded up.
    slack = np.where(slack > 0, np.nextafter(slack.astype(np.float32), np.inf), 0)
    bounds = offsets(sizes[is_shared]).astype(np.int32)
    return Struct(
        Aliases, groups=groups, bounds=bounds, members=members, slack=slack.astype(np.float32)
    )

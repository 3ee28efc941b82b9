"""Which entries share an id. Ranking adds up their probabilities."""

from typing import NamedTuple

import numpy as np

from ...arrays import Floats, Ints, offsets
from .trie import Trie


class Aliases(NamedTuple):
    """The ids that have several entries. All four arrays are empty if none has."""

    groups: Ints  # by position: the number of its id among those, or -1
    bounds: Ints  # [ids + 1] into `members`
    members: Ints  # each id's positions, in order
    slack: Floats  # by node: the log of the most entries that an id below it has


_NONE = np.empty(0, np.int32)
NO_ALIASES = Aliases(_NONE, _NONE, _NONE, np.empty(0, np.float32))


def find_aliases(trie: Trie, ids: Ints) -> Aliases:
    """`ids` has a number for each entry's id. Some entries share one."""
    ids = ids[trie.order]
    sizes = np.bincount(ids)
    is_shared = sizes > 1
    groups = np.where(is_shared[ids], is_shared.cumsum()[ids] - 1, -1).astype(np.int32)
    shared = np.flatnonzero(groups >= 0).astype(np.int32)
    members = shared[groups[shared].argsort(kind="stable")]
    slack = np.log(trie.greatest_below(sizes[ids]))
    # Rounded up, since it is a bound.
    slack = np.where(slack > 0, np.nextafter(slack.astype(np.float32), np.inf), 0)
    bounds = offsets(sizes[is_shared]).astype(np.int32)
    return Aliases(groups, bounds, members, slack.astype(np.float32))

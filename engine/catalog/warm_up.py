"""Compiles all that an upload, a patch or a query can run, on a catalog of three entries."""

import numpy as np

from .entries.ragged import Ragged
from .entries.rows import Rows, encode_ids
from .index.aliases import find_aliases
from .index.bitmap import NO_BITMAP
from .index.peaks import TERM, find_peaks
from .index.splice import splice
from .index.trie import Trie
from .query.walk import TrieView


def warm_up_catalogs() -> None:
    entries = np.arange(3, dtype=np.int32)
    tokens = Ragged(np.arange(4), entries.copy())
    kinds, ids = encode_ids([0, 1, 2])
    Rows(kinds, ids, kinds, tokens.view(np.uint8), None).find(ids)
    trie = splice(Trie.build(tokens), entries[:1], entries[:1], tokens.take(entries[1:2]), 3)
    view, nodes = TrieView(trie, NO_BITMAP, entries[:0], False, False), trie.find([[1]])
    view.entries(nodes)
    view.children(nodes)
    trie.entries(nodes)
    find_aliases(trie, np.array([0, 0, 1]))
    find_peaks(np.empty(0, TERM), NO_BITMAP, np.empty(0))

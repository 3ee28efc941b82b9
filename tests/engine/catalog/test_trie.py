import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine.catalog.trie import Trie

SEQUENCES = st.lists(st.integers(0, 2), min_size=1, max_size=4)


@settings(max_examples=100)
@given(st.lists(SEQUENCES, min_size=1, max_size=20), SEQUENCES)
def test_a_node_covers_exactly_the_entries_that_begin_with_its_tokens(entries, prefix):
    trie = Trie(np.concatenate(entries), np.array([len(entry) for entry in entries]), 3)
    assert [entries[number] for number in trie.order] == sorted(entries)
    assert trie.is_nested == any(a != b and a == b[: len(a)] for a in entries for b in entries)

    found = trie.find([prefix])
    assert trie.entries(found)[1].tolist() == [n for n, e in enumerate(entries) if e == prefix]
    below = [entry for entry in sorted(entries) if entry[: len(prefix)] == prefix]
    assert (found[0] >= 0) == bool(below)
    if below:
        node = trie.nodes[found[0]]
        assert sorted(entries)[node["first_entry"] : node["stop_entry"]] == below
        assert (node["shortest"], node["longest"]) == (min(map(len, below)), max(map(len, below)))

import numpy as np
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hornbeam.engine.arrays import offsets
from hornbeam.engine.catalog.entries.ragged import Ragged
from hornbeam.engine.catalog.index.splice import splice
from hornbeam.engine.catalog.index.trie import Trie

SEQUENCES = st.lists(st.integers(0, 2), min_size=1, max_size=4)


def ragged(sequences):
    tokens = np.array([token for sequence in sequences for token in sequence], np.int32)
    return Ragged(offsets(list(map(len, sequences))), tokens)


@settings(max_examples=100)
@given(st.lists(SEQUENCES, min_size=1, max_size=20), SEQUENCES)
def test_a_node_covers_exactly_the_entries_that_begin_with_its_tokens(entries, prefix):
    trie = Trie.build(ragged(entries))
    assert [entries[number] for number in trie.order] == sorted(entries)
    assert trie.is_nested == any(a != b and a == b[: len(a)] for a in entries for b in entries)
    assert trie.most_shared == max(map(entries.count, entries))

    found = trie.find([prefix])
    assert trie.entries(found)[1].tolist() == [n for n, e in enumerate(entries) if e == prefix]
    below = [entry for entry in sorted(entries) if entry[: len(prefix)] == prefix]
    assert (found[0] >= 0) == bool(below)
    if below:
        node = trie.nodes[found[0]]
        assert sorted(entries)[node["first_entry"] : node["stop_entry"]] == below
        assert (node["shortest"], node["longest"]) == (min(map(len, below)), max(map(len, below)))


@settings(max_examples=300)
@given(
    st.lists(SEQUENCES, min_size=1, max_size=12),
    st.lists(st.dictionaries(st.integers(0, 15), st.none() | SEQUENCES, max_size=6), max_size=3),
)
def test_a_spliced_trie_equals_one_that_is_built_anew(first, patches):
    entries, trie = dict(enumerate(first)), Trie.build(ragged(first))
    for patch in patches:
        removed = np.array([number for number in patch if number in entries], np.int32)
        added = {number: tokens for number, tokens in patch.items() if tokens}
        entries = {n: tokens for n, tokens in sorted((entries | patch).items()) if tokens}
        assume(entries)
        trie = splice(trie, removed, np.array(list(added), np.int32), ragged(added.values()), 16)

        built, numbers = Trie.build(ragged(entries.values())), np.array(list(entries))
        assert trie.nodes.tolist() == built.nodes.tolist()
        assert trie.order.tolist() == numbers[built.order].tolist()
        assert trie.positions[numbers].tolist() == built.positions.tolist()
        assert (trie.nested, trie.most_shared) == (built.nested, built.most_shared)

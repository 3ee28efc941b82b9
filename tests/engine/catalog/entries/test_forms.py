"""Every form of a catalog gives the same answer as its token ids."""

import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from hornbeam.engine.errors import InvalidEntry, InvalidRequest
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.vocabularies import save_recommender

INDEX = {"7": ["<a_1>", "<b_2>"], "B08": ["<a_12>", "<item_1>"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_recommender(tmp_path_factory.mktemp("t5"), "sentencepiece", "t5")


@pytest.fixture
def rig(model):
    return Rig(model, cache_tokens=256)


def ask(rig, **args):
    return rig.generate("Next", beam_width=4, logits_processors=[processor("catalog", **args)])


@pytest.mark.parametrize(
    "entries",
    [
        INDEX,
        {name: "".join(tokens) for name, tokens in INDEX.items()},
        {name: {"tokens": tokens} for name, tokens in INDEX.items()},
        [{"id": name, "tokens": tokens} for name, tokens in INDEX.items()],
        [
            {"id": name, "text": "".join(tokens), "token_ids": None}
            for name, tokens in INDEX.items()
        ],
        pd.DataFrame({"id": [*INDEX], "tokens": map(np.array, INDEX.values()), "text": math.nan}),
        pa.table({"id": [*INDEX], "tokens": [*INDEX.values()]}),
    ],
)
def test_names_mappings_and_tables_equal_token_ids(rig, entries):
    to_ids = rig.vocabulary.tokenizer.convert_tokens_to_ids
    expected = ask(rig, entries=[{"id": i, "token_ids": to_ids(t)} for i, t in INDEX.items()])
    assert rig.catalogs.put("items", entries).sample[""] == INDEX["7"]
    assert_same_answer(ask(rig, name="items"), expected)
    if isinstance(entries, list | dict):
        assert_same_answer(ask(rig, entries=entries), expected)
    assert {o.entry: o.text for o in expected.outputs} == {i: "".join(t) for i, t in INDEX.items()}


def test_token_names_are_reported_and_excluded_as_given(rig):
    first, second = INDEX.values()
    assert [o.entry for o in ask(rig, entries=[first, second], exclude=[first]).outputs] == [second]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([["<a_1>"], ["<a_1>", "<b_9>"]], r"entries\[1\] holds '<b_9>', which names no token"),
        ({"B07": ["<a_1>", 5]}, r"entries\['B07'\] holds 5"),
        ({"B07": 12}, r"entries\['B07'\] is 12"),
        ({"B07": {"title": "Paris"}}, r"entries\['B07'\] has the keys \['title'\]"),
        ({"B07": {"id": "B08", "text": "Paris"}}, "has a second id"),
        ({"id": "Q90", "text": "Paris"}, "would become ids"),
        ([{"text": "Paris", "tokens": ["<a_1>"]}], "give one of text, token_ids and tokens"),
        (pd.DataFrame({"city": ["Paris"], "n": 1}), r"has the columns \['city', 'n'\]"),
        (b"Paris", "give a list or a mapping"),
    ],
)
def test_what_is_no_entry_is_refused_by_name_and_the_old_catalog_stays(rig, entries, message):
    before = rig.catalogs.put("items", INDEX)
    with pytest.raises(InvalidRequest, match=message):
        rig.catalogs.put("items", entries)
    assert rig.catalogs.describe("items") == before


def test_unspellable_entries_are_counted_and_can_be_skipped(rig):
    entries = {n: f"Paris 日{n}" if n % 1000 == 1 else f"Paris {n}" for n in range(9000)}
    with pytest.raises(InvalidEntry, match=r"'Paris 日1'.* 9 entries .*'Paris 日1001'") as refusal:
        rig.catalogs.put("names", entries)
    assert refusal.value.index == 1
    info = rig.catalogs.put("names", entries, skip_unspellable=True)
    assert (info.entries, info.skipped, info.skipped_sample[0]) == (8991, 9, "Paris 日1")
    outputs = ask(rig, name="names", include=[0, 2, 8999]).outputs
    assert {o.entry: o.text for o in outputs} == {n: entries[n] for n in (0, 2, 8999)}

    result = ask(rig, entries=["日", "Paris"], skip_unspellable=True)
    assert [output.entry for output in result.outputs] == ["Paris"]
    assert "'日'" in result.warning
    with pytest.raises(InvalidEntry, match="cannot be spelled"):
        rig.catalogs.put("names", ["日"], skip_unspellable=True)

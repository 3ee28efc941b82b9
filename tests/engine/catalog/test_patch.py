import gc
import subprocess
import sys
import threading
import tracemalloc
import weakref

import pytest

from hornbeam.engine.catalog.entries import spelling
from hornbeam.engine.catalog.query.scope import Query, Scope
from hornbeam.engine.errors import InvalidRequest, Unavailable, UnknownCatalog
from hornbeam.engine.tokenizer.output_start import OutputStart
from tests.engine.catalog.model import read_all
from tests.engine.rig import processor

CITIES = [
    {"id": 1, "text": "Paris", "attributes": {"size": 2.1, "tags": ["old"]}},
    {"id": "NY", "text": "New York", "attributes": {"size": 8}},
    {"id": "NY", "text": "New York City"},
    {"text": "the thing"},
    {"token_ids": [40, 41]},
]


@pytest.fixture
def engine(rig):
    engine = rig(draft_tokens=0, cache_tokens=256)
    engine.catalogs.put("cities", CITIES)
    return engine


def test_an_upsert_replaces_every_entry_of_its_id_and_a_merge_reaches_them_all(engine):
    catalogs = engine.catalogs
    catalogs.patch("cities", [{"id": "NY", "attributes": {"size": None, "sea": True}}])
    assert [e["attributes"] for e in catalogs.entries("cities", ["NY"]).entries] == [
        {"sea": True}
    ] * 2
    info = catalogs.patch("cities", {"NY": "York", "1": {"attributes": {"size": 3}}})
    paris = CITIES[0] | {"attributes": {"size": 3, "tags": ["old"]}}
    assert read_all(catalogs, "cities") == [paris, {"id": "NY", "text": "York"}, *CITIES[3:]]
    assert (info.version, info.attributes) == (3, {"size": "number", "tags": "list"})


def test_entries_without_ids_go_by_their_text_or_tokens(engine):
    again = {"token_ids": [40, 41], "attributes": {"size": 0}}
    engine.catalogs.patch("cities", [again], ["the thing", "Paris", "Lima", [10**9]])
    assert read_all(engine.catalogs, "cities") == [*CITIES[:3], again]
    assert engine.catalogs.patch("cities", delete=[[40, 41]]).entries == 3


def test_an_attribute_changes_its_kind_only_if_no_old_value_is_left(engine):
    sizes = [{"id": id, "attributes": {"size": "big"}} for id in (1, "NY")]
    with pytest.raises(InvalidRequest, match="a string as its attribute 'size', where other"):
        engine.catalogs.patch("cities", sizes[:1])
    assert engine.catalogs.patch("cities", sizes).attributes["size"] == "string"
    for _ in "overlaid", "merged":
        result = engine.rank("It is", catalog="cities", filter={"size": "big"})
        assert {r.entry for r in result.results} == {1, "NY"}
        engine.catalogs.versions.merge("cities")


@pytest.mark.parametrize(
    ("upsert", "delete", "words"),
    [
        (["Lyon", ""], [], r"upsert\[1\] is empty"),
        ({"Q": [40, 10**6]}, [], r"upsert\['Q'\] holds 1000000"),
        ([{"id": 2, "attributes": {"size": 1}}], [], "no entry has its id 2"),
        ([{"id": 1}], [], "has no text, token_ids or tokens"),
        ([{"id": 1, "size": 3}], [], "maybe id and attributes"),
        ([{"id": 1, "attributes": {"a": {"b": 1}}}], [], "give a string, a number"),
        ([{"id": 1, "attributes": {"a": [1]}}], [], "a list of strings"),
        ([{"id": 1, "attributes": {"a": 2**60}}], [], r"beyond ±2\^53"),
        ([{"id": 1, "attributes": {"a": float("inf")}}], [], r"beyond ±2\^53"),
        ([{"id": 1, "attributes": {"$a": 1}}], [], r"called '\$a'"),
        ([{"id": 1, "attributes": {"a": "x" * 40_000}}], [], "32768 bytes"),
        ([{"id": 1, "attributes": {"a": "\ud800"}}], [], "lone surrogate"),
        ([{"id": 1, "attributes": 5}], [], "give an object"),
        ([{"text": "a", "attributes": dict.fromkeys(map(str, range(127)), 1)}], [], "only 128"),
        ([{"text": "a", "attributes": {"b": v}} for v in (1, True)], [], r"upsert\[1\] has a bool"),
        ([{"id": 1, "attributes": {}}, {"id": 1, "text": "a"}], [], "also replaces"),
        ([{"id": 1, "text": "Lyon"}], ["x", "1"], r"delete\[1\] names '1', which upsert has too"),
        ([], [None], r"delete\[0\] is None"),
        ([], "NY", "must be a list"),
        (b"Lyon", [], "upsert is b'Lyon'"),
        ([], [1, "NY", "the thing", [40, 41]], "would leave no entry"),
    ],
)
def test_one_fault_refuses_the_whole_patch(engine, upsert, delete, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        engine.catalogs.patch("cities", upsert, delete or ["the thing"])
    assert refusal.value.param == ("delete" if delete else "upsert")
    assert read_all(engine.catalogs, "cities") == CITIES
    assert engine.catalogs.describe("cities").version == 1


def test_kinds_must_agree_across_a_large_upload(engine):
    items = [{"token_ids": [40], "attributes": {"a": 1 if n < 8192 else "1"}} for n in range(8200)]
    with pytest.raises(InvalidRequest, match=r"entries\[8192\] has a string as its attribute 'a'"):
        engine.catalogs.put("cities", items)


def test_a_running_request_finishes_on_the_version_that_it_began_with(engine):
    asking = {"beam_width": 5, "logits_processors": [processor("catalog", name="cities")]}
    early, ranked = engine.add("It is", **asking), engine.add_rank("It is", catalog="cities")
    engine.step()
    engine.catalogs.patch("cities", [{"id": 1, "attributes": {"size": 0}}], ["NY"])
    late = engine.add("It is", **asking)
    assert not early.is_over
    engine.run()
    for result, version, size, count in (early, 1, 2.1, 5), (late, 2, 0, 3):
        result = engine.result(result)
        [paris] = [output for output in result.outputs if output.entry == 1]
        assert (result.catalog_version, paris.attributes["size"]) == (version, size)
        assert len(result.outputs) == count
    assert (ranked().catalog_version, len(ranked().results)) == (1, 4)


def test_an_old_version_is_freed_without_waiting_for_the_garbage_collector(engine):
    query = Query(name="cities", filter={"size": 8})
    old = weakref.ref(Scope(query, engine.catalogs, OutputStart()).trie)
    gc.disable()
    try:
        engine.catalogs.patch("cities", ["Lyon"])
        assert old() is None
    finally:
        gc.enable()


def test_versions_rise_through_a_deletion(engine):
    engine.catalogs.delete("cities")
    with pytest.raises(UnknownCatalog):
        engine.catalogs.patch("cities", ["Lyon"])
    assert engine.catalogs.put("cities", ["Lyon"]).version == 3


def test_a_cursor_outlives_patches_and_merges(engine):
    catalogs = engine.catalogs
    catalogs.put("items", {n: [40, n] for n in range(10)})
    first = catalogs.entries("items", limit=4)
    catalogs.patch("items", {2: [41], 10: [42]}, [0, 3, 4])
    catalogs.versions.merge("items")
    rest = catalogs.entries("items", cursor=first.next)
    assert [entry["id"] for entry in first.entries + rest.entries] == [0, 1, 2, 3, *range(5, 11)]
    assert rest.next is None


@pytest.mark.parametrize("limit", [1, 2, 100])
def test_a_search_finds_the_entries_that_hold_all_its_words(engine, monkeypatch, limit):
    monkeypatch.setattr("hornbeam.engine.limits.SEARCHED_ENTRIES", 3)
    monkeypatch.setattr("hornbeam.engine.catalog.entries.matching._SLICE", 2)
    catalogs = engine.catalogs
    note = {"note": "ÜBER (.*) 50%"}
    catalogs.patch("cities", {1: {"attributes": note}, 21: "York", "x": [40, 42]}, ["the thing"])
    entries = read_all(catalogs, "cities")

    def words_of(entry):
        attributes = entry.get("attributes", {})
        strings = [attributes.get("note", ""), *attributes.get("tags", [])]
        return " ".join([str(entry.get("id", "")), entry.get("text", ""), *strings]).lower()

    counts = []
    for search in ["york", " CITY  new ", "1", "über OLD", "(.*)", "%", "(", "thing", "2.1", ""]:
        pages = [catalogs.entries("cities", search=search, limit=limit)]
        while cursor := pages[-1].next:
            pages.append(catalogs.entries("cities", search=search, limit=limit, cursor=cursor))
        words = search.lower().split()
        expected = [entry for entry in entries if all(word in words_of(entry) for word in words)]
        assert [entry for page in pages for entry in page.entries] == expected
        assert max(len(page.entries) for page in pages) <= limit
        counts.append(len(expected))
    assert counts == [3, 1, 2, 1, 1, 1, 1, 0, 0, 6]


def test_a_patch_may_not_outgrow_the_budget_but_may_shrink(rig):
    catalogs = rig(max_catalog_bytes=3000).catalogs
    catalogs.put("items", {n: [40, n] for n in range(20)})
    with pytest.raises(InvalidRequest, match="--max-catalog-bytes"):
        catalogs.patch("items", {n: [41, n] for n in range(20, 60)})
    assert catalogs.patch("items", delete=[0]).entries == 19


@pytest.mark.parametrize("entry", ["a", {"id": "a", "token_ids": [40]}, [40]])
def test_repeats_in_entries_and_exclude_take_linear_memory(engine, entry):
    item = "a" if isinstance(entry, dict) else entry
    catalog = processor("catalog", entries=[entry] * 3000 + ["b"], exclude=[item] * 3000)
    engine.generate("It is", logits_processors=[processor("catalog", name="cities", exclude=[1])])
    tracemalloc.start()
    try:
        result = engine.generate("It is", logits_processors=[catalog])
        assert tracemalloc.get_traced_memory()[1] < 3000 * 3000  # a byte for each pair
    finally:
        tracemalloc.stop()
    assert result.outputs[0].entry == "b"


def test_a_long_entry_is_refused_before_the_others_are_tokenized(engine, monkeypatch):
    spell, counts = spelling.spell_contents, []
    monkeypatch.setattr(
        spelling, "spell_contents", lambda c, *r: counts.append(len(c)) or spell(c, *r)
    )
    with pytest.raises(InvalidRequest, match=r"candidates\[0\] is longer than 1024 tokens"):
        engine.rank("It is", candidates=["zq" * 8000] * 500)
    assert sum(counts) <= 20


def test_closing_ends_a_build(engine):
    closer, read = threading.Thread(target=engine.catalogs.close), []

    def endless():
        closer.start()
        closer.join()
        while True:
            read.append(None)
            yield [40]

    with pytest.raises(Unavailable):
        engine.catalogs.put("cities", endless())
    assert len(read) <= 8192
    assert read_all(engine.catalogs, "cities") == CITIES


def test_a_plain_catalog_needs_no_pyarrow():
    code = """if True:
        import sys
        sys.modules["pyarrow"] = None
        from hornbeam.engine.catalog.store import Catalogs
        from hornbeam.engine.tokenizer.vocabulary import Vocabulary
        catalogs = Catalogs(Vocabulary(None, 9, False), 1 << 20)
        catalogs.put("items", {"a": [1, 2], "b": [3]})
        catalogs.patch("items", {"c": [4]}, ["a"])
        catalogs.versions.merge("items")
        print(*(entry["id"] for entry in catalogs.entries("items").entries))
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "b c\n"

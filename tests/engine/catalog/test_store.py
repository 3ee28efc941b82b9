import pytest

from hornbeam.engine.errors import InvalidRequest, UnknownCatalog
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import processor

OLD, NEW = ["New York City", "New York", "Paris"], ["Lyon", "Nice"]


def asking(name="cities", **args):
    return {"beam_width": 4, "logits_processors": [processor("catalog", name=name, **args)]}


def entries(result):
    return sorted(output.entry for output in result.outputs)


def test_a_named_catalog_equals_its_entries_inline(rig):
    engine = rig()
    engine.catalogs.put("cities", OLD)
    for prompt in "It is", "It is ":
        inline = engine.generate(prompt, **asking(None, entries=OLD))
        assert_same_answer(engine.generate(prompt, **asking()), inline)


def test_a_running_request_finishes_on_the_catalog_that_it_began_with(rig):
    engine = rig(draft_tokens=0)
    engine.catalogs.put("cities", OLD)
    early = engine.add("It is", **asking())
    engine.step()
    engine.catalogs.put("cities", NEW)
    late = engine.add("It is", **asking())
    engine.step()
    engine.catalogs.delete("cities")
    assert not early.is_over and not late.is_over
    engine.run()
    assert entries(engine.result(early)) == sorted(OLD)
    assert entries(engine.result(late)) == NEW
    with pytest.raises(UnknownCatalog):
        engine.add("It is", **asking())


def test_the_old_catalog_serves_during_a_build_and_after_its_failure(rig):
    engine, seen = rig(), []
    engine.catalogs.put("cities", OLD)

    def upload():
        yield from NEW
        seen.append(entries(engine.generate("It is", **asking())))
        yield ""

    with pytest.raises(InvalidRequest, match=r"entries\[2\] is empty"):
        engine.catalogs.put("cities", upload())
    assert seen == [entries(engine.generate("It is", **asking()))] == [sorted(OLD)]


def test_a_large_catalog_keeps_each_id_with_its_tokens(rig):
    engine = rig()
    items = [{"id": n, "token_ids": [10 + n // 100, 10 + n % 100]} for n in range(20_000)]
    assert engine.catalogs.put("items", items).entries == len(items)
    wanted = [0, 8191, 8192, 19_999]
    outputs = engine.generate("It is", **asking("items", end="none", include=wanted)).outputs
    assert {o.entry: o.token_ids for o in outputs} == {n: items[n]["token_ids"] for n in wanted}
    with pytest.raises(InvalidRequest, match=r"entries\[20000\] holds 9999"):
        engine.catalogs.put("items", [*items, [9999]])


def test_only_the_uploaded_prefixes_can_be_asked_for(rig):
    engine = rig()
    engine.catalogs.put("cities", ["Paris"], prefixes=[": "])
    assert engine.generate("It is", **asking(prefix=": ")).outputs[0].text == ": Paris"
    with pytest.raises(InvalidRequest, match=r"prefixes \[': '\], not for ' '"):
        engine.add("It is", **asking())


def test_an_unknown_name_is_refused_with_the_nearest(rig):
    engine = rig()
    engine.catalogs.put("cities", OLD)
    with pytest.raises(UnknownCatalog, match="Did you mean cities"):
        engine.add("It is", **asking("citys"))


def test_catalogs_share_one_budget_and_a_replacement_takes_over_its_share(rig):
    items = [[10 + n // 100, 10 + n % 100, 10] for n in range(1000)]
    size = rig().catalogs.put("first", items).bytes
    engine = rig(max_catalog_bytes=size * 3 // 2)
    engine.catalogs.put("first", items)
    engine.catalogs.put("first", items)
    with pytest.raises(InvalidRequest, match="--max-catalog-bytes"):
        engine.catalogs.put("second", items)
    assert [info.name for info in engine.catalogs.list()] == ["first"]

"""Filters and boosts, on catalogs large enough to span many words of a bitmap."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput
from tests.engine.catalog import model
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import processor
from tests.engine.search.rank.brute_force import true_ranking


def shop(size=700):
    chance = random.Random(0)

    def attributes():
        values = {
            "colour": chance.choice(["red", "green", "", "röd"]),
            "price": chance.choice([0, 1, 2.5, -3, 7, chance.uniform(-1, 1)]),
            "sale": chance.random() < 0.1,
            "tags": chance.sample("abc", chance.randrange(3)),
        }
        return {name: value for name, value in values.items() if chance.random() < 0.8}

    codes = chance.sample(range(5**5), size)
    tokens = [[40 + code // 5**level % 5 for level in range(5)] for code in codes]
    return [{"id": n, "token_ids": t, "attributes": attributes()} for n, t in enumerate(tokens)]


ITEMS = shop()


@pytest.fixture(scope="module")
def engine(rig):
    engine = rig()
    engine.catalogs.put("items", ITEMS)
    return engine


@pytest.fixture(scope="module")
def truth(tiny):
    return true_ranking(tiny(), PROMPT, ITEMS, "none")[0]


def test_filtered_and_boosted_results_are_the_true_best(engine, truth):
    ids = st.integers(0, len(ITEMS) - 1)

    @settings(max_examples=60)
    @given(
        st.none() | model.filters(model.VALUES),
        model.boosts(model.VALUES, ids),
        st.lists(st.sampled_from([t.entry for t in truth[:20]])),
        st.none() | st.integers(5, 60),
    )
    def check(filter, boost, exclude, max_rows):
        scores = {
            t.entry: t.logprob + model.boost_of(boost, ITEMS[t.entry])
            for t in truth
            if model.matches(filter or {}, ITEMS[t.entry]["attributes"]) and t.entry not in exclude
        }
        args = {"filter": filter, "boost": boost, "exclude": exclude, "max_rows": max_rows}
        if not scores:
            with pytest.raises(NoLegalOutput):
                engine.rank(PROMPT, catalog="items", **args)
            return
        result = engine.rank(PROMPT, catalog="items", **args)
        best = sorted(scores.values(), reverse=True)[: result.proven]
        assert [r.score for r in result.results[: result.proven]] == pytest.approx(best, abs=1e-3)
        assert all(r.score == pytest.approx(scores[r.entry], abs=1e-3) for r in result.results)
        assert max_rows or result.proven == min(10, len(scores))

    check()


def test_a_large_boost_lifts_the_last_entry_to_the_first_place(engine, truth):
    plain = engine.rank(PROMPT, catalog="items", n=3)
    last = truth[-1]
    result = engine.rank(PROMPT, catalog="items", n=3, boost=[{"entries": [last.entry], "by": 99}])
    assert [r.entry for r in result.results] == [last.entry, truth[0].entry, truth[1].entry]
    assert result.results[0].logprob == pytest.approx(last.logprob, abs=1e-4)
    assert result.proven == 3
    assert result.usage.rows <= plain.usage.rows + 5  # It costs the rows of its own path.


def test_a_boost_of_entries_that_the_filter_rules_out_costs_no_rows(engine):
    args = {"catalog": "items", "filter": {"sale": False}}
    boosted = engine.rank(PROMPT, boost=[{"attribute": "sale", "by": 1000}], **args)
    assert boosted.usage.rows == engine.rank(PROMPT, **args).usage.rows


@pytest.mark.parametrize("beside", [[], [processor("catalog", name="items", end="none")]])
def test_beams_under_a_filter_all_come_back(engine, truth, beside):
    """Beside another catalog, it is Python that walks the second."""
    wanted = {"sale": True, "tags": {"$in": ["a", "b"]}}
    legal = [t.entry for t in truth if model.matches(wanted, ITEMS[t.entry]["attributes"])]
    catalog = processor("catalog", name="items", end="none", filter=wanted)
    result = engine.generate(PROMPT, beam_width=len(legal), logits_processors=[*beside, catalog])
    assert [output.entry for output in result.outputs] == legal
    assert [o.attributes for o in result.outputs] == [ITEMS[n]["attributes"] for n in legal]


def test_candidates_take_filters_and_boosts_too(engine):
    candidates = {"x": {"text": "Paris", "attributes": {"n": 1}}, "y": "is", "z": "the"}
    args = {"filter": {"n": {"$ne": 1}}, "boost": [{"entries": ["y"], "by": -500}]}
    result = engine.rank(PROMPT, candidates=candidates, **args)
    assert [(r.entry, r.attributes) for r in result.results] == [("z", {}), ("y", {})]
    assert result.catalog_version is None


def nested(depth):
    return {"$and": [nested(depth - 1)]} if depth else {"sale": True}


@pytest.mark.parametrize(
    ("filter", "words"),
    [
        ({"color": "red"}, "'color', which no entry has. Did you mean colour"),
        ({"price": "2"}, r"filter.price compares 'price', which holds numbers, with '2'"),
        ({"price": True}, "holds numbers, with True"),
        ({"sale": 1}, "holds booleans, with 1"),
        ({"colour": {"$lt": None}}, "holds strings, with None"),
        ({"colour": {"$exists": 1}}, "must be true or false"),
        ({"sale": {"$lt": True}}, "needs an order"),
        ({"tags": ["a"]}, r"use \$in"),
        ({"tags": {"$in": "a"}}, "must be a list"),
        ({"price": {"lt": 2}}, r"has 'lt'; use one of \$eq"),
        ({"price": {}}, "needs a value"),
        ({"price": 2**60}, r"2\^53"),
        ({"$not": {}}, r"'\$not' where an attribute"),
        ({"$or": []}, "one or more"),
        ({"$or": [{"sale": True}, 5]}, r"filter.\$or\[1\] must be an object"),
        (nested(9), "nest 8 deep"),
        ({"$or": [{}] * 65}, "64 conditions"),
        ({"price": {"$in": [1] * 10_001}}, "10000 values"),
        ({"colour": "x" * 300_000}, "262144 characters"),
    ],
)
def test_a_bad_filter_is_refused_by_name(engine, filter, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        engine.rank(PROMPT, catalog="items", filter=filter)
    assert refusal.value.param == "filter"


@pytest.mark.parametrize(
    ("boost", "words"),
    [
        ([{"entries": [1]}], r"boost\[0\] is .* give an object with by"),
        ([{"entries": [1], "attribute": "price", "by": 1}], "one of entries, filter and attribute"),
        ([{"entries": [1], "by": 1, "weight": 2}], "weight"),
        ([{"entries": [1], "by": "1"}], r"boost\[0\].by must be a number"),
        ([{"entries": [1], "by": float("nan")}], "must be a number"),
        ([{"entries": 1, "by": 1}], "must be a list"),
        ([{"entries": [1, 2.5], "by": 1}], r"boost\[0\].entries\[1\] is 2.5"),
        ([{"attribute": "colour", "by": 1}], "needs numbers"),
        ([{"attribute": "cost", "by": 1}], "which no entry has"),
        ([{"entries": [], "by": 1}, {"filter": {"price": "1"}, "by": 1}], r"boost\[1\].filter"),
        ([{"entries": [1], "by": 1}] * 33, "at most 32"),
        ({"entries": [1], "by": 1}, "must be a list"),
    ],
)
def test_a_bad_boost_is_refused_by_name(engine, boost, words):
    with pytest.raises(InvalidRequest, match=words) as refusal:
        engine.rank(PROMPT, catalog="items", boost=boost)
    assert refusal.value.param == "boost"

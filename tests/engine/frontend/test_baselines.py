"""When a baseline is computed, who shares it, and what it holds. `test_rules.py` has its values."""

import asyncio
from dataclasses import replace
from statistics import fmean

import pytest

from hornbeam.engine import Chat, Engine, Options, RankParams, limits
from hornbeam.engine.errors import InvalidRequest
from hornbeam.engine.inputs.intake import Intake
from tests.engine.oracles import assert_ranked_as

PROMPT, TYPICAL = "It is", ["The sky is", "A", "My name is", "Once upon a time"]
LABELS = {"a": "Paris", "b": "New York", "c": "blue"}
PARAMS = RankParams(candidates=LABELS, baseline=TYPICAL)


@pytest.fixture
def engine(tiny):
    with Engine(tiny(), Options(dtype="float64", cache_tokens=1024, max_queue=8)) as engine:
        yield engine


def extra_rows(engine, call):
    """The rows that a call's rankings did not spend themselves."""
    engine.on_step = (rows := []).append
    results = call()
    return sum(rows) - sum(result.usage.rows for result in results)


def computes(engine, params, tenant=""):
    async def rank():
        [job] = await engine.submit_all([PROMPT], params, tenant=tenant)
        return [await job.result()]

    return extra_rows(engine, lambda: asyncio.run(rank())) > 0


def assert_calibrated(engine, prompt, params):
    plain = replace(params, baseline=None)
    after = [
        {r.entry: r.logprob for r in engine.rank_sync(p, plain).results} for p in params.baseline
    ]
    own = engine.rank_sync(prompt, plain).results
    expected = {r.entry: r.logprob - fmean(each[r.entry] for each in after) for r in own}
    assert {r.entry: r.score for r in engine.rank_sync(prompt, params).results} == pytest.approx(
        expected, abs=1e-4
    )


def test_each_prompt_of_a_baseline_is_read_as_its_own_request_would_be(engine):
    prompts = ["It is", "It is ", 'He said "', "It is Pa", [7, 8]]
    engine.catalogs.put("labels", LABELS)
    for source in {"candidates": LABELS}, {"catalog": "labels"}:
        assert_calibrated(engine, "It is Ne", RankParams(**source, baseline=prompts))
    for prefixes in ["", " "], [""]:
        engine.catalogs.put("labels", LABELS, prefixes)
        assert_calibrated(engine, "It is ", RankParams(catalog="labels", baseline=["It was "]))


def test_a_baseline_that_would_score_another_end_is_refused_unless_the_end_is_given(engine):
    chat = Chat([{"role": "user", "content": "Where?"}])
    with pytest.raises(InvalidRequest, match=r"baseline\[1\]: .*both chats or both text"):
        engine.rank_sync(chat, replace(PARAMS, baseline=[chat, "It is"]))
    assert_calibrated(engine, chat, replace(PARAMS, baseline=[chat, "It is"], end="eos"))


def test_its_own_rankings_take_no_places_in_the_queue(tiny):
    waiting = []
    with Engine(tiny(), Options(cache_tokens=64, max_queue=2)) as engine:
        engine.on_step = lambda _: waiting.append(engine.stats().requests_waiting)
        engine.rank_sync(PROMPT, replace(PARAMS, baseline=[[7 + n] * 40 for n in range(20)]))
    assert max(waiting) == 1


def test_a_patch_while_it_is_computed_changes_nothing_for_the_request(engine, monkeypatch):
    params, prepare = RankParams(catalog="labels", baseline=TYPICAL), Intake.prepare_baseline
    engine.catalogs.put("labels", LABELS)
    expected = engine.rank_sync(PROMPT, replace(params, cache_salt="apart")).results

    def after_a_patch(*arguments):
        engine.catalogs.patch("labels", upsert={"d": "green"}, delete=["a"])
        return prepare(*arguments)

    monkeypatch.setattr(Intake, "prepare_baseline", after_a_patch)
    assert_ranked_as(engine.rank_sync(PROMPT, params).results, expected)


def test_it_is_kept_even_if_its_first_request_gives_up_at_once(engine):
    async def main():
        first, second = (asyncio.create_task(engine.rank(PROMPT, PARAMS)) for _ in range(2))
        while sum(kept.users for kept in engine._baselines._kept.values()) < 2 and not first.done():
            await asyncio.sleep(0)
        first.cancel()
        await second

    asyncio.run(main())
    assert not computes(engine, PARAMS)


def test_it_is_computed_once_even_for_requests_that_fill_the_queue(engine):
    once = sum(engine.rank_sync(p, replace(PARAMS, baseline=None)).usage.rows for p in TYPICAL)
    assert extra_rows(engine, lambda: engine.rank_many([PROMPT] * 30, [PARAMS] * 30)) == once
    assert not computes(
        engine, replace(PARAMS, n=1, exclude=["a"], boost=[{"entries": ["b"], "by": 1}])
    )


@pytest.mark.parametrize(
    "changes",
    [
        {"baseline": TYPICAL[1:]},
        {"candidates": LABELS | {"c": "red"}},
        {"softmax_over": "catalog"},
        {"end": "eos"},
        {"prefix": ""},
        {"truncate_prompt_tokens": 1},
        {"cache_salt": "a"},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_whatever_changes_its_values_or_its_owner_gives_another(engine, changes):
    assert computes(engine, PARAMS)
    assert computes(engine, replace(PARAMS, **changes))
    assert computes(engine, PARAMS, tenant="another key")
    assert not computes(engine, PARAMS)


def test_it_outlasts_a_patch_of_attributes_but_not_one_of_entries(engine):
    params = RankParams(catalog="labels", baseline=TYPICAL)
    engine.catalogs.put("labels", LABELS)
    assert computes(engine, params)
    engine.catalogs.patch("labels", upsert=[{"id": "a", "attributes": {"stock": 3}}])
    assert not computes(engine, params)
    engine.catalogs.patch("labels", upsert=[{"id": "d", "text": "green"}], delete=["a"])
    assert computes(engine, params)
    assert_calibrated(engine, PROMPT, params)


def test_a_request_goes_on_from_where_a_cancelled_one_stopped(engine, monkeypatch):
    monkeypatch.setattr("hornbeam.engine.frontend.baselines._ENTRIES_AT_ONCE", 0)
    params = replace(PARAMS, baseline=[[7 + n] for n in range(100)])

    async def give_up():
        first = asyncio.create_task(engine.rank(PROMPT, params))
        while engine.stats().prompt_tokens < 3:
            await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])

    asyncio.run(give_up())
    assert computes(engine, params)
    assert engine.stats().prompt_tokens < 100 + 2 + len(
        engine.vocabulary.encode_prompt(PROMPT, True)
    )
    assert_calibrated(engine, PROMPT, params)


def test_the_oldest_go_when_memory_is_full_and_a_refused_one_takes_none(engine, monkeypatch):
    assert computes(engine, PARAMS)
    size = engine.stats().baseline_bytes
    assert size > 4 * len(TYPICAL) * len(LABELS)
    monkeypatch.setattr(limits, "BASELINE_BYTES", 2 * size)
    others = [replace(PARAMS, cache_salt=salt) for salt in "ab"]
    assert [computes(engine, p) for p in (others[0], PARAMS, others[1], PARAMS)] == [1, 0, 1, 0]
    with pytest.raises(InvalidRequest, match=r"baseline\[4\]: The prompt is too long") as refusal:
        engine.rank_sync(PROMPT, replace(PARAMS, baseline=[*TYPICAL, [7] * 600]))
    assert (refusal.value.param, engine.stats().baseline_bytes) == ("baseline", 2 * size)
    assert [computes(engine, p) for p in others[::-1]] == [0, 1]

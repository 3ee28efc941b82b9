"""Work and memory in proportion to a request, counted and never timed."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hornbeam.engine import Engine, HornbeamError, Options, Params, RankParams, limits
from hornbeam.engine.catalog.entries.attributes import Columns
from hornbeam.engine.frontend import lanes
from hornbeam.engine.frontend.budget import ByteBudget
from hornbeam.engine.inputs import cost as costs
from hornbeam.engine.inputs.cost import FREE, cost_of
from hornbeam.engine.model.logits import Logits
from hornbeam.engine.processors.automaton import Automaton
from hornbeam.engine.processors.bans import NoRepeatNgram
from hornbeam.engine.processors.grammar import trial_compiler
from hornbeam.engine.processors.registry import Registry
from tests.engine.oracles import assert_same_answer
from tests.server import wait_for

PROMPTS = ["The capital", "of France", "New York ", "is not ", [40, 41, 40], [7, 7]]


def spec(name, /, **args):
    return {"name": name, "args": args}


def halve(input_ids, scores):
    return scores / 2


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(tiny(), Options(dtype="float64", cache_tokens=8192)) as engine:
        yield engine


@pytest.mark.parametrize(
    "processor",
    [
        spec("catalog", entries=["Paris", "New York", "the thing"]),
        spec("regex", pattern="[a-f]{3}"),
        spec("require", phrases=["Paris"]),
        spec("no_repeat_ngram", size=1),
        spec("bad_words", words=["capital of", "e"]),
        spec("force_prefix", text="the"),
    ],
    ids=lambda processor: processor["name"],
)
def test_prompts_share_what_they_can_and_get_their_own_answers(engine, processor, monkeypatch):
    params = Params(beam_width=3, max_tokens=8, stop="zz", logits_processors=[processor])
    calls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: calls.update([name]) or original(*a))

    async def together(copies):
        calls.clear()
        jobs = await engine.submit_all(PROMPTS * copies, params)
        return [await job.result() for job in jobs], calls.copy()

    count(Registry, "build")
    count(Automaton, "__init__")
    (_, once), (results, thrice) = asyncio.run(together(1)), asyncio.run(together(3))
    assert once == thrice
    assert once["build"] < len(PROMPTS)
    for prompt, result in zip(PROMPTS, results[-len(PROMPTS) :], strict=True):
        assert_same_answer(result, asyncio.run(engine.generate(prompt, params)))


def test_of_several_no_repeat_ngrams_only_the_shortest_reads_the_prompt(rig, monkeypatch):
    def generate(*sizes):
        processors = [spec("no_repeat_ngram", size=size) for size in sizes]
        params = {"beam_width": 3, "max_tokens": 9, "allowed_token_ids": [5, 6, 7, 8, 9]}
        return rig().generate([5, 6, 7, 5, 8, 5], logits_processors=processors, **params)

    alone, lengths, read = generate(2), [], NoRepeatNgram._read
    monkeypatch.setattr(NoRepeatNgram, "_read", lambda p, h: lengths.append(len(h)) or read(p, h))
    assert_same_answer(generate(4, 2, 3, 2), alone)
    assert lengths == [0, 6, 0, 0]


@pytest.mark.parametrize("processors", [[], ["halve"]])
def test_samples_go_in_pieces_and_stay_the_same(rig, monkeypatch, processors):
    def sample(**options):
        engine = rig(plugins={"halve": f"{__file__}:halve@numpy"}, **options)
        params = {"n": 50, "temperature": 1, "seed": 1, "max_tokens": 3}
        return engine.generate([40, 41], logits_processors=processors, **params)

    def noting_size(*args, **more):
        values, places = take(*args, **more)
        sizes.append(len(values))
        return values, places

    whole, sizes, take = sample(), [], Logits.take
    monkeypatch.setattr(Logits, "take", noting_size)
    # A sampled row takes room three times: as the model gave it, edited, and as it is reported.
    assert_same_answer(sample(max_logits_bytes=16 * 3 * 4 * 325), whole)
    assert max(sizes) == 16


def test_a_stream_under_diverse_groups_grows_in_proportion_to_its_length(rig):
    def characters(tokens):
        groups = {"beam_width": 4, "beam_groups": 4, "diversity_penalty": 100}
        early, _, _ = rig().stream([40], max_tokens=tokens, ignore_eos=True, **groups)
        return sum(len(beam.text) for progress in early for beam in progress.beams)

    # Each update repeats every group's text, so one at each step would make this 25 times.
    assert characters(500) < 8 * characters(100)


def test_the_prefix_cache_keeps_only_a_digest_of_a_salt(engine):
    def cached(salt):
        params = Params(max_tokens=1, cache_salt=salt)
        return asyncio.run(engine.generate([9] * 20, params)).usage.cached_tokens

    assert [cached("s" * 100_000 + end) for end in "aba"] == [0, 0, 19]
    assert (
        max(
            len(namespace.salt) for namespace, _ in engine._thread.core.slots.prefixes.root.children
        )
        == 32
    )


def test_only_a_request_with_nothing_to_build_or_scan_is_prepared_on_the_loop(engine):
    parts = engine.vocabulary, None

    def cost(**args):
        params = Params(logits_processors=[spec("catalog", **args)])
        return cost_of([[5, 6]], params, *parts)

    def ranking(**fields):
        return cost_of([[5]], RankParams(catalog="a", **fields), *parts)

    assert cost(name="a", exclude=[1, "b"]) is FREE
    for args in {"entries": ["a"]}, {"name": "a", "filter": {}}, {"exclude": [1] * 1000}:
        assert cost(**args).work
    assert ranking(exclude=[1, "b"]) is FREE
    assert ranking(filter={"price": 1}).work
    assert ranking(boost=[{"attribute": "price", "by": 1}]).work
    assert ranking(max_per={"price": 1}).work
    assert ranking(softmax_over="level").work
    assert ranking(softmax_over="catalog", baseline=[[5] * 100] * 8) is FREE
    assert ranking(baseline=[[5] * 100] * 80).work


@pytest.fixture
def shop(engine):
    entries = [
        {"id": n, "token_ids": [5 + n // 50, 5 + n % 50], "attributes": dict.fromkeys("abcdef", n)}
        for n in range(2000)
    ]
    engine.catalogs.put("shop", entries)

    def rank(**fields):
        result = engine.rank_sync([5], RankParams(catalog="shop", n=5, **fields))
        return sorted(found.entry for found in result.results)

    return rank


@pytest.fixture
def compared(monkeypatch):
    """The thread and the number of rows of each comparison that a filter has made."""
    made, compare = [], Columns.compare

    def noting(columns, *test):
        passes = compare(columns, *test)
        made.append((threading.current_thread().name, len(passes)))
        return passes

    monkeypatch.setattr(Columns, "compare", noting)
    return made


def test_only_a_long_scan_waits_for_the_threads_of_heavy_work(engine, shop, compared, monkeypatch):
    monkeypatch.setattr(costs, "_LIGHT_SCAN", 200_000)
    long = {"$or": [{"a": n} for n in range(63)], "b": {"$lt": 3}}
    assert shop(filter=long) == [0, 1, 2]
    assert compared[-1][0].startswith("hornbeam-heavy")
    beams = Params(logits_processors=[spec("catalog", name="shop", filter=long | {"b": 7})])
    assert engine.generate_sync([5], beams).outputs[0].entry == 7

    monkeypatch.setattr(lanes.HEAVY_PREPARING, "run", None)
    assert shop(filter=long) == [0, 1, 2]
    assert shop(filter={"a": 9}, boost=[{"attribute": "b", "by": 1}]) == [9]


def test_a_patch_makes_no_filter_scan_the_catalog_again(engine, shop, compared):
    few = {"a": {"$lt": 3}}
    assert shop(filter=few) == [0, 1, 2]
    engine.catalogs.patch("shop", [{"id": 1, "attributes": {"b": -1}}])
    assert (shop(filter=few), len(compared)) == ([0, 1, 2], 1)
    engine.catalogs.patch("shop", [{"id": 9, "attributes": {"a": 0}}])
    assert shop(filter=few) == [0, 1, 2, 9]
    engine.catalogs.patch("shop", [{"id": "new", "token_ids": [4], "attributes": {"a": 5}}], [0])
    assert shop(filter=few) == [1, 2, 9]
    engine.catalogs.versions.merge("shop")
    assert shop(filter=few) == [1, 2, 9]
    assert [rows for _, rows in compared] == [2000, 2, 3]


def test_boosts_share_their_columns_and_count_the_new_ones(engine, shop, monkeypatch):
    monkeypatch.setattr(costs, "_SMALL_TABLES", 10_000)
    monkeypatch.setattr("hornbeam.engine.catalog.index.scans._CACHED_ATTRIBUTES", 1 - limits.CAPS)
    params = RankParams(catalog="shop", boost=[{"attribute": name, "by": 1} for name in "abcdef"])

    async def reserved():
        jobs = await engine.submit_all([[5]], params, held=(held := []))
        return jobs, held

    async def main():
        (first, held), (second, none) = await reserved(), await reserved()
        assert (await first[0].result()).results == (await second[0].result()).results
        amounts = [sum(lease.amount for lease in each) for each in (held, none)]
        for lease in held:
            lease.release()
        return amounts

    first, second = asyncio.run(main())
    assert (first >= 4 * 8 * 2000, second) == (True, 0)  # Its earlier tries left two in the cache.


HEAVY_ENTRIES = [
    {"text": "Paris", "attributes": {"tags": ["a"] * 10_000}},
    {"text": "Paris", "id": "x" * 2**20},
]


@pytest.mark.parametrize("entry", HEAVY_ENTRIES, ids=["attribute", "id"])
def test_a_response_that_would_repeat_a_large_entry_too_often_is_refused(engine, entry):
    def sample(n):
        params = Params(n=n, temperature=1, logits_processors=[spec("catalog", entries=[entry])])
        return engine.generate_sync("a", params).outputs

    assert [output.attributes for output in sample(2)] == [entry.get("attributes")] * 2
    with pytest.raises(HornbeamError, match=r"ids and attributes .* MiB") as refusal:
        sample(limits.SAMPLES)
    assert refusal.value.param == "n"


def test_one_large_entry_does_not_count_for_every_result(engine, shop, monkeypatch):
    engine.catalogs.patch("shop", [{"id": 0, "attributes": HEAVY_ENTRIES[0]["attributes"]}])
    everything = RankParams(catalog="shop", n=2000)
    assert len(engine.rank_sync([5], everything).results) == 2000
    monkeypatch.setattr(limits, "RESPONSE_ENTRY_BYTES", 1 << 20)
    with pytest.raises(HornbeamError, match="ids and attributes"):
        engine.rank_sync([5], everything)


def test_large_searches_take_turns_and_small_ones_pass_them(engine, monkeypatch):
    monkeypatch.setattr(engine.admission, "_searches", ByteBudget(1))
    monkeypatch.setattr(costs, "_SMALL_FOOTPRINT", 5000)
    large = Params(beam_width=20, max_tokens=2)

    async def main():
        await engine.submit_all([[5]], large, held=(held := []))
        second = asyncio.create_task(engine.generate([5], large))
        await engine.generate([5], Params(max_tokens=8))
        assert (second.done(), engine.stats().requests_waiting) == (False, 1)
        held[0].release()
        await second
        await engine.generate([5], large)

    asyncio.run(main())


def test_grammar_compilers_are_few_and_leave_when_idle(monkeypatch):
    started, start = [], trial_compiler.TrialCompilers._start

    def note(self):
        started.append(child := start(self))
        return child

    monkeypatch.setattr(trial_compiler.TrialCompilers, "_start", note)
    pool = trial_compiler.TrialCompilers(2, [b"a", b"\xff<end>"], {}, 60)
    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(pool.survives, [f'start: "{"a" * n}"' for n in range(1, 33)]))
    assert 1 <= len(started) <= 2
    monkeypatch.setattr(trial_compiler, "IDLE_SECONDS", 0)
    assert pool.survives('start: "a"')
    wait_for(lambda: not any(psutil.pid_exists(child.pid) for child in started))


def test_a_budget_serves_in_order_and_loses_nothing_to_a_cancelled_wait():
    async def main():
        budget = ByteBudget(10)
        first = await budget.take(6)
        large, small = (asyncio.create_task(budget.take(size)) for size in (99, 4))
        await asyncio.sleep(0.01)
        assert not (large.done() or small.done())
        large.cancel()
        for lease in await small, first, first:
            lease.release()
        assert (await budget.take(99)).amount == 10

    asyncio.run(main())

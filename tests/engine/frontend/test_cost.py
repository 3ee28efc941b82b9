"""Work and memory in proportion to a request, counted and never timed."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hornbeam.engine import Engine, Options, Params, RankParams
from hornbeam.engine.frontend.budget import ByteBudget
from hornbeam.engine.frontend.cost import FREE, cost_of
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
    with Engine(tiny(), Options(dtype="float64", cache_tokens=2048)) as engine:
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
    assert_same_answer(sample(max_logits_bytes=16 * 4 * 325), whole)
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
    parts = engine.vocabulary, engine.catalogs, engine._intake.histories

    def cost(**args):
        params = Params(logits_processors=[spec("catalog", **args)])
        return cost_of([[5, 6]], params, *parts)

    def ranking(**fields):
        return cost_of([[5]], RankParams(catalog="a", **fields), *parts)

    assert cost(name="a", exclude=[1, "b"]) is FREE
    for args in {"entries": ["a"]}, {"name": "a", "filter": {}}, {"exclude": [1] * 1000}:
        assert cost(**args).work
    engine.catalogs.put("a", [{"token_ids": [7], "attributes": {"price": 1}}])
    assert ranking().work  # The first ranking finds the aliases.
    engine.rank_sync([5], RankParams(catalog="a"))
    assert ranking(exclude=[1, "b"]) is FREE
    assert ranking(filter={"price": 1}).work
    assert ranking(boost=[{"attribute": "price", "by": 1}]).work
    assert ranking(max_per={"price": 1}).work
    assert ranking(softmax_over="level").work
    assert ranking(softmax_over="catalog", baseline=[[5] * 100] * 8) is FREE
    assert ranking(baseline=[[5] * 100] * 80).work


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

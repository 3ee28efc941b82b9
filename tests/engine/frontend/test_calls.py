"""The engine as a script or a notebook calls it."""

import asyncio
import gc
import io
import signal
import threading
import weakref
from dataclasses import replace

import numpy as np
import pandas
import pandas as pd
import pytest
import torch

from hornbeam.engine import (
    Chat,
    Engine,
    History,
    HornbeamError,
    Options,
    Params,
    RankParams,
    limits,
    to_dataframe,
)
from hornbeam.engine.frontend import blocking
from tests.engine.rig import processor
from tests.engine.search.rank.brute_force import true_ranking
from tests.server import wait_for

PROMPTS = [[40, 41, 300], [7, 99, 12], [5, 6, 7]]
TOKENS = [[10, 20], [10, 21], [11, 20], [12, 22]]
ENTRIES = [{"id": number, "token_ids": tokens} for number, tokens in enumerate(TOKENS)]
BEAMS = Params(beam_width=3, max_tokens=4)


@pytest.fixture(scope="module")
def seen():
    return []


@pytest.fixture(scope="module")
def engine(tiny, seen):
    def keep(input_ids, scores, anything):
        seen.append(anything)
        return scores

    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 4:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return scores

    plugins = {"keep": keep, "interrupt": interrupt}
    options = Options(dtype="float64", cache_tokens=np.int64(1024), max_queue=2, plugins=plugins)
    with Engine(tiny(), options) as engine:
        engine.catalogs.put("items", ENTRIES)
        yield engine


def tokens(result):
    return [output.token_ids for output in result.outputs]


def entries(ranking):
    return [result.entry for result in ranking.results]


def in_catalog(**args):
    return [{"name": "catalog", "args": {"name": "items", "end": "none", **args}}]


def test_blocking_calls_answer_as_awaited_ones_even_inside_a_loop(engine):
    async def as_in_a_notebook():
        awaited = [tokens(await engine.generate(prompt, BEAMS)) for prompt in PROMPTS]
        assert tokens(engine.generate_sync(PROMPTS[0], BEAMS)) == awaited[0]
        # There are more of these than max_queue has room for.
        assert list(map(tokens, engine.generate_many(PROMPTS * 4, BEAMS))) == awaited * 4

    asyncio.run(as_in_a_notebook())
    assert engine.generate_many([]) == []


def test_many_rankings_take_params_for_each(engine, tiny):
    truths = [[t.entry for t in true_ranking(tiny(), p, ENTRIES, "none")[0]] for p in PROMPTS]
    each = (RankParams(catalog="items", exclude=[truth[0]]) for truth in truths)
    assert list(map(entries, engine.rank_many(np.array(PROMPTS), each))) == [t[1:] for t in truths]
    assert entries(engine.rank_sync(PROMPTS[0], RankParams(catalog="items"))) == truths[0]


def test_rankings_that_share_their_params_equal_brute_force(tiny):
    prompts = np.random.default_rng(0).integers(3, 300, (70, 3)).tolist()
    with Engine(tiny(), Options(dtype="float64", cache_tokens=1024)) as engine:
        engine.catalogs.put("items", ENTRIES)
        rankings = engine.rank_many(prompts, RankParams(catalog="items"))
        prompts[41] = [9999]
        with pytest.raises(HornbeamError, match=r"^prompts\[41\]: prompt holds token id 9999"):
            engine.rank_many(prompts, RankParams(catalog="items"))
        wait_for(lambda: engine.stats().cache_tokens_used == 0)
    for at in 0, 31, 32, 69:
        truth = true_ranking(tiny(), prompts[at], ENTRIES, "none")[0]
        assert entries(rankings[at]) == [each.entry for each in truth]


def test_a_call_that_exits_leaves_later_ones_working(engine):
    async def leave():
        raise SystemExit

    with pytest.raises(SystemExit):
        blocking.wait_for(leave())
    assert len(engine.generate_sync(PROMPTS[0], BEAMS).outputs) == 3


def test_a_job_that_outlives_its_loop_does_not_keep_a_closed_engine(tiny):
    with Engine(tiny(), Options(dtype="float64", cache_tokens=1024)) as engine:
        asyncio.run(engine.submit(PROMPTS[0], Params(max_tokens=500, ignore_eos=True)))
    closed = weakref.ref(engine)
    del engine
    gc.collect()
    assert closed() is None


def test_an_error_names_its_prompt_and_cancels_the_others(engine):
    endless = Params(max_tokens=500, ignore_eos=True)
    with pytest.raises(HornbeamError, match=r"prompts\[1\]: prompt holds token id 9999"):
        engine.generate_many([[5], [9999], [6]], endless)
    assert engine.stats().requests_waiting == 0


@pytest.fixture
def interruptible():
    """A shell's background job ignores SIGINT, and the tests may be run as one."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
def test_an_interrupt_frees_the_request(engine):
    params = Params(max_tokens=500, ignore_eos=True, logits_processors=["interrupt"])
    with pytest.raises(KeyboardInterrupt):
        engine.generate_sync(PROMPTS[0], params)
    wait_for(lambda: engine.stats().cache_tokens_used == 0)
    assert engine.stats().requests_running == 0
    assert len(engine.generate_sync(PROMPTS[0], BEAMS).outputs) == 3


@pytest.mark.parametrize(
    "form",
    [np.array, torch.tensor, tuple, pandas.Series, lambda items: list(np.array(items))],
    ids=["array", "tensor", "tuple", "series", "NumPy's integers"],
)
def test_arrays_stand_for_lists(engine, form):
    def answers(form):
        lists = {"beam_width": form([2, 3]), "allowed_token_ids": form([10, 11, 20, 21, 22])}
        params = Params(**lists, n=form([2])[0], logits_processors=in_catalog(exclude=form([0])))
        candidates = [form(each) for each in TOKENS]
        rankings = [
            RankParams(catalog="items", include=form([0, 2, 3]), exclude=form([2])),
            RankParams(candidates=candidates, exclude=[form(TOKENS[1])]),
            RankParams(catalog="items", boost=[{"entries": form([3]), "by": form([50])[0]}]),
        ]
        ranked = engine.rank_many([form(PROMPTS[0])] * 3, rankings)
        return tokens(engine.generate_sync(form(PROMPTS[0]), params)), list(map(entries, ranked))

    generated, (included, inline, boosted) = answers(form)
    assert (generated, [included, inline, boosted]) == answers(list)
    assert sorted(generated) == [[10, 21], [11, 20]]
    assert (sorted(included), len(inline), boosted[0]) == ([0, 3], 3, 3)


def test_sets_matrices_and_a_tokenizers_batch_of_one(engine):
    prompt = torch.tensor(PROMPTS[:1])
    ranking = engine.rank_sync(prompt, RankParams(catalog="items", exclude={0, np.int32(1)}))
    assert sorted(entries(ranking)) == [2, 3]
    ranking = engine.rank_sync(prompt, RankParams(candidates=torch.tensor(TOKENS)))
    assert sorted(entries(ranking)) == TOKENS
    params = Params(logit_bias={np.int64(12): np.float32(99)}, logits_processors=in_catalog())
    assert tokens(engine.generate_sync(prompt, params)) == [[12, 22]]
    params = Params(logits_processors=in_catalog(include={2}))
    assert tokens(engine.generate_sync(prompt, params)) == [[11, 20]]


def test_a_plugins_open_argument_stays_a_tensor(engine, seen):
    weights = torch.ones(3)
    keep = {"name": "keep", "args": {"anything": weights}}
    engine.generate_sync([5], Params(max_tokens=1, logits_processors=[keep]))
    assert seen[-1] is weights


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda e: asyncio.run(e.generate(["a", "b"])), "generate_many"),
        (lambda e: e.generate_sync([{"role": "user", "content": "a"}]), r"Chat\(messages\)"),
        (lambda e: e.generate_sync(None), "A prompt is"),
        (lambda e: e.generate_sync(b"ab"), "A prompt is"),
        (lambda e: e.generate_sync({5, 6}), "A prompt is"),
        (lambda e: e.generate_sync([5.5]), "A prompt is"),
        (lambda e: e.generate_sync(np.array(PROMPTS)), "generate_many"),
        (lambda e: e.generate_sync("a", {"beam_width": 2}), r"must be Params\("),
        (lambda e: e.rank_sync("a", ["b", "c"]), r"must be RankParams\("),
        (lambda e: e.generate_many("one prompt"), "a list of prompts"),
        (lambda e: e.generate_many(PROMPTS, [BEAMS]), "3 prompts and 1 params"),
        (
            lambda e: e.generate_sync("a", Params(logits_processors=in_catalog(end=np.ones(2)))),
            "end",
        ),
        (lambda e: Params(beam_width="4"), "beam_width must be an integer or a list"),
        (lambda e: Params(max_tokens=2.5), "max_tokens must be an integer"),
        (lambda e: Params(temperature=None), "temperature must be a number"),
        (lambda e: Params(stop=[1]), "stop must be a string or a list"),
        (lambda e: Params(ignore_eos="no"), "ignore_eos must be True or False"),
        (lambda e: Params(logit_bias={"a": 1}), "logit_bias must be a mapping"),
        (lambda e: Params(logits_processors="regex"), "logits_processors must be a list"),
        (lambda e: RankParams(candidates="ab"), "candidates must be a list"),
        (lambda e: RankParams(catalog=TOKENS), "catalog must be a string"),
        (lambda e: Chat("hello"), "messages must be a list"),
        (lambda e: Options(cache_tokens="many"), "cache_tokens must be an integer"),
        (lambda e: to_dataframe(["a"]), "takes results"),
    ],
)
def test_a_wrong_type_is_a_hornbeam_error(engine, call, words):
    with pytest.raises(HornbeamError, match=words):
        call(engine)


def test_results_become_a_data_frame(engine):
    rankings = engine.rank_many(PROMPTS, RankParams(catalog="items", n=2))
    frame = to_dataframe(rankings)
    assert frame[["request", "rank", "entry", "probability"]].to_numpy(object).tolist() == [
        [request, rank, result.entry, result.probability]
        for request, ranking in enumerate(rankings)
        for rank, result in enumerate(ranking.results, 1)
    ]
    assert frame["proven"].all()

    result = engine.generate_sync(PROMPTS[0], Params(beam_width=4, logits_processors=in_catalog()))
    assert to_dataframe(result)["entry"].tolist() == [output.entry for output in result.outputs]
    free = engine.generate_sync(PROMPTS[0], Params(max_tokens=1))
    mixed = to_dataframe([result, free])
    assert list(map(type, mixed["entry"])) == [int] * 4 + [type(None)]
    assert to_dataframe([]).empty


def test_a_data_frame_of_any_results_can_be_saved_as_parquet(engine):
    ids = {7: {"token_ids": [40], "attributes": {"n": 1}}, "B07": [41]}
    results = [
        engine.generate_sync(PROMPTS[0], Params(max_tokens=2, logprobs=1)),
        engine.rank_sync(PROMPTS[0], RankParams(candidates=ids)),
    ]
    frame = pd.read_parquet(io.BytesIO(to_dataframe(results).to_parquet()))
    expected = [token.top[0].logprob for token in results[0].outputs[0].logprobs]
    assert [token["top"][0]["logprob"] for token in frame["logprobs"][0]] == expected
    assert list(frame["entry"][1:]) == [str(ranked.entry) for ranked in results[1].results]


def test_one_seed_gives_each_prompt_its_own_draw_every_time(engine):
    def draws(seed):
        params = Params(temperature=2, max_tokens=4, seed=seed)
        return [str(tokens(result)) for result in engine.generate_many(PROMPTS[:1] * 6, params)]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 12


@pytest.mark.parametrize("prompt", [PROMPTS[0], History([1, 2])])
@pytest.mark.parametrize("exclude", [False, True])
def test_prompts_that_go_in_groups_draw_as_they_would_alone(engine, prompt, exclude):
    engine.catalogs.put("items", ENTRIES)
    fields = {"n": 3, "temperature": 9, "exclude_history": exclude and isinstance(prompt, History)}
    params = Params(**fields, seed=-5, logits_processors=[processor("catalog", name="items")])
    together = list(map(tokens, engine.generate_many([prompt] * 40, params)))
    alone = engine.generate_many([prompt] * 40, [replace(params) for _ in range(40)])
    assert together == list(map(tokens, alone))
    assert len(set(map(str, together))) > 4


def test_a_group_does_not_share_the_limit_on_a_response(engine, monkeypatch):
    monkeypatch.setattr(limits, "RESPONSE_VALUES", 10)
    results = engine.generate_many(PROMPTS, Params(ignore_eos=True, default_max_tokens=None))
    assert [len(result.outputs[0].token_ids) for result in results] == [10] * 3

"""Updates and sleep, among requests. `test_in_memory.py` has the weights' values."""

import asyncio
import copy
import gc
import shutil
import threading
import weakref
from dataclasses import replace

import numpy as np
import psutil
import pytest
import torch

from hornbeam.engine import Engine, HornbeamError, Params, RankParams
from hornbeam.engine.errors import Unavailable
from hornbeam.engine.inputs.intake import Intake
from hornbeam.engine.model.weight_store import WeightStore
from tests.engine.model.modules import (
    ENTRIES,
    PROMPT,
    RANK,
    load,
    logprobs,
    options,
    train,
    true_logprobs,
)
from tests.tiny import make_tokenizer

LONG = Params(max_tokens=60, ignore_eos=True)
CALIBRATED = replace(RANK, baseline=[[7, 8], [9]])


@pytest.fixture
def old(tiny):
    return load(tiny(), torch.float64)


@pytest.fixture
def new(old):
    return train(copy.deepcopy(old))


@pytest.fixture
def engine(old):
    with Engine(old, options(cache_tokens=1024)) as engine:
        yield engine


def greedy(model):
    fields = {"max_new_tokens": LONG.max_tokens, "do_sample": False, "eos_token_id": None}
    return model.generate(torch.tensor([PROMPT]), **fields)[0, len(PROMPT) :].tolist()


def calibrated(model):
    own, *typical = (true_logprobs(model, prompt) for prompt in [PROMPT, *CALIBRATED.baseline])
    return pytest.approx(sorted(own - np.mean(typical, 0)), abs=1e-3)


def scores(ranking):
    return sorted(result.score for result in ranking.results)


def test_cached_prompts_and_baselines_go_and_catalogs_stay(engine, old, new):
    version = engine.catalogs.put("items", ENTRIES).version
    params = replace(CALIBRATED, candidates=None, catalog="items")
    assert scores(engine.rank_sync(PROMPT, params)) == calibrated(old)
    assert engine.rank_sync(PROMPT, params).usage.cached_tokens == 16
    engine.update_weights(new)
    assert engine.stats().baseline_bytes == 0
    ranking = engine.rank_sync(PROMPT, params)
    assert scores(ranking) == calibrated(new)
    assert (ranking.usage.cached_tokens, ranking.catalog_version) == (0, version)


def test_open_requests_end_on_the_old_weights_and_later_ones_get_the_new(engine, old, new):
    async def main():
        engine.on_step = lambda _: queued.wait(60)
        earlier = await engine.submit(PROMPT, LONG)
        update = asyncio.create_task(asyncio.to_thread(engine.update_weights, new))
        while not engine._baselines.version:
            await asyncio.sleep(0.001)
        later = await engine.submit(PROMPT, LONG)
        queued.set()
        await update
        return [(await job.result()).outputs[0].token_ids for job in (earlier, later)]

    queued = threading.Event()
    assert asyncio.run(main()) == [greedy(old), greedy(new)]


def test_an_update_does_not_wait_for_a_cancelled_request(engine, new):
    async def main():
        engine.on_step = lambda _: cancelled.wait(60)
        job = await engine.submit(PROMPT, Params(max_tokens=400, ignore_eos=True))
        update = asyncio.create_task(asyncio.to_thread(engine.update_weights, new))
        while not engine._baselines.version:
            await asyncio.sleep(0.001)
        job.cancel()
        cancelled.set()
        await update

    cancelled = threading.Event()
    asyncio.run(main())
    assert engine.stats().forward_passes <= 2


def test_a_ranking_whose_baseline_an_update_overtakes_begins_again(engine, new, monkeypatch):
    job, waiting = engine._job, [new]

    def after_an_update(request, *rest):
        if request.search.baseline and waiting:
            engine.update_weights(waiting.pop())
        return job(request, *rest)

    monkeypatch.setattr(engine, "_job", after_an_update)
    assert scores(engine.rank_sync(PROMPT, CALIBRATED)) == calibrated(new)


def test_a_baseline_that_is_under_way_is_not_kept_past_an_update(engine, old, new, monkeypatch):
    prepare, waiting = Intake.prepare_baseline, [old]

    def after_an_update(*arguments):
        if waiting:
            engine.update_weights(waiting.pop())
        return prepare(*arguments)

    engine.update_weights(new)
    monkeypatch.setattr(Intake, "prepare_baseline", after_an_update)
    assert scores(engine.rank_sync(PROMPT, CALIBRATED)) == calibrated(old)
    engine.update_weights(new)
    assert engine.stats().baseline_bytes == 0


def test_a_sleeping_engine_refuses_requests_and_wakes_with_the_last_weights(engine, new):
    with engine.asleep():
        with engine.asleep():
            engine.update_weights(new)
        for params in RANK, CALIBRATED:
            with pytest.raises(Unavailable, match="asleep"):
                engine.rank_sync(PROMPT, params)
    assert logprobs(engine) == pytest.approx(true_logprobs(new), abs=1e-4)


def test_an_error_in_the_block_still_wakes_it_and_closing_does_not(engine, old):
    with pytest.raises(ZeroDivisionError), engine.asleep():
        raise ZeroDivisionError
    assert logprobs(engine) == pytest.approx(true_logprobs(old), abs=1e-4)
    with engine.asleep():
        engine.close()
    with pytest.raises(Unavailable, match="shut down"):
        engine.update_weights(old)


def test_weights_that_were_half_written_never_serve(engine, new, monkeypatch):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(WeightStore, "load", run_out)
        with pytest.raises(Unavailable, match="no memory"):
            engine.update_weights(new)
    with pytest.raises(Unavailable, match="Call update_weights"):
        logprobs(engine)
    engine.update_weights(new)
    assert logprobs(engine) == pytest.approx(true_logprobs(new), abs=1e-4)


def test_a_source_that_is_gone_at_waking_is_named(tiny, tmp_path, old):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    with Engine(str(folder), options(dtype="float64")) as engine:
        with pytest.raises(HornbeamError, match="folder is gone"), engine.asleep():
            shutil.rmtree(folder)
        engine.update_weights(old)
        assert logprobs(engine) == pytest.approx(true_logprobs(old), abs=1e-4)


def test_a_closed_engine_lets_go_of_the_module(tiny):
    with Engine(model := load(tiny()), options()) as engine:
        engine.update_weights(model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_forked_process_is_told_that_it_has_no_engine(engine, new, monkeypatch):
    monkeypatch.setattr(engine._thread, "_process", 0)
    for call in lambda: logprobs(engine), lambda: engine.update_weights(new):
        assert "forked" in engine.check_health(60)
        with pytest.raises(Unavailable, match="forked"):
            call()


def test_a_draft_model_sleeps_and_wakes_too(tiny, old):
    drafts = options(speculate="draft", draft_model=tiny(), dtype="float64")
    with Engine(old, drafts, tokenizer=make_tokenizer()) as engine:
        with engine.asleep():
            assert not engine._thread.core.draft_model.model.cache
        result = engine.generate_sync(PROMPT, LONG)
    assert result.outputs[0].token_ids == greedy(old)
    assert result.usage.accepted_tokens == result.usage.drafted_tokens > 0


@pytest.mark.parametrize("kernels", [True, False])
def test_sleep_gives_the_weights_back_to_the_system(tiny, kernels):
    model = load(tiny(vocab_size=100_000, hidden_size=128, tie_word_embeddings=False))
    size, process = sum(weight.nbytes for weight in model.parameters()), psutil.Process()
    with Engine(model, options(enable_model_kernels=kernels)) as engine:
        engine.rank_sync(PROMPT, RankParams(candidates=ENTRIES))
        awake = process.memory_info().rss
        with engine.asleep():
            assert awake - process.memory_info().rss > 0.9 * size

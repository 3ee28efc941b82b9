"""The engine on a device that is not the host, with two passes in flight."""

import asyncio
import random
from itertools import product

import pytest
import torch

from hornbeam.engine import Engine, HornbeamError, Options, Params
from hornbeam.engine.errors import PluginError, Unavailable
from hornbeam.engine.kernels import devices
from hornbeam.engine.kernels.transfer import Download
from tests.engine import strategies
from tests.engine.oracles import assert_same_answer, transformers_beams
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import true_ranking
from tests.second_device.backend import NAME

pytestmark = pytest.mark.second_device

STEM = list(range(30, 48))
SHORT = {"max_tokens": 5, "min_tokens": 5}
BEAMS = ([*STEM, 5], SHORT | {"beam_width": 3})
SAMPLES = SHORT | {"n": 2, "temperature": 1.0, "top_p": 0.9, "min_p": 0.01, "top_k": 9, "seed": 0}
REPEATING = ([50, 60, 70, 50], strategies.FEW_TOKENS | {"max_tokens": 12})
EVERY_KIND = [
    BEAMS,
    ([*STEM, 6], SAMPLES | {"logprobs": 2, "prompt_logprobs": 1}),
    ([7], SHORT | {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1.0}),
    ([8], SHORT | {"beam_width": 2, "repetition_penalty": 1.3, "logit_bias": {9: 2.0}}),
    ([9], SHORT | {"beam_width": 2, "logits_processors": ["contrary"], "trace": True}),
    *(
        ([10 + at], {"beam_width": 3, "max_tokens": 12, "logits_processors": [constraint]})
        for at, constraint in enumerate(strategies.CONSTRAINTS[:4] + strategies.CONSTRAINTS[6:])
    ),
]


def in_flight(rig):
    return len(rig.core._flights)


def add_in_turn(rig, batch):
    """Each request joins while the passes of the earlier ones are on their way."""
    added, most = [], 0
    for prompt, params in batch:
        added.append(rig.add(prompt, **params))
        rig.step()
        most = max(most, in_flight(rig))
    assert most == 2
    return added


def test_the_device_refuses_the_hosts_tensors_and_counts_waits(backend):
    there = torch.ones(2, device=NAME)
    with pytest.raises(RuntimeError, match="mixes tensors"):
        there + torch.ones(2)
    backend.counts.clear()
    assert (there.sum().item(), there.tolist(), backend.counts["waits"]) == (2, [1, 1], 2)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "bart"])
def test_beam_search_equals_transformers(start, tiny, architecture):
    outputs = start(architecture).generate(STEM, beam_width=3, max_tokens=4).outputs
    expected = transformers_beams(tiny(architecture), STEM, 3, 4)
    assert [output.token_ids for output in outputs] == [beam.token_ids for beam in expected]
    assert [o.score for o in outputs] == pytest.approx([e.score for e in expected], abs=1e-4)


@pytest.mark.parametrize(
    ("options_of_case", "happened"),
    [
        ({}, "cached_tokens"),
        ({"max_batch_tokens": 6, "max_logits_bytes": 4000}, "accepted_tokens"),
        ({"cache_tokens": 48}, "preemptions"),
    ],
    ids=["mixed", "in pieces", "preempted"],
)
def test_a_request_among_others_equals_itself_alone_on_the_cpu(
    start, tiny, options_of_case, happened
):
    host = Rig(tiny(), plugins=strategies.PLUGINS, draft_tokens=0, enable_prefix_cache=False)
    batch = [*EVERY_KIND, BEAMS]
    rig = start(plugins=strategies.PLUGINS, **options_of_case)
    added = add_in_turn(rig, batch)
    rig.run()
    for request, (prompt, params) in zip(added, batch, strict=True):
        assert_same_answer(rig.result(request), host.generate(prompt, **params))
    assert getattr(rig.stats, happened)
    assert rig.core.slots.used == 0


@pytest.mark.parametrize("drafter", ["lookup", "lookahead", "draft"])
def test_drafts_change_no_answer(start, tiny, monkeypatch, drafter):
    monkeypatch.setattr(
        devices, "_GPU_LIMITS", devices.BatchLimits(8192, cheap_tokens=8, passes_ahead=2)
    )
    draft_model = tiny(rms_norm_eps=0.02) if drafter == "draft" else None
    rig = start(speculate=drafter, draft_model=draft_model)
    batch = [REPEATING, ([5], SHORT | {"beam_width": 12}), BEAMS]
    added = add_in_turn(rig, batch)
    rig.run()
    for request, (prompt, params) in zip(added, batch, strict=True):
        assert_same_answer(rig.result(request), Rig(tiny()).generate(prompt, **params))
    assert rig.stats.drafted_tokens


@pytest.mark.parametrize(
    ("end", "rule"),
    [("none", "vocabulary"), ("eos", "catalog"), ("boundary", "vocabulary"), ("boundary", "level")],
)
def test_rankings_equal_scoring_every_entry(start, tiny, end, rule):
    chance, rig = random.Random(0), start()
    sequences = {tuple(chance.choices(range(40, 48), k=4)) for _ in range(150)}
    entries = [{"id": at, "token_ids": list(tokens)} for at, tokens in enumerate(sorted(sequences))]
    beside = rig.add(BEAMS[0], **BEAMS[1])
    rig.step()
    ranking = rig.rank(STEM, candidates=entries, n=3, end=end, softmax_over=rule)
    truth, _ = true_ranking(tiny(), STEM, entries, end, softmax_over=rule)
    assert [result.entry for result in ranking.results] == [best.entry for best in truth[:3]]
    assert [r.score for r in ranking.results] == pytest.approx(
        [t.score for t in truth[:3]], abs=1e-4
    )
    assert (ranking.proven, ranking.usage.passes > 1) == (3, True)
    assert_same_answer(rig.result(beside), Rig(tiny()).generate(BEAMS[0], **BEAMS[1]))
    catalog = processor("catalog", entries=entries, end=end, softmax_over=rule)
    params = {"beam_width": 3, "logprobs": 1, "logits_processors": [catalog]}
    assert_same_answer(rig.generate(STEM, **params), Rig(tiny()).generate(STEM, **params))


def test_streamed_equals_unstreamed(start):
    rig = start()
    early, late, result = rig.stream(BEAMS[0], **BEAMS[1])
    assert early
    assert "".join(event.delta for event in early + late) == result.outputs[0].text
    assert_same_answer(result, rig.generate(BEAMS[0], **BEAMS[1]))


def in_tensorrt(req_id, logits, token_ids, stream_ptr):
    logits[0, :, 100:] -= 3


def test_every_shape_of_plugin_gets_its_scores_where_it_can_use_them(start, tiny):
    def transformers(input_ids, scores):
        assert input_ids.device == scores.device
        return torch.cat([scores[:, :100], scores[:, 100:] - 3], 1)

    plugins = {
        "a": f"{__file__}:in_tensorrt@tensorrt",
        "b": transformers,
        "c": f"{__file__}:in_numpy@numpy",
    }
    rig, (prompt, params) = start(plugins=plugins), BEAMS
    expected = Rig(tiny(), plugins=plugins).generate(prompt, **params, logits_processors=["b"])
    for name in plugins:
        assert_same_answer(rig.generate(prompt, **params, logits_processors=[name]), expected)


def in_numpy(input_ids, scores):
    scores[100:] -= 3
    return scores


def test_a_ranking_that_is_cancelled_in_flight_harms_none_in_its_pass(start, tiny):
    entries = [list(tokens) for tokens in product(range(40, 46), repeat=4)]
    rig, params = start(), {"candidates": entries, "n": 3}
    doomed, good = (rig.add_rank([*STEM, last], **params) for last in (5, 6))
    rig.step()
    first = rig.core.scheduler.running.in_order[0]
    assert rig.core.scheduler.running.in_flight[first.request_index]
    rig.core.scheduler.remove(first)
    rig.run()
    with pytest.raises(Unavailable):
        doomed()
    alone = Rig(tiny()).rank([*STEM, 6], **params)
    assert [r.entry for r in good().results] == [r.entry for r in alone.results]
    assert rig.core.slots.used == 0


def test_the_next_pass_is_on_its_way_when_a_step_returns(start):
    rig = start()
    rig.add(BEAMS[0], **BEAMS[1])
    for passes in range(2, 6):
        rig.step()
        assert (in_flight(rig), rig.stats.forward_passes) == (1, passes)
    rig.run()


@pytest.mark.parametrize("fault", ["launch", "commit", "cancel"])
def test_a_fault_with_two_passes_in_flight_harms_one_of_them(start, tiny, monkeypatch, fault):
    rig, (prompt, params) = start(), BEAMS
    good, doomed = add_in_turn(rig, [BEAMS, ([*STEM, 6], params)])
    if rig.core._flights[0].packed.request_indices.tolist() != [doomed.request_index]:
        rig.step()

    def fail_once(*_):
        monkeypatch.setattr(target, name, right)
        raise torch.OutOfMemoryError

    if fault == "cancel":
        rig.core.scheduler.remove(doomed)
    else:
        target, name = (rig.core.model, "forward") if fault == "launch" else (Download, "wait")
        right = getattr(target, name)
        monkeypatch.setattr(target, name, fail_once)
    rig.run()
    assert isinstance(rig.outcome(doomed), Unavailable)
    assert_same_answer(rig.result(good), Rig(tiny()).generate(prompt, **params))
    assert rig.core.failure is None
    assert sorted(rig.core.slots.allocate(4096)) == list(range(4096))


def test_a_plugin_that_ruins_the_device_loses_the_engine(backend, tiny, options):
    def fails(input_ids, scores, ruins: bool):
        backend.is_lost = ruins
        raise IndexError("on purpose")

    async def use(engine):
        with pytest.raises(PluginError):
            await engine.generate([5], Params(logits_processors=[processor("fails", ruins=False)]))
        assert (await engine.generate([5], Params(max_tokens=2))).outputs
        assert engine.check_health(60) is None

        open_job = await engine.submit([6], Params(min_tokens=400, max_tokens=400))
        with pytest.raises(HornbeamError):
            await engine.generate([5], Params(logits_processors=[processor("fails", ruins=True)]))
        with pytest.raises(HornbeamError):
            await open_job.result()
        with pytest.raises(Unavailable, match="device is lost"):
            await engine.generate([5])
        assert "device is lost" in engine.check_health(60)

    with Engine(tiny(), Options(**options, cache_tokens=512, plugins={"fails": fails})) as engine:
        asyncio.run(use(engine))

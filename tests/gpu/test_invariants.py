"""The four invariants, and graphs against eager passes, on a real device."""

import asyncio

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hornbeam.engine import Engine, Options, Params
from hornbeam.engine.errors import InvalidRequest, PluginError, Unavailable
from hornbeam.engine.model.spans import Span, batch_of
from tests.engine.rig import processor
from tests.tiny import ENCODER_DECODERS, EOS

LONG = np.random.default_rng(0).integers(3, 320, 300).tolist()  # enough to be split
REQUESTS = [
    (LONG, {"beam_width": 4, "max_tokens": 6}),
    (LONG[:9], {"beam_width": 16, "max_tokens": 8, "repetition_penalty": 1.2, "logprobs": 2}),
    ([7, 8, 9] * 5, {"max_tokens": 12}),
    ([40], {"n": 3, "temperature": 1.0, "top_p": 0.9, "seed": 1, "max_tokens": 6}),
    (LONG[20:40], {"beam_width": 5, "max_tokens": 4, "allowed_token_ids": [5, 31, 32, 300]}),
]


def assert_same(results, expected):
    for ours, theirs in zip(results, expected, strict=True):
        assert [o.token_ids for o in ours.outputs] == [o.token_ids for o in theirs.outputs]
        scores = [output.score for output in theirs.outputs]
        assert [output.score for output in ours.outputs] == pytest.approx(scores, abs=1e-3)


def test_a_beam_as_wide_as_the_catalog_equals_scoring_every_entry(device, start, tiny):
    entries = np.random.default_rng(1).integers(3, 320, (40, 3))
    entries[:, 0] = entries[:, 0] % 4 + 3
    catalog = processor("catalog", entries=entries.tolist(), end="eos")
    outputs = start(device).generate(LONG, beam_width=40, logits_processors=[catalog]).outputs

    texts = torch.tensor([[*LONG, *entry, EOS] for entry in entries.tolist()])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(tiny("qwen3"))(texts).logits[:, -5:-1]
    sums, order = logits.log_softmax(2).gather(2, texts[:, -4:, None]).sum((1, 2)).topk(40)
    assert [output.token_ids for output in outputs] == texts[order, -4:].tolist()
    assert [o.cumulative_logprob for o in outputs] == pytest.approx(sums.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("options", "happened"),
    [
        ({}, "cached_tokens"),
        ({"max_batch_tokens": 24}, "cached_tokens"),
        ({"cache_tokens": 345}, "preemptions"),
        ({"speculate": "lookahead"}, "drafted_tokens"),
        ({"enable_cuda_graphs": False}, "cached_tokens"),
    ],
    ids=["mixed", "chunked", "preempted", "drafts", "eager"],
)
def test_a_request_among_others_equals_the_reference_alone(device, start, options, happened):
    plain = start("cpu", enable_model_kernels=False, enable_beam_search_kernel=False)
    alone = [plain.generate(prompt, **params) for prompt, params in REQUESTS]
    engine = start(device, **options)
    for _ in range(2):  # The second time, prompts come from the prefix cache.
        assert_same(engine.generate_all(REQUESTS), alone)
    assert getattr(engine.stats, happened) > 0


def test_streamed_equals_unstreamed(device, tiny):
    async def both(engine):
        params = Params(beam_width=3, max_tokens=12)
        events = [event async for event in engine.stream(LONG[:30], params)]
        return events, await engine.generate(LONG[:30], params)

    with Engine(tiny("qwen3"), Options(device=device, dtype="float32")) as engine:
        (*progress, streamed), whole = asyncio.run(both(engine))
    assert_same([streamed], [whole])
    assert "".join(event.delta for event in progress) == whole.outputs[0].text


def test_a_good_request_succeeds_after_bad_failed_and_cancelled_ones(device, start):
    def fails(input_ids, scores):
        raise ValueError("no")

    engine, (prompt, params) = start(device, plugins={"fails": fails}), REQUESTS[0]
    before = engine.generate(prompt, **params)
    with pytest.raises(InvalidRequest):
        engine.add([10**6])
    with pytest.raises(PluginError):
        engine.generate([5], beam_width=2, logits_processors=["fails"])
    cancelled = engine.add(LONG[::-1], beam_width=8, min_tokens=20, max_tokens=20)
    engine.step(3)
    engine.core.scheduler.remove(cancelled)

    model = engine.core.model
    model.forward = lambda batch: torch.empty(1 << 50, dtype=torch.uint8, device=device)
    with pytest.raises(Unavailable, match="out of memory"):
        engine.generate(LONG[5:], beam_width=2)
    del model.forward
    assert_same([engine.generate(prompt, **params)], [before])
    assert engine.core.slots.used == 0


@pytest.mark.parametrize("architecture", ["mistral", "gemma2", "gpt2", "t5", "bart"])
def test_other_architectures_equal_transformers(device, start, tiny, architecture):
    outputs = start(device, architecture).generate(LONG[:20], beam_width=3, max_tokens=8).outputs
    auto = AutoModelForSeq2SeqLM if architecture in ENCODER_DECODERS else AutoModelForCausalLM
    network = auto.from_pretrained(tiny(architecture), attn_implementation="eager")
    (best,) = network.generate(torch.tensor([LONG[:20]]), num_beams=3, max_new_tokens=8).tolist()
    assert outputs[0].token_ids == best[1 if architecture in ENCODER_DECODERS else 20 :]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
def test_graphs_equal_eager_passes_in_any_order_of_sizes(device, start, dtype, tolerance):
    def hidden_states(graphs):
        model = start(device, dtype=dtype, enable_cuda_graphs=graphs).core.model
        states = []
        for length, width in (256, 200), (3, 2), (100, 17), (256, 3), (17, 256):
            trunk, tips = np.arange(length), np.arange(width)
            prompt = Span(trunk, np.array(LONG[:length]), rows=1)
            beams = Span(trunk, tips=tips, branches=list(length + tips[:, None]), rows=width)
            states += [model.forward(batch_of([span])).clone() for span in (prompt, beams)]
        return torch.cat(states).float()

    replayed, eager = hidden_states(True), hidden_states(False)
    assert ((replayed - eager).norm(dim=1) / eager.norm(dim=1)).mean() < tolerance


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_bfloat16_beams_after_a_long_prompt_have_the_scores_of_float32(
    device, start, tiny, head_dim
):
    """The beam holds the whole catalog, so near-ties can change no beam, only their order."""
    config = {"head_dim": head_dim, "max_position_embeddings": 1024, "initializer_range": 0.1}
    prompt = np.random.default_rng(2).integers(3, 320, 1000).tolist()
    entries = torch.tensor(np.indices([4, 4, 2]).reshape(3, -1).T + 40)
    catalog = processor("catalog", entries=entries.tolist(), end="none")
    engine = start(device, config=config, dtype="bfloat16")
    outputs = engine.generate(prompt, beam_width=32, logits_processors=[catalog]).outputs

    network = AutoModelForCausalLM.from_pretrained(tiny("qwen3", **config))
    texts = torch.cat([torch.tensor(prompt).expand(32, -1), entries], 1)
    with torch.no_grad():
        logits = network(texts[::2], logits_to_keep=4).logits[:, :-1].repeat_interleave(2, 0)
    sums = logits.log_softmax(2).gather(2, entries[:, :, None]).sum((1, 2))
    assert sums.std() > 0.5  # So a beam with another's score would show.
    expected = dict(zip(map(tuple, entries.tolist()), sums.tolist(), strict=True))
    found = {tuple(output.token_ids): output.cumulative_logprob for output in outputs}
    assert found == pytest.approx(expected, abs=0.1)


def test_a_ranking_equals_the_reference(device, start):
    ids = np.unique(np.random.default_rng(3).integers(40, 48, (300, 4)), axis=0).tolist()
    plain = start("cpu", enable_model_kernels=False, enable_beam_search_kernel=False)
    ours, theirs = (rig.rank(LONG, candidates=ids, n=5) for rig in (start(device), plain))
    assert [r.entry for r in ours.results] == [r.entry for r in theirs.results]
    scores = [result.score for result in theirs.results]
    assert [result.score for result in ours.results] == pytest.approx(scores, abs=1e-3)


def test_a_plugin_gets_the_stream_that_its_logits_are_on(device, start):
    seen = []

    def record(req_id, logits, token_ids, stream_ptr):
        seen.append((logits.device.type, stream_ptr))

    engine = start(device, plugins={"record": record})
    engine.generate([5], max_tokens=1, logits_processors=["record"])
    assert seen == [(device, torch.cuda.current_stream().cuda_stream if device == "cuda" else None)]
    assert seen[0][1] != 0  # From 0, `ExternalStream` would make another stream.


def test_a_step_waits_for_nothing_but_its_one_download(cuda, start, monkeypatch):
    engine, waits, wait = start(cuda), [], torch.cuda.Event.synchronize
    for prompt, params in REQUESTS[0], REQUESTS[2], REQUESTS[4]:
        engine.add(prompt[:20], **params)
    engine.step()
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda event: waits.append(wait(event)))
    torch.cuda.set_sync_debug_mode("error")  # at any wait for a whole stream
    try:
        engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 1
    assert not any(request.error for request in engine.core.scheduler.running.in_order)
    assert engine.stats.requests_running == 3


def test_slots_beyond_two_to_the_31_elements_are_reached(cuda, start):
    capacity = 1 << 26  # 2 ** 32 elements in each of two layers: 16 GiB
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    prompt, params = REQUESTS[0]
    engines = [start(cuda, dtype="bfloat16", cache_tokens=size) for size in (4096, capacity)]
    assert_same(*([engine.generate(prompt, **params)] for engine in engines))

"""Real checkpoints, in float32."""

from functools import partial

import pytest

from tests.engine.oracles import assert_ranked_as, assert_same_answer, network, transformers_beams
from tests.engine.rig import Rig, load_once, processor

pytestmark = pytest.mark.hub

GPT2, SMOLLM = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, FLAN_T5 = "google-t5/t5-small", "google/flan-t5-small"
CONTINUATIONS = [
    "The capital of France is",
    "All rights reserved.",
    "Thanks for reading, and see you next week!\n",
    "She opened the door of the old house, looked down the long dark hall, and",
]
TASKS = [
    "translate English to German: Thank you.",
    "translate English to French: The old house at the end of the road is for sale.",
    "summarize: The council met on Monday and agreed to plant two hundred trees in the park.",
    "translate English to German: Good night!",
]
PROMPTS = {GPT2: CONTINUATIONS, SMOLLM: CONTINUATIONS, T5: TASKS, FLAN_T5: TASKS}
SEARCHES = [
    {"beam_width": 64, "max_tokens": 4, "length_penalty": 1.0, "early_stopping": False},
    {"beam_width": 2, "max_tokens": 10, "length_penalty": -0.5, "early_stopping": False},
    {"beam_width": 5, "max_tokens": 7, "length_penalty": 0.0, "early_stopping": True},
    {"beam_width": 3, "max_tokens": 8, "length_penalty": 2.0, "early_stopping": "never"},
]

engine = partial(Rig, dtype="float32", cache_tokens=512)


@pytest.fixture(scope="module", autouse=True)
def forget_the_weights():
    yield
    network.cache_clear()
    load_once.cache_clear()


@pytest.mark.parametrize("model", PROMPTS)
def test_mixed_widths_and_lengths_in_one_batch_equal_transformers(model, kernel):
    rig = engine(model, enable_beam_search_kernel=kernel)
    results = rig.generate_all(list(zip(PROMPTS[model], SEARCHES, strict=True)))
    for params, result in zip(SEARCHES, results, strict=True):
        expected = transformers_beams(model, result.prompt_token_ids, **params)
        assert_ranked_as(result.outputs, expected)


@pytest.mark.parametrize("model", [GPT2, T5])
def test_how_a_request_is_run_never_changes_its_answer(model):
    cities = processor("catalog", entries=["Ouagadougou", "Antananarivo", "Ulaanbaatar"])
    prompt = PROMPTS[model][1] if model == T5 else "One fish, two fish, red fish, two fish, red"
    batch = [
        (prompt, {"beam_width": 3, "max_tokens": 8}),
        (prompt, {"max_tokens": 12, "logprobs": 1}),
        (PROMPTS[model][0], {"temperature": 0.8, "seed": 5, "max_tokens": 8}),
        (PROMPTS[model][3], {"beam_width": 2, "logits_processors": [cities]}),
    ]
    batch = [(prompt, params | {"cache_salt": "ours"}) for prompt, params in batch]
    plain = engine(model, draft_tokens=0, enable_prefix_cache=False)
    expected = [plain.generate(prompt, **params) for prompt, params in batch]

    tight = engine(model, cache_tokens=plain.stats.cache_tokens_peak + 14, max_batch_tokens=7)
    drafting = engine(model)
    predicted = batch[1][1] | {"prediction": expected[1].outputs[0].text}
    for results in (
        tight.generate_all(batch),
        drafting.generate_all([batch[0], (prompt, predicted), *batch[2:]]),
    ):
        for actual, alone in zip(results, expected, strict=True):
            assert_same_answer(actual, alone, 1e-4)
    assert tight.stats.preemptions
    assert drafting.stats.accepted_tokens
    assert bool(drafting.stats.cached_tokens) == (model == GPT2)


@pytest.mark.parametrize("model", [GPT2, T5])
@pytest.mark.parametrize("drafter", ["lookup", "lookahead", "draft"])
def test_drafts_change_no_answer(model, drafter):
    prompt = TASKS[2] if model == T5 else "One fish, two fish, red fish, two fish, red"
    batch = [(prompt, {"max_tokens": 14}), (prompt, {"max_tokens": 8, "temperature": 1, "seed": 2})]
    draft_model = {GPT2: GPT2, T5: FLAN_T5}[model] if drafter == "draft" else None
    rig = engine(model, speculate=drafter, draft_model=draft_model)
    for (prompt, params), result in zip(batch, rig.generate_all(batch), strict=True):
        assert_same_answer(result, engine(model).generate(prompt, **params), 1e-4)
    assert 0 < rig.stats.accepted_tokens < rig.stats.drafted_tokens


@pytest.mark.parametrize("model", [GPT2, T5])
def test_a_stream_after_a_cancelled_request_equals_the_unstreamed_answer(model):
    rig, prompt = engine(model), PROMPTS[model][1]
    params = {"beam_width": 3, "max_tokens": 10}
    expected = rig.generate(prompt, **params)
    cancelled = rig.add(prompt, beam_width=2)
    rig.step(2)
    rig.core.scheduler.remove(cancelled)
    early, late, result = rig.stream(prompt, **params)
    assert_same_answer(result, expected, 1e-4)
    assert "".join(progress.delta for progress in early + late) == expected.outputs[0].text
    assert rig.core.slots.used == 0


@pytest.mark.parametrize("drafter", ["lookup", "lookahead"])
def test_repetitive_text_takes_at_least_two_tokens_a_pass(drafter):
    line = "The ferry leaves the north quay at nine and returns at noon.\n"
    rig = engine(GPT2, speculate=drafter, plugins={"idle": lambda input_ids, scores: scores})
    result = rig.generate(line * 3, max_tokens=32, logits_processors=["idle"])
    assert result.outputs[0].text.startswith(line * 2)
    assert rig.stats.forward_passes <= 16

from collections import Counter

import pytest
import torch

from tests.engine.oracles import assert_fits, assert_same_answer, plain_logits
from tests.engine.rig import Rig, processor
from tests.tiny import EOS

PROMPT = [50, 60, 70, 50, 50, 60, 60, 70, 70, 50, 70, 60]
FEW = [50, 60, 70]
DRAFTERS = ["lookup", "lookahead", "draft"]


@pytest.fixture
def drafting(rig, tiny):
    def drafting(drafter, **options):
        # The same weights under another epsilon agree with the model more often than not.
        model = tiny(rms_norm_eps=0.02) if drafter == "draft" else None
        return rig(speculate=drafter, draft_model=model, **options)

    return drafting


def free_or_few(drafter):
    """Copying only works on text that repeats itself; a draft model knows of no mask."""
    return {} if drafter == "draft" else {"allowed_token_ids": FEW, "frequency_penalty": 0.5}


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_plugin_sees_each_accepted_prefix_once_and_no_draft(drafting, drafter):
    def record(req_id, logits, token_ids, stream_ptr):
        calls.append(token_ids)

    calls = []
    result = drafting(drafter, plugins={"record": record}).generate(
        PROMPT, max_tokens=32, ignore_eos=True, logits_processors=["record"], **free_or_few(drafter)
    )
    assert calls == [[PROMPT + result.outputs[0].token_ids[:length]] for length in range(32)]
    assert 0 < result.usage.accepted_tokens < result.usage.drafted_tokens


def test_an_end_token_forced_inside_a_run_of_drafts_ends_the_output(tiny, rig):
    def end_at_7(input_ids, scores):
        scores[:, EOS] = 1e3 if input_ids.shape[1] - len(PROMPT) == 7 else -1e3
        return scores

    plugins, params = {"end": end_at_7}, {"logits_processors": ["end"]}
    drafting = rig(plugins=plugins, speculate="draft", draft_model=tiny(), draft_tokens=5)
    result = drafting.generate(PROMPT, **params)
    assert_same_answer(result, rig(plugins=plugins).generate(PROMPT, **params))
    assert result.outputs[0].token_ids.index(EOS) == 7
    assert (drafting.stats.forward_passes, result.usage.drafted_tokens) == (2, 10)


@pytest.mark.parametrize("limit", [{"max_tokens": 3}, {"stop": "w"}], ids=str)
def test_stops_and_max_tokens_apply_inside_an_accepted_run(rig, limit):
    def script(input_ids, scores):
        scores[:, tokens[input_ids.shape[1] - len(PROMPT)]] = 1e3
        return scores

    rig = rig(plugins={"script": script})
    tokens = rig.vocabulary.spell("qzxwvjk", "text")
    result = rig.generate(PROMPT, prediction="qzxwvjk", logits_processors=["script"], **limit)
    assert (result.outputs[0].text, rig.stats.forward_passes) == ("qzx", 1)


def test_sampled_frequencies_with_drafts_fit_the_processed_distribution(tiny, drafting):
    bias = dict.fromkeys(FEW, 9.0)

    def distribution(output):
        logits = plain_logits(tiny(), PROMPT, [output])[0, -1]
        best = logits.index_add(0, torch.tensor(FEW), torch.full((3,), 9.0).double()).topk(2)
        return zip(best.indices.tolist(), (best.values / 3).softmax(0).tolist(), strict=True)

    expected = {(): 1.0}
    for _ in range(3):
        expected = {
            (*output, token): p * q
            for output, p in expected.items()
            for token, q in distribution(output)
        }
    rig, counts = drafting("lookup"), Counter()
    params = {"max_tokens": 3, "temperature": 3.0, "top_k": 2, "logit_bias": bias}
    for first in range(0, 400, 8):
        results = rig.generate_all([(PROMPT, params | {"seed": first + n}) for n in range(8)])
        counts.update(tuple(result.outputs[0].token_ids) for result in results)
    assert_fits(counts, expected)
    assert 50 < rig.stats.accepted_tokens < rig.stats.drafted_tokens - 50


@pytest.mark.parametrize("drafter", ["lookup", "lookahead"])
@pytest.mark.parametrize("processors", [[], ["idle"]], ids=["plain", "plugin"])
def test_repetitive_text_takes_at_least_two_tokens_a_pass(tiny, drafter, processors):
    # With small weights a token depends on little but the one before it, so the text cycles.
    rig = Rig(
        tiny(initializer_range=0.005),
        speculate=drafter,
        plugins={"idle": lambda input_ids, scores: scores},
    )
    result = rig.generate(PROMPT, max_tokens=120, ignore_eos=True, logits_processors=processors)
    assert 1 < len(set(result.outputs[0].token_ids)) < 60
    assert rig.stats.forward_passes <= 60


@pytest.mark.parametrize(
    "constraint",
    [
        processor("catalog", entries=["Ulaanbaatar", "Ouagadougou", "Antananarivo", "Tegucigalpa"]),
        processor(
            "json_schema",
            schema={
                "type": "object",
                "properties": {"whether_it_qualifies": {"type": "boolean"}},
                "required": ["whether_it_qualifies"],
                "additionalProperties": False,
            },
        ),
    ],
    ids=lambda constraint: constraint["name"],
)
def test_forced_runs_save_passes_under_beams(rig, constraint):
    on, off = rig(), rig(draft_tokens=0)
    params = {"beam_width": 4, "logits_processors": [constraint]}
    assert_same_answer(on.generate(PROMPT, **params), off.generate(PROMPT, **params))
    assert on.stats.forward_passes <= 0.6 * off.stats.forward_passes
    assert off.stats.drafted_tokens == 0


def test_rejected_drafts_are_freed_at_once(drafting):
    rig = drafting("lookahead")
    request = rig.add(PROMPT, max_tokens=30, allowed_token_ids=FEW)
    while rig.step() == []:
        assert rig.core.slots.used == len(PROMPT) + request.search.length - 1
    assert rig.stats.drafted_tokens > rig.stats.accepted_tokens


def test_a_drafter_that_keeps_failing_is_seldom_asked(tiny, rig):
    rig = rig(speculate="draft", draft_model=tiny(seed=1))
    usage = rig.generate(PROMPT, max_tokens=100, ignore_eos=True).usage
    assert 0 < usage.drafted_tokens < 50


def test_a_full_batch_makes_no_guesses(drafting):
    rig = drafting("lookup")
    rig.generate_all([(PROMPT, {"max_tokens": 8, "allowed_token_ids": FEW})] * 40)
    assert rig.stats.drafted_tokens == 0


@pytest.mark.parametrize("params", [{"beam_width": 2}, {"n": 2, "temperature": 1.0}], ids=str)
def test_guessing_drafters_leave_beams_and_several_samples_alone(drafting, params):
    result = drafting("lookup").generate(PROMPT, max_tokens=12, allowed_token_ids=FEW, **params)
    assert result.usage.drafted_tokens == 0

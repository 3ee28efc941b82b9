import numpy as np
import pytest
import torch
import transformers

from tests.engine.oracles import assert_ranked_as, transformers_beams, transformers_greedy
from tests.engine.rig import Rig
from tests.tiny import DECODERS, ENCODER_DECODERS, EOS, PAD, TERSE

# Prompts and outputs both reach beyond the sliding window of 6 and T5's distance of 10.
LONG, SHORT = list(range(100, 123)), [40, 41, 300]
FUSED = ["llama", "qwen2", "qwen3", "mistral"]


def assert_equals_transformers(model, **options):
    rig = Rig(model, dtype="float32", max_batch_tokens=11, **options)
    cases = [
        (LONG, {"beam_width": 3, "max_tokens": 9}),
        (SHORT, {"beam_width": 6, "max_tokens": 14}),
    ]
    *results, greedy = rig.generate_all([*cases, (LONG[:9], {"max_tokens": 14})])
    for (prompt, params), result in zip(cases, results, strict=True):
        assert_ranked_as(result.outputs, transformers_beams(model, prompt, **params))
    assert greedy.outputs[0].token_ids == transformers_greedy(model, LONG[:9], 14)
    assert max(len(output.token_ids) for output in results[1].outputs) == 14


@pytest.mark.parametrize("architecture", DECODERS | ENCODER_DECODERS)
def test_beams_and_greedy_search_equal_transformers(tiny, architecture, kernel):
    assert_equals_transformers(tiny(architecture), enable_beam_search_kernel=kernel)


@pytest.mark.parametrize("architecture", [*FUSED, "t5", "bart", "m2m100", "gemma4"])
def test_without_model_kernels_they_equal_transformers_too(tiny, architecture):
    assert_equals_transformers(tiny(architecture), enable_model_kernels=False)


@pytest.mark.parametrize("architecture", ["t5", "bart"])
@pytest.mark.parametrize("mode", [False, True, "never"])
def test_an_encoder_decoder_stops_where_transformers_does(tiny, architecture, mode, kernel):
    model = tiny(architecture, **TERSE[architecture])
    cases = [
        {"beam_width": width, "max_tokens": 10, "length_penalty": penalty, "early_stopping": mode}
        for width, penalty in [(2, 2.0), (5, -1.0), (9, 0.0), (64, 1.0)]
    ]
    rig = Rig(model, dtype="float32", enable_beam_search_kernel=kernel)
    results = rig.generate_all([(SHORT, case) for case in cases])
    for case, result in zip(cases, results, strict=True):
        assert_ranked_as(result.outputs, transformers_beams(model, SHORT, **case))
    assert "stop" in {output.finish_reason for result in results for output in result.outputs}


def test_m2m100_counts_positions_around_padding_as_transformers_does(tiny):
    model, prompts = tiny("m2m100"), [[40, PAD, 41, PAD, PAD, 42, EOS], [PAD, 50, 51, EOS]]
    params = {"max_tokens": 6, "logit_bias": {PAD: 6.0}}
    results = Rig(model, dtype="float32").generate_all([(prompt, params) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        expected = transformers_greedy(model, prompt, 6, sequence_bias=[[[PAD], 6.0]])
        assert result.outputs[0].token_ids == expected
    assert any(PAD in result.outputs[0].token_ids[:-1] for result in results)


def test_gemma_4_with_experts_and_a_vision_tower_serves_its_text_model(tmp_path):
    """As its checkpoints are published."""
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    text = DECODERS["gemma4"][1] | experts | {"vocab_size": 320, "enable_moe_block": True}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.Gemma4ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert_equals_transformers(str(tmp_path))


def test_gemma_4_caches_only_the_layers_that_have_keys_of_their_own(tiny):
    cache = Rig(tiny("gemma4"), dtype="float32").core.model.cache
    assert [(layer.shape[1], layer.shape[3]) for layer in cache] == [(2, 8), (1, 16)]


def test_logits_may_be_wider_than_the_tokenizer(tiny):
    assert_equals_transformers(tiny(vocab_size=400))


def test_a_window_that_the_architecture_ignores_is_ignored(tiny):
    """Llama checkpoints that were converted from Mistral still carry the field."""
    params = {"beam_width": 3, "max_tokens": 6}
    for kernels in True, False:
        rig = Rig(tiny(sliding_window=12), dtype="float32", enable_model_kernels=kernels)
        expected = transformers_beams(tiny(), LONG, **params)
        assert_ranked_as(rig.generate(LONG, **params).outputs, expected)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5", "mbart"])
def test_bfloat16_scores_stay_near_those_of_float64(tiny, architecture):
    catalog = {"name": "catalog", "args": {"entries": ["Paris", "New York", "Rome"]}}
    coarse, fine = (
        Rig(tiny(architecture), dtype=dtype).generate(
            SHORT, beam_width=3, logits_processors=[catalog]
        )
        for dtype in ("bfloat16", "float64")
    )
    assert_ranked_as(coarse.outputs, fine.outputs, 0.03)


def test_the_encoder_runs_once_a_request_and_with_the_others(tiny, monkeypatch):
    rig, encoded = Rig(tiny("t5")), []
    forward = rig.core.model.forward

    def measured(batch):
        encoded.append(np.diff(batch.source.bounds)[batch.source.is_new].tolist())
        return forward(batch)

    monkeypatch.setattr(rig.core.model, "forward", measured)
    params = {"beam_width": 4, "max_tokens": 3, "ignore_eos": True}
    rig.generate_all([(LONG, params), (SHORT, params)])
    assert encoded == [[len(LONG), len(SHORT)], [], []]


def test_a_plugins_history_under_an_encoder_is_the_decoders_tokens(tiny):
    def record(input_ids, scores):
        calls.append(input_ids.tolist())
        return scores

    calls, rig = [], Rig(tiny("bart"), plugins={"record": record})
    (output,) = rig.generate(LONG, max_tokens=4, logits_processors=["record"]).outputs
    assert calls == [[[rig.info.decoder_start, *output.token_ids[:length]]] for length in range(4)]

from dataclasses import asdict, replace

import pytest
import torch

from hornbeam.engine import Engine, HornbeamError, Params, RankParams, to_tensors
from tests.engine.model.modules import load, options
from tests.engine.rig import processor
from tests.tiny import EOS, PAD

PROMPTS = [[40, 41, 42], [50], [60, 61]]
ITEMS = [[a, b, c] for a in (10, 11, 12) for b in range(20, a + 11) for c in (30, 31)][1:]
SEARCHES = {
    "distinct": {"beam_width": 4, "stochastic_beams": True, "temperature": 1.5, "top_k": 2},
    "biased": {"beam_width": 4, "stochastic_beams": True, "logit_bias": {10: 3}},
    "independent": {"n": 4, "temperature": 0.7},
    "beams": {"beam_width": 4},
    "greedy": {},
    "edited beams": {"beam_width": 4, "temperature": 2, "logprobs": 0},
}


@pytest.fixture(scope="module", params=["llama", "t5"])
def model(tiny, request):
    return load(tiny(request.param))


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, options()) as engine:
        engine.catalogs.put("items", ITEMS)
        yield engine


@torch.no_grad()
def recomputed(model, prompt, tokens, rule="vocabulary"):
    if model.config.is_encoder_decoder:
        logits = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([[PAD, *tokens]]))
    else:
        logits = model(torch.tensor([prompt + tokens]))
    values = []
    for at, (token, row) in enumerate(zip(tokens, logits[0][0, -len(tokens) - 1 :], strict=False)):
        if rule != "vocabulary":
            rivals = {item[at] for item in ITEMS if rule == "level" or item[:at] == tokens[:at]}
            values.append(row[token] - row[sorted(rivals)].logsumexp(0))
        else:
            values.append(row.log_softmax(0)[token])
    return torch.stack(values)


def assert_recomputed(model, results, rule="vocabulary"):
    draws = to_tensors(results)
    for prompt, result, *rows in zip(PROMPTS, results, *draws, strict=True):
        assert rows[2].any(1).sum() == len(result.outputs)
        for output, tokens, logprobs, mask in zip(result.outputs, *rows, strict=False):
            assert tokens[mask].tolist() == output.token_ids
            expected = recomputed(model, prompt, output.token_ids, rule)
            torch.testing.assert_close(logprobs[mask], expected, atol=1e-3, rtol=0)
    assert not draws.token_ids[~draws.mask].any()
    assert not draws.logprobs[~draws.mask].any()
    return draws


@pytest.mark.parametrize("rule", ["vocabulary", "level", "catalog"])
@pytest.mark.parametrize("search", SEARCHES)
def test_draws_have_the_logprobs_that_a_trainer_recomputes(engine, model, search, rule):
    catalog = processor("catalog", name="items", softmax_over=rule, exclude=[ITEMS[1]])
    params = Params(**SEARCHES[search], seed=0, logits_processors=[catalog])
    draws = assert_recomputed(model, engine.generate_many(PROMPTS, params), rule)
    assert draws.mask.shape == (3, params.output_count, 3)


def test_outputs_of_other_lengths_and_numbers_are_padded(engine, model):
    entries = [[[5], [6, 7, 8]], [[5, 6]], [[9], [5], [6]]]
    catalogs = [[processor("catalog", entries=each, end="eos")] for each in entries]
    params = [Params(beam_width=4, stochastic_beams=True, logits_processors=c) for c in catalogs]
    draws = assert_recomputed(model, engine.generate_many(PROMPTS, params))
    assert draws.mask.sum(2).sort().values.tolist() == [[0, 2, 4], [0, 0, 3], [2, 2, 2]]
    assert draws.token_ids[1, 0].tolist() == [5, 6, EOS, 0]


def test_free_text_and_a_batch_with_its_padding(engine, model):
    ids = torch.tensor([[PAD] * (3 - len(prompt)) + prompt for prompt in PROMPTS])
    params = Params(n=2, temperature=1, top_p=0.9, max_tokens=5)
    assert_recomputed(
        model, engine.generate_many({"input_ids": ids, "attention_mask": ids > 0}, params)
    )


def test_what_lacks_the_models_own_values_is_refused(engine):
    for fields in {"renormalize": True}, {"temperature": 2}:
        params = Params(beam_width=2, max_tokens=2, **fields)
        with pytest.raises(HornbeamError, match=r"results\[0\] lacks.*logprobs=0"):
            to_tensors(engine.generate_sync([5], params))
        assert to_tensors(engine.generate_sync([5], replace(params, logprobs=0))).mask.all()
    with pytest.raises(HornbeamError, match="results of generating"):
        to_tensors(engine.rank_many(PROMPTS, RankParams(catalog="items")))
    assert to_tensors([]).logprobs.shape == (0, 0, 0)


def test_a_result_has_no_field_for_them(engine):
    assert "_token_logprobs" not in asdict(engine.generate_sync([5], Params(max_tokens=1)))

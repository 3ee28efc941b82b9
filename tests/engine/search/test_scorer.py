"""The order of operations in docs/scores.md."""

import math

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.engine.oracles import (
    assert_ranked_as,
    own_logprobs,
    slow_search,
    transformers_beams,
    transformers_greedy,
)
from tests.engine.rig import Rig, processor

PROMPT = [40, 41, 300, 7, 99]
BIAS = {50: 5.0, 60: 4.0, 2: -1.0}
BANNED = list(range(100, 300))


def biased(logits):
    return logits.index_add(0, torch.tensor([*BIAS]), torch.tensor([*BIAS.values()]).double())


def banned(values):
    return values.index_fill(0, torch.tensor(BANNED), -math.inf)


def counted(tokens, values):
    counts = torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(values))
    return values - 0.5 * (counts > 0) - 0.25 * counts


def narrowed(values, *warpers):
    for warper in warpers:
        values = warper(None, values[None])[0]
    return values


BAN = {"logits_processors": [processor("ban_tokens", ids=BANNED)]}
RULES = {
    "temperature": ({"temperature": 0.6}, lambda _, x: (x / 0.6).log_softmax(0)),
    "bias, then temperature": (
        {"logit_bias": BIAS, "temperature": 2.0},
        lambda _, x: (biased(x) / 2).log_softmax(0),
    ),
    "processors after log-softmax": (BAN, lambda _, x: banned(x.log_softmax(0))),
    "renormalize": (BAN | {"renormalize": True}, lambda _, x: banned(x).log_softmax(0)),
    "penalties": (
        {"logit_bias": BIAS, "presence_penalty": 0.5, "frequency_penalty": 0.25},
        lambda tokens, x: counted(tokens, biased(x).log_softmax(0)),
    ),
    "penalties, renormalized": (
        {"logit_bias": BIAS, "temperature": 0.5, "renormalize": True}
        | {"presence_penalty": 0.5, "frequency_penalty": 0.25},
        lambda tokens, x: counted(tokens, biased(x) / 0.5).log_softmax(0),
    ),
    "top_k after processors": (
        BAN | {"top_k": 2},
        lambda _, x: narrowed(banned(x.log_softmax(0)), TopKLogitsWarper(2)),
    ),
    "top_p": ({"top_p": 0.15}, lambda _, x: narrowed(x.log_softmax(0), TopPLogitsWarper(0.15))),
    "min_p": ({"min_p": 0.7}, lambda _, x: narrowed(x.log_softmax(0), MinPLogitsWarper(0.7))),
    "top_k, then top_p": (
        {"top_k": 4, "top_p": 0.6},
        lambda _, x: narrowed(x.log_softmax(0), TopKLogitsWarper(4), TopPLogitsWarper(0.6)),
    ),
}


@pytest.mark.parametrize("rule", RULES)
def test_each_field_takes_its_effect_under_beams(terse, rule):
    params, values = RULES[rule]
    expected = slow_search(terse, PROMPT, [6], 6, values=values)
    result = Rig(terse).generate(PROMPT, beam_width=6, max_tokens=6, **params)
    assert_ranked_as(result.outputs, expected)
    assert [e.token_ids for e in expected] != [
        plain.token_ids for plain in transformers_beams(terse, PROMPT, 6, 6)
    ]


def test_at_width_one_processors_edit_raw_logits(tiny, rig):
    params = {"max_tokens": 25, "allowed_token_ids": list(range(30, 40))}
    others = [token for token in range(rig().info.vocab_size) if token not in range(30, 40)]
    (output,) = rig().generate(PROMPT, repetition_penalty=1.6, **params).outputs
    settings = {"repetition_penalty": 1.6, "suppress_tokens": others}
    assert output.token_ids == transformers_greedy(tiny(), PROMPT, 25, **settings)
    assert output.token_ids != rig().generate(PROMPT, **params).outputs[0].token_ids


@pytest.mark.parametrize(
    "params",
    [
        {},
        BAN,
        BAN | {"renormalize": True},
        {"logit_bias": BIAS},
        {"temperature": 0.5, "top_k": 3, "seed": 1, "n": 3},
    ],
    ids=lambda params: ",".join(params),
)
def test_at_width_one_the_sum_is_the_models_own(tiny, rig, params):
    for output in rig().generate(PROMPT, max_tokens=6, length_penalty=2.0, **params).outputs:
        length = len(output.token_ids)
        own = own_logprobs(tiny(), PROMPT, output.token_ids)[range(length), output.token_ids]
        assert output.cumulative_logprob == pytest.approx(own.sum().item(), abs=1e-4)
        assert output.score == pytest.approx(output.cumulative_logprob / length**2)


@pytest.mark.parametrize("width", [1, 3])
def test_logprobs_are_the_models_own_whatever_the_processors_do(tiny, rig, width):
    params = {"logit_bias": BIAS, "allowed_token_ids": [50, 60], "temperature": 0.5, "seed": 0}
    result = rig().generate(PROMPT, beam_width=width, max_tokens=4, logprobs=5, **params)
    for output in result.outputs:
        rows = own_logprobs(tiny(), PROMPT, output.token_ids)
        for token, row in zip(output.logprobs, rows, strict=True):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
            assert [rival.id for rival in token.top] == row.topk(5).indices.tolist()

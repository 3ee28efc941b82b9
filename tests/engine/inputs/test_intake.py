import math

import pytest

from hornbeam.engine.errors import InvalidRequest
from tests.engine.rig import Rig
from tests.tiny import BOS, CONTEXT

PROMPT = [40, 41, 300, 7, 99]
GROUPS = {"beam_groups": 2, "diversity_penalty": 1.0}


@pytest.mark.parametrize(
    ("prompt", "params", "param", "says"),
    [
        ("", {}, "prompt", "empty"),
        ([], {}, "prompt", "empty"),
        ([5, 10**30], {}, "prompt", "ids run from 0"),
        ([-1], {}, "prompt", "ids run from 0"),
        ([5] * (CONTEXT + 1), {}, "prompt", "context is 512"),
        ([5] * 500, {"max_tokens": 13}, "max_tokens", "leaves 12"),
        (PROMPT, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (PROMPT, {"max_tokens": 4, "min_tokens": 5}, "min_tokens", "exceeds max_tokens"),
        (PROMPT, {"beam_width": 0}, "beam_width", "at least 1"),
        (PROMPT, {"beam_width": []}, "beam_width", "at least 1"),
        (PROMPT, {"beam_width": [2, 4097]}, "beam_width", "--max-beam-width"),
        (PROMPT, {"beam_width": [8, 2], "n": 3}, "n", "beam_width of 2"),
        (PROMPT, {"beam_width": 5} | GROUPS, "beam_groups", "must divide"),
        (PROMPT, {"beam_width": [2, 4]} | GROUPS, "beam_groups", "per-step"),
        (PROMPT, {"beam_width": 4, "beam_groups": 2}, "diversity_penalty", "above 0"),
        (PROMPT, {"beam_width": 4, "diversity_penalty": 1.0}, "diversity_penalty", "beam_groups"),
        (PROMPT, {"temperature": math.nan}, "temperature", "between"),
        (PROMPT, {"top_p": 0.0}, "top_p", "above 0"),
        (PROMPT, {"stop": [""]}, "stop", "bytes long"),
        (PROMPT, {"stop_token_ids": [999]}, "stop_token_ids", "ids run from 0"),
        (PROMPT, {"logit_bias": {999: 1.0}}, "logit_bias", "ids run from 0"),
        (PROMPT, {"logits_processors": ["ban_token"]}, "logits_processors", "ban_tokens?"),
        (PROMPT, {"prediction": "a", "beam_width": 2}, "prediction", "beam_width 1"),
        (PROMPT, {"prediction": "a", "n": 2}, "prediction", "n 1"),
        (PROMPT, {"beam_width": 2000, "trace": True}, "trace", "nodes"),
        (PROMPT, {"beam_width": 2000, "logprobs": 100}, "max_tokens", "could come to hold"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_request_is_refused_by_name(rig, prompt, params, param, says):
    with pytest.raises(InvalidRequest) as refusal:
        rig().add(prompt, **params)
    assert refusal.value.param == param
    assert says in refusal.value.message


def test_a_prediction_is_refused_where_drafts_are_off(rig):
    with pytest.raises(InvalidRequest, match="--draft-tokens 0"):
        rig(draft_tokens=0).add(PROMPT, prediction="a")


@pytest.mark.parametrize(("architecture", "room"), [("llama", 16), ("t5", 15)])
def test_a_prompt_that_can_never_fit_the_cache_is_refused_at_once(tiny, architecture, room):
    rig = Rig(tiny(architecture), cache_tokens=20)
    with pytest.raises(InvalidRequest, match="--cache-tokens"):
        rig.add([5] * (room + 1), beam_width=4)
    result = rig.generate([5] * room, beam_width=4, max_tokens=2, ignore_eos=True)
    assert (len(result.outputs), result.warning) == (4, None)


@pytest.mark.parametrize("speculate", [None, "lookahead"])
def test_the_whole_context_can_be_used(tiny, speculate):
    rig = Rig(tiny("gpt2", max_position_embeddings=25), speculate=speculate)
    result = rig.generate(PROMPT, default_max_tokens=None, ignore_eos=True)
    assert len(result.outputs[0].token_ids) == 25 - len(PROMPT)


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_input_longer_than_the_encoder_takes_is_refused_and_never_cut(tiny, architecture):
    rig = Rig(tiny(architecture))
    with pytest.raises(InvalidRequest, match="encoder takes 512"):
        rig.add([5] * (CONTEXT + 1))
    assert rig.generate([5] * CONTEXT, max_tokens=2).usage.prompt_tokens == CONTEXT


def test_an_encoder_decoder_refuses_to_score_its_prompt(tiny):
    with pytest.raises(InvalidRequest, match="encoder-decoder"):
        Rig(tiny("t5")).add(PROMPT, prompt_logprobs=0)


def test_token_ids_are_used_exactly_as_given(rig):
    assert rig().generate([BOS, BOS, 7], max_tokens=1).prompt_token_ids == [BOS, BOS, 7]

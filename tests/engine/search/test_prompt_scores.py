import pytest

from tests.engine.oracles import assert_same_answer, own_logprobs

PROMPT = list(range(30, 53))


@pytest.mark.parametrize("options", [{}, {"max_batch_tokens": 5}, {"max_logits_bytes": 4000}])
@pytest.mark.parametrize("params", [{"max_tokens": 0}, {"max_tokens": 3, "beam_width": 2}])
def test_prompt_logprobs_are_the_models_own(tiny, rig, options, params):
    result = rig(**options).generate(PROMPT, prompt_logprobs=3, **params)
    rows = own_logprobs(tiny(), PROMPT[:1], PROMPT[1:])
    assert [token.id for token in result.prompt_logprobs] == PROMPT[1:]
    for token, row in zip(result.prompt_logprobs, rows, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert [rival.id for rival in token.top] == row.topk(3).indices.tolist()


def test_a_cached_prompt_is_scored_in_full(rig):
    rig = rig()
    first = rig.generate(PROMPT, prompt_logprobs=1, max_tokens=2)
    rig.generate(PROMPT, max_tokens=1)
    assert rig.generate(PROMPT, max_tokens=1).usage.cached_tokens == 16
    assert_same_answer(rig.generate(PROMPT, prompt_logprobs=1, max_tokens=2), first)


@pytest.mark.parametrize(("prompt", "n"), [(PROMPT, 1), (PROMPT[:1], 3)])
def test_scoring_alone_gives_empty_outputs(rig, prompt, n):
    result = rig().generate(prompt, prompt_logprobs=0, max_tokens=0, n=n, logprobs=1)
    assert [(o.text, o.token_ids, o.logprobs) for o in result.outputs] == [("", [], [])] * n
    assert len(result.prompt_logprobs) == len(prompt) - 1


def test_a_prompt_that_is_preempted_half_scored_is_scored_once(rig):
    params = {"prompt_logprobs": 1, "max_tokens": 1}
    tight = rig(cache_tokens=34, max_batch_tokens=4)
    older = [9, 8], {"n": 3, "temperature": 1.0, "seed": 0, "max_tokens": 10, "ignore_eos": True}
    _, result = tight.generate_all([older, (PROMPT, params)])
    assert tight.stats.preemptions
    assert_same_answer(result, rig().generate(PROMPT, **params))

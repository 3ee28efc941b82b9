import math
from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.engine.oracles import assert_fits, assert_same_answer, plain_logits, transformers_greedy
from tests.engine.rig import Rig
from tests.tiny import EOS

PROMPT = [40, 41, 300, 7, 99]


def test_greedy_search_equals_transformers(terse, kernel):
    prompts = [[token, *PROMPT] for token in range(10, 18)]
    rig = Rig(terse, dtype="float32", enable_beam_search_kernel=kernel)
    results = rig.generate_all([(prompt, {"max_tokens": 8}) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        assert output.token_ids == transformers_greedy(terse, prompt, 8)
        assert output.finish_reason == ("stop" if output.token_ids[-1] == EOS else "length")
        assert result.proven is None
    assert {result.outputs[0].finish_reason for result in results} == {"stop", "length"}


def test_seeded_samples_differ_from_each_other_and_repeat_among_any_neighbours(rig):
    seeded = PROMPT, {"n": 4, "temperature": 1.0, "seed": 7, "max_tokens": 8}
    unseeded = PROMPT, {"n": 2, "temperature": 1.0, "max_tokens": 8}
    first, one = rig().generate_all([seeded, unseeded])
    other, _, second = rig().generate_all([unseeded, unseeded, seeded])
    assert len({tuple(output.token_ids) for output in first.outputs}) == 4
    assert [output.index for output in first.outputs] == [0, 1, 2, 3]
    assert_same_answer(first, second)
    assert [o.token_ids for o in one.outputs] != [o.token_ids for o in other.outputs]


def test_a_sample_does_not_depend_on_how_many_are_drawn(terse):
    params = {"temperature": 1.0, "seed": 3, "max_tokens": 12}
    few, many = (Rig(terse).generate(PROMPT, n=n, **params).outputs for n in (2, 9))
    assert [o.token_ids for o in few] == [o.token_ids for o in many[:2]]
    assert len({len(output.token_ids) for output in many}) > 1


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.5, "top_k": 5}, [TopKLogitsWarper(5)]),
        ({"temperature": 1.5, "top_p": 0.3}, [TopPLogitsWarper(0.3)]),
        ({"temperature": 1.0, "min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        (
            {"temperature": 0.8, "top_k": 12, "top_p": 0.8, "min_p": 0.1},
            [TopKLogitsWarper(12), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)],
        ),
    ],
    ids=["whole", "top_k", "top_p", "min_p", "all"],
)
def test_frequencies_fit_the_processed_distribution(tiny, rig, params, warpers):
    scores = plain_logits(tiny(), PROMPT, [[]])[0] / params["temperature"]
    for warper in warpers:
        scores = warper(None, scores)
    outputs = (
        rig(cache_tokens=8192).generate(PROMPT, n=4000, max_tokens=1, seed=1, **params).outputs
    )
    counts = Counter(output.token_ids[0] for output in outputs)
    assert_fits(counts, dict(enumerate(scores[0].softmax(0).tolist())))


def test_draws_are_independent_across_positions_and_seeds(rig):
    def flat(input_ids, scores):
        return torch.zeros_like(scores).index_fill_(1, torch.arange(4, scores.shape[1]), -math.inf)

    params = {"temperature": 1.0, "max_tokens": 2, "ignore_eos": True, "n": 20}
    requests = [(PROMPT, params | {"seed": s, "logits_processors": ["flat"]}) for s in range(80)]
    results = rig(plugins={"flat": flat}).generate_all(requests)
    counts = Counter(tuple(o.token_ids) for result in results for o in result.outputs)
    assert_fits(counts, {(a, b): 1 / 16 for a in range(4) for b in range(4)})


@pytest.mark.parametrize("seed", [0, -1, 2**63, 2**64])
def test_no_seed_favours_a_token(rig, seed):
    """Zero is a fixed point of the hash, and the noise is largest where the hash is zero."""
    params = {"temperature": 1.0, "max_tokens": 1, "logit_bias": {0: -20.0}}
    assert rig().generate(PROMPT, seed=seed, **params).outputs[0].token_ids != [0]

"""A draw from the legal tokens' logits alone equals one from whole rows."""

import pytest

from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor

TOKENS = [[a, b, 30][: 2 + b % 2] for a in range(10, 17) for b in range(20, a + 11)]
DRAWS = [
    {"beam_width": 9, "stochastic_beams": True},
    {"beam_width": 5, "stochastic_beams": True, "temperature": 0.01, "logprobs": 0, "trace": True},
    {"n": 16, "temperature": 3.0, "min_tokens": 3},
    {"n": 6, "temperature": 2.0, "stop_token_ids": [7]},
]


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize("args", [{}, {"end": "eos", "softmax_over": "level"}, {"end": "boundary"}])
def test_a_draw_is_the_same_beside_a_request_that_needs_whole_rows(
    tiny, architecture, draw, args, kernel
):
    rig = Rig(tiny(architecture), enable_beam_search_kernel=kernel, max_logits_bytes=4 * 325 * 7)
    catalog = processor("catalog", entries=TOKENS, exclude=TOKENS[:2], **args)
    requests = [
        ([9, seed], draw | {"seed": seed, "logits_processors": [catalog]}) for seed in (5, 6)
    ]
    neighbour = [8], {"max_tokens": 9, "min_tokens": 9, "logit_bias": {9: 1.0}}
    whole = rig.generate_all([*requests, neighbour])
    for ours, theirs in zip(rig.generate_all(requests), whole, strict=False):
        assert_same_answer(ours, theirs)

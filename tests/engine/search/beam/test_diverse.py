import pytest

from tests.engine.oracles import assert_ranked_as, own_logprobs, slow_search
from tests.engine.rig import Rig

PROMPT = [40, 41, 300, 7, 99]


@pytest.mark.parametrize(("groups", "each"), [(2, 1), (2, 3), (4, 2), (6, 1)])
@pytest.mark.parametrize("penalty", [0.05, 0.8, 50.0])
@pytest.mark.parametrize("settings", [{}, {"length_penalty": 0.0, "early_stopping": True}], ids=len)
def test_groups_equal_the_slow_search(terse, groups, each, penalty, settings):
    settings = settings | {"diversity_penalty": penalty}
    result = Rig(terse).generate(
        PROMPT, beam_width=groups * each, beam_groups=groups, max_tokens=7, **settings
    )
    expected = slow_search(terse, PROMPT, [each], 7, groups=groups, **settings)
    assert_ranked_as(result.outputs, expected)
    assert result.proven is None


def test_the_penalty_parts_the_groups_and_stays_out_of_the_scores(tiny, rig):
    result = rig().generate(PROMPT, beam_width=4, beam_groups=4, diversity_penalty=50, max_tokens=5)
    for column in zip(*(output.token_ids for output in result.outputs), strict=True):
        assert len(set(column)) == 4
    for output in result.outputs:
        rows = own_logprobs(tiny(), PROMPT, output.token_ids)
        total = rows[range(5), output.token_ids].sum().item()
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-4)


def test_an_output_that_several_groups_find_is_returned_once(rig):
    params = {"beam_width": 3, "beam_groups": 3, "diversity_penalty": 1e-6, "max_tokens": 5}
    (output,) = rig().generate(PROMPT, **params).outputs
    assert output.token_ids == rig().generate(PROMPT, max_tokens=5).outputs[0].token_ids


def test_the_last_token_is_steered_like_any_other(tiny, rig):
    result = rig().generate(PROMPT, beam_width=4, beam_groups=4, diversity_penalty=50, max_tokens=1)
    likeliest = own_logprobs(tiny(), PROMPT, [0])[0].topk(4).indices
    assert [output.token_ids for output in result.outputs] == likeliest[:, None].tolist()

"""`softmax_over` on the `catalog` processor: every search follows the same distribution."""

import pytest

from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, plain_logits
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import confined, score_entries, support, true_ranking
from tests.engine.search.rank.cases import CLOSE, COMMA, ENDS, with_ids
from tests.tiny import EOS

SEQUENCES = [[40, 50, 60], [40, 50, 61], [40, 51], [41, 52, COMMA, 62], [41, 53], [42, 50, 63]]
NESTED = [*SEQUENCES, [41, 52], [42]]
rules = pytest.mark.parametrize("rule", ["level", "catalog"])


def in_catalog(sequences, rule, **args):
    return [processor("catalog", entries=with_ids(sequences), softmax_over=rule, **args)]


@rules
@pytest.mark.parametrize("architecture", ["llama", "bart"])
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize(
    "more",
    [{}, {"logprobs": 2}, {"top_k": 100}, {"logit_bias": {99: 5}}, {"stochastic_beams": True}],
    ids=str,
)
def test_wide_beams_give_the_ranking_and_exclusions_change_no_score(
    tiny, kernel, architecture, rule, end, more
):
    sequences = SEQUENCES if end == "none" else NESTED
    rig, entries = Rig(tiny(architecture), enable_beam_search_kernel=kernel), with_ids(sequences)
    legal = [entry for entry in entries if entry["id"] not in (1, 6)]
    truth, _ = true_ranking(tiny(architecture), PROMPT, entries, end, 0, legal, rule)
    catalog = in_catalog(sequences, rule, end=end, exclude=[1, 6])
    outputs = rig.generate(PROMPT, beam_width=8, logits_processors=catalog, **more).outputs
    assert_ranked_as(sorted(outputs, key=lambda output: -output.score), truth)


@rules
@pytest.mark.parametrize("temperature", [0, 3.0])
def test_samples_and_their_logprobs_follow_the_rule(tiny, rig, rule, temperature):
    params = {"n": 16 if temperature else 1, "temperature": temperature, "seed": 0}
    catalog = in_catalog(NESTED, rule, end="eos", exclude=[0])
    scored = score_entries(tiny(), PROMPT, NESTED, "eos", rule)
    for logprobs in None, 20:
        result = rig().generate(PROMPT, logits_processors=catalog, logprobs=logprobs, **params)
        for output in result.outputs:
            expected = scored[tuple(output.token_ids[:-1])][1]
            assert output.cumulative_logprob == pytest.approx(expected, **CLOSE)
    for output in result.outputs:
        rows = plain_logits(tiny(), PROMPT, [output.token_ids])[0]
        for depth, token in enumerate(output.logprobs):
            tokens = support(NESTED, output.token_ids[:depth], rule, [EOS])
            expected = dict(
                zip(tokens, confined(rows[depth], tokens)[tokens].tolist(), strict=True)
            )
            assert {top.id: top.logprob for top in token.top} == pytest.approx(expected, **CLOSE)
            assert token.logprob == pytest.approx(expected[token.id], **CLOSE)


@rules
@pytest.mark.parametrize("more", [{}, {"logprobs": 0}], ids=str)
def test_after_a_marker_the_rule_holds_for_the_entry_alone(tiny, kernel, rule, more):
    rig = Rig(tiny(), enable_beam_search_kernel=kernel)
    params = {"beam_width": 6, "constrain_after": "=", "max_free_tokens": 2} | more
    result = rig.generate(PROMPT, logits_processors=in_catalog(SEQUENCES, rule), **params)
    for output in result.outputs:
        entry = SEQUENCES[output.entry]
        thought = output.token_ids[: -len(entry)]
        rows = plain_logits(tiny(), PROMPT, [thought])[0].log_softmax(1)
        scored = score_entries(tiny(), [*PROMPT, *thought], SEQUENCES, "none", rule)
        expected = float(rows[range(len(thought)), thought].sum()) + scored[tuple(entry)][1]
        assert output.cumulative_logprob == pytest.approx(expected, **CLOSE)


@pytest.mark.parametrize(
    ("params", "says"),
    [
        ({"logits_processors": in_catalog(SEQUENCES, "codebook")}, "softmax_over must be"),
        ({"logits_processors": in_catalog(SEQUENCES, "level"), "renormalize": True}, "renormalize"),
        ({"logits_processors": in_catalog(SEQUENCES, "level") * 2}, "only the first catalog"),
    ],
)
def test_a_mix_without_meaning_is_refused(rig, params, says):
    with pytest.raises(InvalidRequest, match=says):
        rig().generate(PROMPT, beam_width=2, **params)

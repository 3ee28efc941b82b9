"""Stochastic beam search, against the arithmetic of sampling without replacement."""

import math
import re
from collections import Counter
from itertools import permutations

import pytest

from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_fits, assert_ranked_as, own_logprobs, plain_logits
from tests.engine.processors.brute_force import PROMPT, rank
from tests.engine.rig import Rig, processor
from tests.tiny import EOS

# Of different lengths, and one begins another, so finished outputs compete with live beams.
ENTRIES = [[10], [10, 11], [10, 12, 13], [11, 10], [11, 12], [12, 13, 10], [12, 13, 11]]
CATALOG = {
    "logits_processors": [processor("catalog", entries=ENTRIES, end="eos")],
    "stochastic_beams": True,
}


def chances(model, temperature, top_k=None):
    """Of each entry under plain sampling: every step is renormalized over its legal tokens."""
    outputs, found = [[*entry, EOS] for entry in ENTRIES], {}
    for output in outputs:
        chance = 1.0
        for at, row in enumerate(plain_logits(model, PROMPT, [output])[0, :-1] / temperature):
            legal = {other[at] for other in outputs if other[:at] == output[:at]}
            legal = sorted(legal, key=lambda token: -row[token])[:top_k]
            chance *= float((row[output[at]] - row[legal].logsumexp(0)).exp())
            chance *= output[at] in legal
        found[tuple(output)] = chance
    return {output: chance for output, chance in found.items() if chance}


@pytest.mark.parametrize(("width", "narrowing"), [(1, {}), (3, {}), (2, {"top_k": 2})])
def test_draws_fit_sampling_without_replacement(tiny, rig, width, narrowing):
    params = CATALOG | narrowing | {"beam_width": width, "temperature": 2.0}
    results = rig().generate_all([(PROMPT, params | {"seed": seed}) for seed in range(400)])
    draws = [tuple(tuple(output.token_ids) for output in result.outputs) for result in results]

    single, exact = chances(tiny(), 2.0, **narrowing), {}
    for draw in permutations(single, width):
        left = [1 - sum(map(single.get, draw[:at])) for at in range(width)]
        exact[draw] = math.prod(map(single.get, draw)) / math.prod(left)
    assert_fits(Counter(draws), exact)
    for output in single:
        included = sum(chance for draw, chance in exact.items() if output in draw)
        spread = math.sqrt(included * (1 - included) / len(draws))
        assert abs(sum(output in draw for draw in draws) / len(draws) - included) <= 4 * spread


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@pytest.mark.parametrize("scoring", [{"length_penalty": 0.5}, {"renormalize": True}])
def test_a_width_that_holds_the_catalog_scores_every_entry(tiny, architecture, scoring, kernel):
    rig = Rig(tiny(architecture), enable_beam_search_kernel=kernel)
    result = rig.generate(PROMPT, beam_width=9, seed=1, **CATALOG, **scoring)
    by_score = sorted(result.outputs, key=lambda output: -output.score)
    assert_ranked_as(by_score, rank(tiny(architecture), PROMPT, ENTRIES, **scoring))
    assert result.proven is None


def test_scores_stay_the_models_own_whatever_shapes_the_draw(tiny, rig):
    shaping = {"temperature": 3.0, "top_p": 0.9, "logit_bias": {50: 5.0}, "max_tokens": 4}
    outputs = rig().generate(PROMPT, beam_width=5, stochastic_beams=True, **shaping).outputs
    assert len({tuple(output.token_ids) for output in outputs}) == 5
    for output in outputs:
        tokens = output.token_ids
        total = float(own_logprobs(tiny(), PROMPT, tokens)[range(len(tokens)), tokens].sum())
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-4)
        assert output.score == pytest.approx(total / len(tokens), abs=1e-4)


def test_a_seed_gives_one_order_of_which_any_width_takes_the_beginning(rig):
    def draw(**params):
        outputs = rig().generate(PROMPT, **CATALOG | {"temperature": 4.0} | params).outputs
        return [output.token_ids for output in outputs]

    for seed in range(5):
        order = draw(beam_width=7, seed=seed)
        assert draw(beam_width=3, seed=seed) == draw(beam_width=5, n=3, seed=seed) == order[:3]
    assert len({str(draw(beam_width=7)) for _ in range(6)}) > 1


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (processor("regex", pattern="[0-9]{3}"), "[0-9]{3}"),
        (processor("regex", pattern=" (the|is|New York|negative)"), " (the|is|New York|negative)"),
        (processor("require", phrases=["Paris"]), "(?s).*Paris.*"),
    ],
)
def test_it_draws_different_legal_outputs_under_any_constraint(rig, constraint, pattern):
    params = {"beam_width": 4, "stochastic_beams": True, "max_tokens": 12, "renormalize": True}
    for seed in range(3):
        outputs = (
            rig().generate(PROMPT, logits_processors=[constraint], seed=seed, **params).outputs
        )
        assert len({output.text for output in outputs}) == 4
        assert all(re.fullmatch(pattern, output.text) for output in outputs)
        assert sum(math.exp(output.cumulative_logprob) for output in outputs) <= 1 + 1e-6


@pytest.mark.parametrize(
    "params",
    [
        {"beam_groups": 2, "diversity_penalty": 1.0},
        {"beam_groups": 2},
        {"beam_width": [2, 4]},
        {"early_stopping": True},
        {"logits_processors": [processor("catalog", entries=ENTRIES, end="none")]},
    ],
)
def test_what_would_spoil_the_draw_is_refused_by_name(rig, params):
    with pytest.raises(InvalidRequest, match="stochastic_beams"):
        rig().add(PROMPT, **{"beam_width": 4, "stochastic_beams": True} | params)

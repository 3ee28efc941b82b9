"""`proven`, where brute force knows the true best."""

import random
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.engine.oracles import assert_ranked_as, plain_logits
from tests.engine.processors.brute_force import PENALTIES, PROMPT, catalogs, rank
from tests.engine.rig import Rig, processor
from tests.tiny import EOS


def assert_proof_holds(result, truth):
    assert_ranked_as(result.outputs[: result.proven], truth[: result.proven])


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@settings(max_examples=50)
@given(
    catalogs(8, 30),
    st.sampled_from(["eos", "none"]),
    PENALTIES,
    st.booleans(),
    st.fixed_dictionaries(
        {"beam_width": st.integers(2, 8) | st.sampled_from([[2, 6], [6, 2], [1, 3]])},
        optional={"early_stopping": st.sampled_from([True, "never"]), "top_k": st.integers(1, 3)},
    ),
)
def test_proven_outputs_are_the_true_best_in_order(
    tiny, architecture, entries, end, length_penalty, renormalize, params
):
    name, scoring = (
        tiny(architecture),
        {"length_penalty": length_penalty, "renormalize": renormalize},
    )
    chain = [processor("catalog", entries=entries, end=end)]
    result = Rig(name).generate(PROMPT, logits_processors=chain, **params, **scoring)
    assert_proof_holds(result, rank(name, PROMPT, entries, end, **scoring))


@pytest.mark.parametrize("length_penalty", [-1, 0, 1])
def test_a_narrow_beam_often_proves_something_and_never_its_mistakes(tiny, rig, length_penalty):
    chance, proofs, mistakes = random.Random(0), 0, 0
    for _ in range(30):
        drawn = {tuple(chance.choices(range(10, 18), k=chance.randint(2, 3))) for _ in range(40)}
        entries = [list(entry) for entry in sorted(drawn)]
        scoring = {"length_penalty": length_penalty, "renormalize": True}
        chain = [processor("catalog", entries=entries, end="eos")]
        result = rig().generate(PROMPT, beam_width=4, logits_processors=chain, **scoring)
        truth = rank(tiny(), PROMPT, entries, **scoring)
        assert_proof_holds(result, truth)
        proofs += result.proven > 0
        mistakes += [o.token_ids for o in result.outputs] != [e.token_ids for e in truth[:4]]
    assert proofs >= 15
    assert mistakes > 0


@pytest.mark.parametrize(("length_penalty", "odd_length"), [(1, 30), (-1, 1)])
def test_a_discarded_prefix_is_bounded_by_its_own_entries(tiny, rig, length_penalty, odd_length):
    """Token 12 is discarded at once. An entry of a kinder length, elsewhere, is no help to it."""
    entries = [[10] * odd_length, [11] * 6, [12] * 6]
    scoring = {"length_penalty": length_penalty, "renormalize": True}
    chain = [processor("catalog", entries=entries, end="none")]
    logits = plain_logits(tiny(), PROMPT, [[]])[0, 0].tolist()
    params = {"beam_width": 2, "logit_bias": {t: -logits[t] - (t == 12) for t in (10, 11, 12)}}
    assert rig().generate(PROMPT, logits_processors=chain, **params, **scoring).proven == 2


@settings(max_examples=40)
@given(st.integers(2, 6), PENALTIES, st.integers(0, 2), st.integers(3, 300))
def test_proof_holds_for_free_text_with_its_ends_and_limits(
    tiny, rig, width, length_penalty, min_tokens, word
):
    tokens, prompt = [10, 11, 12], [word]
    every = [[list(entry) for entry in product(tokens, repeat=n)] for n in range(4)]
    ended = [entry for entries in every[min_tokens:3] for entry in entries]
    truth = rank(tiny(), prompt, ended, "eos", length_penalty)
    truth += rank(tiny(), prompt, every[3], "none", length_penalty)
    limits = {"min_tokens": min_tokens, "max_tokens": 3, "allowed_token_ids": [*tokens, EOS]}
    result = rig().generate(prompt, beam_width=width, length_penalty=length_penalty, **limits)
    assert_proof_holds(result, sorted(truth, key=lambda expected: -expected.score))


def unchanged(input_ids, scores):
    return scores


class Lowering:
    only_lowers_scores = True

    def __call__(self, input_ids, scores):
        return scores - 1


@pytest.mark.parametrize(
    ("params", "provable"),
    [
        ({"beam_width": 1}, False),
        ({"beam_groups": 2, "diversity_penalty": 1}, False),
        ({"presence_penalty": -1}, False),
        ({"presence_penalty": 5, "frequency_penalty": -1}, False),
        ({"logits_processors": ["unchanged"]}, False),
        ({"logits_processors": ["lowering"]}, True),
        ({"presence_penalty": 1, "repetition_penalty": 0.5, "logit_bias": {10: 5}}, True),
    ],
)
def test_there_is_no_proof_where_a_sum_could_rise_or_beams_do_not_compete(rig, params, provable):
    engine = rig(plugins={"unchanged": unchanged, "lowering": Lowering})
    result = engine.generate(PROMPT, **{"beam_width": 4, "max_tokens": 1} | params)
    assert result.proven == (4 if provable else None)


@pytest.mark.parametrize("min_tokens", [0, 8])
def test_an_output_that_a_full_cache_cut_short_is_not_proven(rig, min_tokens):
    params = {"min_tokens": min_tokens, "length_penalty": 0, "ignore_eos": True}
    result = rig(cache_tokens=22).generate(PROMPT, beam_width=4, max_tokens=30, **params)
    assert "outgrew" in result.warning
    assert result.proven == 0

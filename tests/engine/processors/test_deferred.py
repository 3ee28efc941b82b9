"""`constrain_after`: free text up to a marker, and the constraints from there."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hornbeam.engine import Chat
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_same_answer, own_logprobs, transformers_greedy
from tests.engine.processors.brute_force import PROMPT, rank
from tests.engine.rig import Rig, processor
from tests.tiny import CHAT_TEMPLATE, CONTEXT, EOS, make_tokenizer, save_model

CITIES = ["Paris", "New York", "New York City"]
CATALOG = processor("catalog", entries=CITIES)
SEARCHES = [
    {},
    {"temperature": 1.0, "n": 5, "seed": 0},
    {"beam_width": 5},
    {"beam_width": 5, "stochastic_beams": True, "seed": 0},
    {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1.0},
]
CONSTRAINTS = [
    (CATALOG, "|".join(CITIES)),
    (processor("catalog", entries=CITIES, end="eos"), "|".join(CITIES)),
    (processor("catalog", entries=CITIES[:2], end="none"), "Paris|New York"),
    (processor("regex", pattern="[a-c]{2}!"), "[a-c]{2}!"),
    (processor("json_schema", schema={"type": "boolean"}), "true|false"),
    (processor("require", phrases=["Paris"]), "(?s).*Paris.*"),
]
THINKING = CHAT_TEMPLATE + "{% if enable_thinking is not false %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its marker is a special token, and its chat template opens a block."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.chat_template = THINKING
    return save_model(tmp_path_factory.mktemp("thinker"), tokenizer=tokenizer)


@pytest.mark.parametrize(("constraint", "pattern"), CONSTRAINTS)
def test_each_output_enters_the_constraint_after_its_own_marker(thinker, constraint, pattern):
    rig, lengths = Rig(thinker), set()
    marker = rig.vocabulary.token_ids["</think>"]
    params = {"constrain_after": "</think>", "max_free_tokens": 6, "logit_bias": {marker: 5.0}}
    params |= {"logits_processors": [constraint], "max_tokens": 20}
    for result in rig.generate_all([(PROMPT, params | search) for search in SEARCHES]):
        for output in result.outputs:
            answer = output.text.partition("</think>")[2]
            assert re.fullmatch(pattern, answer)
            assert output.entry == (answer if constraint["name"] == "catalog" else None)
            lengths.add(output.token_ids.index(marker))
    assert len(lengths) > 2
    assert max(lengths) <= 6


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@given(
    st.sampled_from(["</think>", "is", "isis", "the", " the t", "aab", "é\n\n"]),
    st.integers(0, 5),
    st.sampled_from(SEARCHES),
)
def test_a_marker_counts_in_any_spelling_and_no_token_crosses_it(
    tiny, architecture, marker, free, search
):
    rig = Rig(tiny(architecture))
    # The model is drawn to the marker's letters, so that beams are part of the way into it.
    pieces = enumerate(rig.vocabulary.pieces)
    bias = {token: 6.0 for token, piece in pieces if piece and piece[:1] in marker.encode()}
    params = {"constrain_after": marker, "max_free_tokens": free, "logit_bias": bias}
    chain = [processor("catalog", entries=["1", "22"], prefix="")]
    for output in rig.generate(PROMPT, logits_processors=chain, **params, **search).outputs:
        assert output.text.partition(marker)[2] == output.entry
        assert output.finish_reason == "stop"


def test_the_free_text_is_the_models_own_and_scores_cover_it_all(tiny, rig):
    engine = rig()
    chain = [processor("catalog", entries=CITIES, end="eos")]
    params = {"constrain_after": "</think>", "max_free_tokens": 5, "logits_processors": chain}
    (output,) = engine.generate(PROMPT, **params).outputs
    forced = engine.vocabulary.spell("</think>", "")
    tokens = output.token_ids
    assert (
        tokens[: 5 + len(forced)]
        == transformers_greedy(tiny(), PROMPT, 5, min_new_tokens=5) + forced
    )
    total = own_logprobs(tiny(), PROMPT, tokens)[range(len(tokens)), tokens].sum()
    assert output.cumulative_logprob == pytest.approx(float(total), abs=1e-4)


@pytest.mark.parametrize("end", ["eos", "none", "boundary"])
def test_a_width_that_holds_the_catalog_equals_ranking_it_after_the_marker(thinker, end):
    rig = Rig(thinker)
    marker = rig.vocabulary.token_ids["</think>"]
    params = {"constrain_after": "</think>", "max_free_tokens": 0, "length_penalty": 0.0}
    chain = [processor("catalog", entries=CITIES, end=end)]
    result = rig.generate(PROMPT, beam_width=3, logits_processors=chain, **params)
    thought = float(own_logprobs(thinker, PROMPT, [marker])[0, marker])
    ranked = rig.rank([*PROMPT, marker], candidates=CITIES, end=end).results
    assert [o.entry for o in result.outputs] == [r.entry for r in ranked]
    answers = [output.score - thought for output in result.outputs]
    assert answers == pytest.approx([r.logprob for r in ranked], abs=1e-4)
    if end != "boundary":
        entries = [rig.vocabulary.spell(city, "") for city in CITIES]
        truth = rank(thinker, [*PROMPT, marker], entries, end, length_penalty=0)
        assert answers == pytest.approx([each.score for each in truth], abs=1e-4)


@pytest.mark.parametrize("marker", ["Answer:", "Answer: "])
def test_an_entry_is_spelled_as_after_a_prompt_that_ends_in_the_marker(rig, marker):
    engine = rig()
    chain = [processor("catalog", entries=["New York"])]
    params = {"constrain_after": marker, "max_free_tokens": 0, "logits_processors": chain}
    (output,) = engine.generate(PROMPT, **params).outputs
    assert output.text == "Answer: New York"
    assert output.token_ids == engine.vocabulary.encode_prompt(output.text)


@pytest.mark.parametrize("default", [64, None])
def test_the_default_length_leaves_room_for_the_answer(rig, default):
    """The context is too short for the default thought, so that is what gives way."""
    params = {"constrain_after": "</think>", "default_max_tokens": default}
    prompt = [7] * (CONTEXT - 40)
    (output,) = rig().generate(prompt, logits_processors=[CATALOG], **params).outputs
    assert (output.entry in CITIES, output.finish_reason) == (True, "stop")
    assert len(output.token_ids) > 25


def test_an_output_that_never_reaches_the_marker_is_cut_off(rig):
    params = {"constrain_after": "</think>", "max_tokens": 4, "logit_bias": {EOS: 50.0}}
    result = rig().generate(PROMPT, beam_width=2, logits_processors=[CATALOG], **params)
    assert [(o.entry, o.finish_reason) for o in result.outputs] == [(None, "length")] * 2
    assert result.proven == 0


def test_stop_strings_wait_for_the_marker_but_a_prefix_does_not(rig):
    engine = rig()
    params = {"constrain_after": "</think>", "max_free_tokens": 5, "stop": "!"}
    params |= {"logit_bias": {engine.vocabulary.spell("!", "")[0]: 50.0}}
    chain = [processor("force_prefix", text="12")]
    (output,) = engine.generate(PROMPT, logits_processors=chain, **params).outputs
    assert (output.text, output.finish_reason) == ("12!!!</think>", "stop")


@pytest.mark.parametrize("search", SEARCHES)
def test_a_stream_equals_the_unstreamed_answer(thinker, search):
    rig = Rig(thinker)
    params = {"constrain_after": "</think>", "max_free_tokens": 4, "logits_processors": [CATALOG]}
    early, late, result = rig.stream(PROMPT, **params, **search)
    assert_same_answer(result, rig.generate(PROMPT, **params, **search))
    assert "".join(p.delta for p in early + late if p.index == 0) == result.outputs[0].text


def test_a_constraint_or_a_ranking_inside_an_open_thinking_block_is_refused(thinker):
    rig, messages = Rig(thinker), [{"role": "user", "content": "Where?"}]
    thinks, answers = Chat(messages), Chat(messages, template_kwargs={"enable_thinking": False})
    for prompt in thinks, "Where? <think>\n":
        with pytest.raises(InvalidRequest, match='Send constrain_after "</think>"'):
            rig.add(prompt, logits_processors=[CATALOG])
        with pytest.raises(InvalidRequest, match='closes it with "</think>"'):
            rig.add_rank(prompt, candidates=CITIES)
    with pytest.raises(InvalidRequest, match="enable_thinking") as refused:
        rig.add_rank(thinks, candidates=CITIES)
    assert refused.value.param == "chat_template_kwargs"

    deferred = {"constrain_after": "</think>", "max_free_tokens": 1}
    assert rig.generate(thinks, logits_processors=[CATALOG], **deferred).outputs[0].entry in CITIES
    assert rig.generate(answers, logits_processors=[CATALOG]).outputs[0].entry in CITIES
    whole = processor("regex", pattern="a</think>b")
    assert rig.generate(thinks, logits_processors=[whole]).outputs[0].text == "a</think>b"
    as_ids = rig.generate(thinks, max_tokens=2).prompt_token_ids
    assert rig.rank(as_ids, candidates=CITIES).proven == len(CITIES)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"max_free_tokens": 3}, "max_free_tokens needs constrain_after"),
        ({"constrain_after": "x", "max_free_tokens": -1}, "max_free_tokens must be at least 0"),
        ({"constrain_after": ""}, "constrain_after must be 1 to 256 bytes"),
        ({"constrain_after": "</s>"}, "constrain_after cannot hold a token that"),
        ({"constrain_after": "x", "max_free_tokens": CONTEXT}, "max_free_tokens"),
    ],
)
def test_a_bad_marker_or_limit_is_refused_by_name(rig, params, message):
    with pytest.raises(InvalidRequest, match=message):
        rig().add(PROMPT, **params)

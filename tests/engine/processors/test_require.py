import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine.errors import NoLegalOutput
from tests.engine.oracles import assert_ranked_as, own_logprobs
from tests.engine.processors.brute_force import PROMPT, rank
from tests.engine.rig import Rig, processor
from tests.tiny import EOS

# They overlap, repeat their own beginnings, and split characters between tokens.
TEXTS = st.sampled_from(["Paris", "New York", "York City", "is", "1121", "12", "北京", " the", "!"])
PHRASES = st.lists(TEXTS | st.lists(TEXTS, min_size=1, max_size=3), min_size=1, max_size=3)
SEARCHES = [
    {},
    {"temperature": 1, "n": 4, "seed": 0},
    {"beam_width": 2},
    {"beam_width": 5},
    {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1},
]


def requiring(*phrases):
    return [processor("require", phrases=list(phrases))]


def holds(text, phrases):
    return all(any(t in text for t in ([p] if isinstance(p, str) else p)) for p in phrases)


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@settings(max_examples=30)
@given(PHRASES, st.sampled_from(SEARCHES), st.integers(0, 4), st.sampled_from([0, 8]))
def test_every_output_holds_every_phrase(tiny, architecture, phrases, params, spare, end_bias):
    engine = Rig(tiny(architecture))
    firsts = [phrase if isinstance(phrase, str) else phrase[0] for phrase in phrases]
    enough = sum(len(engine.vocabulary.tokenizer.encode(text)) for text in firsts)
    enough += 2 * (architecture == "bart")  # its forced first and last tokens
    chain, bias = requiring(*phrases), {EOS: end_bias}
    result = engine.generate(
        PROMPT, max_tokens=enough + spare, logit_bias=bias, logits_processors=chain, **params
    )
    assert len(result.outputs) >= params.get("n", 1)
    for output in result.outputs:
        assert holds(output.text, phrases)


def test_greedy_search_is_left_alone_until_the_tokens_only_just_suffice(rig):
    free = rig().generate(PROMPT, min_tokens=7, max_tokens=7).outputs[0]
    [output] = rig().generate(PROMPT, max_tokens=10, logits_processors=requiring("123")).outputs
    assert output.token_ids[:7] == free.token_ids
    assert output.text.endswith("123")


def test_with_no_token_to_spare_the_outputs_are_the_phrases_in_each_order(tiny, rig):
    engine = rig()
    chain = requiring("12", ["3", "4"])
    outputs = engine.generate(PROMPT, beam_width=8, max_tokens=3, logits_processors=chain).outputs
    orders = [engine.vocabulary.spell(text, "") for text in ("123", "124", "312", "412")]
    assert_ranked_as(outputs, rank(tiny(), PROMPT, orders, "none", length_penalty=1))


def test_too_few_tokens_for_the_phrases_are_refused_at_once(rig):
    with pytest.raises(NoLegalOutput, match=r"needs 3 tokens .* max_tokens leaves 2"):
        rig().add(PROMPT, max_tokens=2, logits_processors=requiring("12", "3"))


def test_a_phrase_that_holds_an_end_token_is_named(rig):
    ends = rig().vocabulary.spell("2", "")
    with pytest.raises(NoLegalOutput, match="'123' without an end token"):
        rig().add(PROMPT, stop_token_ids=ends, logits_processors=requiring("4", "123"))


@pytest.mark.parametrize("params", SEARCHES)
def test_a_phrase_in_the_prompt_still_appears_in_the_output(rig, params):
    chain = requiring("Paris")
    for output in (
        rig().generate("It is Paris", max_tokens=6, logits_processors=chain, **params).outputs
    ):
        assert "Paris" in output.text


def test_a_phrase_counts_in_any_spelling(rig):
    engine = rig()
    letters = [engine.vocabulary.spell(letter, "")[0] for letter in "Paris"]
    assert letters != engine.vocabulary.spell("Paris", "")
    chain = [processor("catalog", entries=[letters, letters[:-1]]), *requiring("Paris")]
    outputs = engine.generate(PROMPT, beam_width=4, logits_processors=chain).outputs
    assert [output.text for output in outputs] == ["Paris"]


def test_each_stage_of_progress_keeps_room_in_the_beam(tiny, rig):
    """The phrase's tokens are far too unlikely to earn a place by their scores."""
    engine = rig()
    tokens = engine.vocabulary.spell("123", "")
    params = {"beam_width": 4, "max_tokens": 20, "logit_bias": dict.fromkeys(tokens, -30.0)}
    trace = engine.generate(PROMPT, trace=True, logits_processors=requiring("123"), **params).trace
    assert {node.id for node in trace[2].kept} > set(tokens)


def test_a_beam_that_holds_the_phrases_may_finish_at_any_rank(tiny, rig):
    [one] = rig().vocabulary.spell("1", "")
    assert own_logprobs(tiny(), PROMPT, [one, EOS])[1].argsort(descending=True)[:8].ne(EOS).all()
    params = {"beam_width": 2, "max_tokens": 20, "length_penalty": -2}
    best = rig().generate(PROMPT, logits_processors=requiring("1"), **params).outputs[0]
    assert best.token_ids == [one, EOS]


@pytest.mark.parametrize("params", SEARCHES)
def test_a_stop_string_waits_for_the_phrases(rig, params):
    [mark] = rig().vocabulary.spell("!", "")
    params = params | {"stop": "!", "logit_bias": {mark: 30}, "max_tokens": 8}
    for output in rig().generate(PROMPT, logits_processors=requiring("123"), **params).outputs:
        assert "123" in output.text
        assert "!" not in output.text


@pytest.mark.parametrize("params", SEARCHES)
def test_two_lists_of_phrases_leave_each_other_room(rig, params):
    chain = requiring("123") + requiring("456", "7")
    for output in rig().generate(PROMPT, max_tokens=9, logits_processors=chain, **params).outputs:
        assert holds(output.text, ["123", "456", "7"])

"""Grammars waste no beams on other spellings of the texts that they have."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.engine.rig import Rig, processor
from tests.vocabularies import save_recommender

WORDS = ["the", "then", "thing", "New York", "New", "negative", "neutral", "is", "a", "capital"]


def texts(rig, pattern, prompt="The review is", **params):
    chain = [processor("regex", pattern=pattern), *params.pop("others", [])]
    outputs = rig.generate(prompt, logits_processors=chain, **params).outputs
    return sorted(output.text for output in outputs if output.finish_reason == "stop")


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@given(st.lists(st.sampled_from(WORDS), min_size=2, unique=True), st.integers(3, 300))
def test_texts_that_fit_the_width_all_come_back(tiny, architecture, words, token):
    found = texts(Rig(tiny(architecture)), f" ({'|'.join(words)})", [token], beam_width=len(words))
    assert found == sorted(f" {word}" for word in words)


@given(st.integers(2, len(WORDS)), st.integers(3, 300))
def test_a_few_more_texts_than_that_fill_the_width(rig, width, token):
    assert len(set(texts(rig(), "|".join(WORDS), [token], beam_width=width))) == width


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback", "sentencepiece"])
@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_so_they_do_with_markers_and_leading_spaces(tmp_path, kind, architecture):
    rig = Rig(save_recommender(tmp_path, kind, architecture))
    words = ["positive", "negative", "New York", "<a_1>"]
    found = texts(rig, "|".join(words), "The review is ", beam_width=4)
    assert [text.strip() for text in found] == sorted(words)


def test_a_schema_with_few_values_gives_them_all(rig):
    properties = {"name": {"enum": ["the", "thing", "neutral"]}, "answer": {"type": "boolean"}}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    chain = [processor("json_schema", schema=schema | {"type": "object"})]
    outputs = rig().generate("Answer:", beam_width=6, logits_processors=chain).outputs
    assert {output.text for output in outputs} == {
        f'{{"name": "{name}", "answer": {answer}}}'
        for name in properties["name"]["enum"]
        for answer in ("true", "false")
    }


def test_a_text_whose_usual_token_is_banned_is_spelled_otherwise(rig):
    engine = rig()
    (token,) = engine.vocabulary.spell(" is", "")
    others = [processor("ban_tokens", ids=[token])]
    assert texts(engine, " (the|is)", beam_width=2, others=others) == [" is", " the"]


def test_a_beam_that_comes_late_to_a_text_gives_way_to_new_ones(rig):
    """In an endless language, which cannot be listed. Its texts have up to three spellings."""
    engine, chain = rig(), [processor("regex", pattern="(is|in|an)+")]
    params = {"beam_width": 4, "max_tokens": 6, "length_penalty": 0.0, "trace": True}
    merged = 0
    for token in range(10, 30):
        trace = engine.generate([token], logits_processors=chain, **params).trace
        beams, best = [""], {}
        for step in trace:

            def is_late(node, beams=beams, best=best):
                return best.get(beams[node.parent] + node.token, -1e9) > node.cumulative_logprob

            passed_over = [n for n in step.pruned if n.reason == "outscored" and n.token != "</s>"]
            assert not (any(map(is_late, step.kept)) and not all(map(is_late, passed_over)))
            merged += sum(is_late(node) for node in step.pruned if node.reason == "merged")
            beams = [beams[node.parent] + node.token for node in step.kept]
            for text, node in zip(beams, step.kept, strict=True):
                best[text] = max(best.get(text, -1e9), node.cumulative_logprob)
    assert merged

import pytest

from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, slow_search
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor

PREFIX = processor("force_prefix", text=" New Yo")


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("text", [" New York is", "北🎉"])
def test_the_usual_tokens_are_forced_at_their_own_cost(tiny, architecture, text):
    engine = Rig(tiny(architecture))
    forced = engine.vocabulary.tokenizer.encode(text)

    def values(tokens, logits):
        row = logits.log_softmax(0)
        for token in forced[len(tokens) :][:1]:
            row[:token] = row[token + 1 :] = float("-inf")
        return row

    chain = [processor("force_prefix", text=text)]
    outputs = engine.generate(PROMPT, beam_width=3, max_tokens=12, logits_processors=chain).outputs
    assert_ranked_as(outputs, slow_search(tiny(architecture), PROMPT, [3], 12, values=values))
    assert all(output.text.startswith(text) for output in outputs)


@pytest.mark.parametrize(
    "closed",
    [
        processor("catalog", entries=["New York", "New York City", "New", "Paris"], prefix=" "),
        processor("regex", pattern=" (New York( City)?|New|Paris)"),
    ],
)
def test_a_prefix_may_end_inside_a_token_of_a_catalog_or_grammar(rig, closed):
    for chain in [PREFIX, closed], [closed, PREFIX]:
        outputs = rig().generate(PROMPT, beam_width=16, logits_processors=chain).outputs
        assert sorted(output.text for output in outputs) == [" New York", " New York City"]


@pytest.mark.parametrize("architecture", ["llama", "bart"])  # BART's last token is forced.
def test_an_output_that_is_cut_off_inside_the_prefix_is_not_proven(tiny, architecture):
    chain = [processor("force_prefix", text="123456")]
    result = Rig(tiny(architecture)).generate(
        PROMPT, beam_width=2, max_tokens=4, logits_processors=chain
    )
    assert [output.finish_reason for output in result.outputs] == ["length"]
    assert result.proven == 0


def test_token_ids_and_token_names_are_forced_as_given(rig):
    engine, names = rig(), ["N", "e", "<s>", "w"]
    ids = engine.vocabulary.tokenizer.convert_tokens_to_ids(names)
    catalog = processor("catalog", entries=[[*ids, 50], [*ids[:2], ids[3]]])
    for args in {"tokens": names}, {"token_ids": ids}:
        for others in [], [catalog]:
            chain = [processor("force_prefix", **args), *others]
            result = engine.generate(PROMPT, beam_width=2, max_tokens=6, logits_processors=chain)
            assert {tuple(output.token_ids[:4]) for output in result.outputs} == {tuple(ids)}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({}, "exactly one of"),
        ({"text": "a", "token_ids": [5]}, "exactly one of"),
        ({"token_ids": []}, "it takes 1 to"),
        ({"token_ids": [9999]}, "holds token id 9999"),
        ({"tokens": ["<a_1>"]}, "'<a_1>', which names no token"),
    ],
)
def test_bad_arguments_are_named(rig, args, message):
    with pytest.raises(InvalidRequest, match=message):
        rig().add(PROMPT, logits_processors=[processor("force_prefix", **args)])

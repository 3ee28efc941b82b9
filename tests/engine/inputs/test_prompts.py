"""`truncate_prompt_tokens` and `add_special_tokens`."""

import pytest

from hornbeam.engine import Chat
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.tiny import CONTEXT, CORPUS, EOS
from tests.vocabularies import save_byt5

LONG = CORPUS * 400 + "The review is"  # more than is tokenized at once


@pytest.mark.parametrize("prompt", [CORPUS, LONG, Chat([{"role": "user", "content": LONG}])])
def test_a_decoder_keeps_the_last_tokens(rig, prompt):
    engine = rig()
    result = engine.generate(prompt, truncate_prompt_tokens=9, beam_width=2, max_tokens=3)
    last = engine.vocabulary.encode_prompt(prompt)[-9:]
    assert result.prompt_token_ids == last
    assert_same_answer(result, engine.generate(last, beam_width=2, max_tokens=3))


def test_a_prompt_is_cut_only_when_asked(rig):
    engine, prompt = rig(), [7] * (CONTEXT + 1)
    for params in {}, {"truncate_prompt_tokens": CONTEXT + 1}:
        with pytest.raises(InvalidRequest, match=r"too long.*truncate_prompt_tokens"):
            engine.add(prompt, **params)
    assert engine.generate([7, 8], truncate_prompt_tokens=9).prompt_token_ids == [7, 8]
    for count in 0, -2:
        with pytest.raises(InvalidRequest, match="truncate_prompt_tokens must be at least 1"):
            engine.add(prompt, truncate_prompt_tokens=count)


def test_minus_one_keeps_as_much_as_leaves_room_for_the_output(rig):
    engine, fits = rig(), {"truncate_prompt_tokens": -1}
    assert engine.generate(LONG, max_tokens=5, **fits).usage.prompt_tokens == CONTEXT - 5
    ranking = engine.rank(LONG, candidates=[[5, 6, 7], [8]], **fits)
    assert ranking.usage.prompt_tokens == CONTEXT - 2  # An entry's last token is never computed.


def test_a_prompt_that_gives_its_last_space_to_a_catalog_is_cut_too(rig):
    engine, chain = rig(), [processor("catalog", entries=["positive", "negative"])]
    result = engine.generate(LONG + " ", truncate_prompt_tokens=9, logits_processors=chain)
    assert result.prompt_token_ids == engine.vocabulary.encode_prompt(LONG)[-9:]


def test_an_encoder_keeps_its_first_tokens_and_its_end_token(tiny, tmp_path):
    engine = Rig(save_byt5(tmp_path))
    tokenizer, params = engine.vocabulary.tokenizer, {"max_tokens": 1}
    for count, kept in (6, 6), (-1, CONTEXT):
        expected = tokenizer(CORPUS * 2, truncation=True, max_length=kept).input_ids
        result = engine.generate(CORPUS * 2, truncate_prompt_tokens=count, **params)
        assert result.prompt_token_ids == expected
    result = Rig(tiny("t5")).generate([5, 6, 7, 8, EOS], truncate_prompt_tokens=3, **params)
    assert result.prompt_token_ids == [5, 6, EOS]

    bare = engine.generate("ab", add_special_tokens=False, **params).prompt_token_ids
    assert bare == tokenizer("ab", add_special_tokens=False).input_ids

import pytest

from hornbeam.engine import Engine, Options
from hornbeam.engine.errors import LoadError
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig
from tests.tiny import make_tokenizer, save_model

PROMPT = list(range(100, 120))


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_model_that_drafts_for_itself_is_always_right(tiny, architecture):
    model = tiny(architecture)
    rig = Rig(model, speculate="draft", draft_model=model, max_batch_tokens=16)
    usage = rig.generate(PROMPT, max_tokens=40, ignore_eos=True).usage
    assert usage.accepted_tokens == usage.drafted_tokens > 30


@pytest.mark.parametrize(
    "config", [{"max_position_embeddings": 25}, {"vocab_size": 400}], ids=["short", "padded"]
)
def test_a_draft_model_may_have_a_shorter_context_or_wider_logits(tiny, rig, config):
    drafting = rig(speculate="draft", draft_model=tiny("gpt2", **config))
    result = drafting.generate(PROMPT, max_tokens=20)
    assert result.usage.drafted_tokens
    assert_same_answer(result, rig().generate(PROMPT, max_tokens=20))


def test_a_draft_model_with_another_vocabulary_is_refused(tiny, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["hornbeam"])
    other = save_model(tmp_path, tokenizer=tokenizer)
    with pytest.raises(LoadError, match=r"--draft-model .* has another vocabulary"):
        Engine(tiny(), Options(cache_tokens=64, speculate="draft", draft_model=other))


def test_a_decoder_cannot_draft_for_an_encoder_decoder(tiny):
    with pytest.raises(LoadError, match="needs an encoder"):
        Engine(tiny("t5"), Options(cache_tokens=64, speculate="draft", draft_model=tiny()))

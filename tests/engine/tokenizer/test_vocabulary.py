"""SentencePiece vocabularies, end to end. They mark spaces, and add one before the first word."""

import json

import pytest
import sentencepiece
from transformers import AutoTokenizer, LlamaTokenizer, MarianTokenizer

from hornbeam.engine import Chat
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, transformers_beams
from tests.engine.rig import Rig, processor
from tests.tiny import BOS, CHAT_TEMPLATE, save_model
from tests.vocabularies import train_sentencepiece

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

PROMPT = "The capital of France is"
CITIES = ["Paris", "New York", "New York City"]


@pytest.fixture(scope="module")
def llama_2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama_2")
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    (folder / "tokenizer.model").write_bytes(train_sentencepiece(vocab_size=380, **settings))
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_bos_token=True, pad_token="<pad>")
    tokenizer.chat_template = CHAT_TEMPLATE
    return save_model(folder, tokenizer=tokenizer)


@pytest.fixture(scope="module")
def marian(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    (folder / "both.spm").write_bytes(train_sentencepiece(model_type="bpe", vocab_size=120))
    pieces = sentencepiece.SentencePieceProcessor(str(folder / "both.spm"))
    ids = {pieces.id_to_piece(token): token for token in range(len(pieces))}
    (folder / "vocab.json").write_text(json.dumps(ids))
    files = [str(folder / name) for name in ("both.spm", "both.spm", "vocab.json")]
    tokenizer = MarianTokenizer(*files, bos_token="<s>")
    return save_model(tmp_path_factory.mktemp("marian"), "marian", tokenizer=tokenizer)


@pytest.fixture(params=["llama_2", "marian", pytest.param("t5", marks=pytest.mark.hub)])
def model(request):
    return "google-t5/t5-small" if request.param == "t5" else request.getfixturevalue(request.param)


@pytest.fixture
def rig(model):
    return Rig(model, dtype="float32", cache_tokens=512)


@pytest.fixture
def space(rig):
    """A decoder continues the prompt, so its text begins with the space. A translation does not."""
    return "" if rig.info.is_encoder_decoder else " "


def usual(rig, text):
    return rig.vocabulary.tokenizer.encode(text, add_special_tokens=False)


def test_a_catalog_scores_each_entrys_usual_tokens(rig, space):
    catalog = [processor("catalog", entries=CITIES, end="eos")]
    outputs = rig.generate(PROMPT, beam_width=4, logits_processors=catalog).outputs
    assert {o.entry: (o.text, o.token_ids[:-1]) for o in outputs} == {
        city: (space + city, usual(rig, city)) for city in CITIES
    }


def test_a_regex_keeps_its_spaces_and_can_reach_the_usual_tokens(rig, space):
    regex = [processor("regex", pattern=f"{space}(Paris|New York|New York City)")]
    outputs = rig.generate(PROMPT, beam_width=16, logits_processors=regex).outputs
    assert sorted(output.text for output in outputs) == sorted(space + city for city in CITIES)

    tokens = [*usual(rig, "New York City"), *rig.info.end_tokens]
    only = rig.generate(PROMPT, beam_width=4, logits_processors=regex, allowed_token_ids=tokens)
    assert tokens in [output.token_ids for output in only.outputs]


def test_a_schema_gives_json(rig):
    schema = {
        "type": "object",
        "properties": {"name": {"enum": CITIES}},
        "required": ["name"],
        "additionalProperties": False,
    }
    if rig.info.name.endswith("t5-small"):  # Its vocabulary has no braces.
        schema = schema["properties"]["name"]
    constraint = [processor("json_schema", schema=schema)]
    for output in rig.generate(PROMPT, beam_width=2, logits_processors=constraint).outputs:
        assert output.text == output.text.strip()
        assert json.loads(output.text) in [*CITIES, *({"name": city} for city in CITIES)]


@pytest.mark.parametrize("width", [1, 3])
def test_streamed_text_keeps_its_spaces(rig, space, width):
    text = space + "New York is not the capital"
    prefix = [processor("force_prefix", text=text)]
    params = {"beam_width": width, "max_tokens": len(usual(rig, text.strip())) + 3}
    early, late, result = rig.stream(PROMPT, logits_processors=prefix, **params)
    assert "".join(progress.delta for progress in early).startswith(text)
    assert "".join(progress.delta for progress in early + late) == result.outputs[0].text


@pytest.mark.parametrize(("stop", "kept"), [(" is", "New York"), ("k i", "New Yor"), ("N", "")])
def test_a_stop_string_matches_across_the_marked_spaces(rig, space, stop, kept):
    def script(input_ids, scores):
        scores[:, next(tokens)] = 1e3
        return scores

    tokens = iter(usual(rig, "New York is not"))
    rig = Rig(rig.info.name, dtype="float32", cache_tokens=64, plugins={"script": script})
    # The space before a translation's first word is not part of its text.
    stops = [stop] if space else [stop, " New"]
    early, late, result = rig.stream(PROMPT, stop=stops, logits_processors=["script"])
    assert "".join(progress.delta for progress in early + late) == space + kept
    assert result.outputs[0].text == space + kept


def test_text_is_what_the_tokenizer_decodes(rig, space):
    tokenizer, words = rig.vocabulary.tokenizer, usual(rig, "the capital of New York")
    outputs = rig.generate(PROMPT, beam_width=4, max_tokens=6, allowed_token_ids=words).outputs
    for output in outputs:
        decoded = tokenizer.decode(output.token_ids, skip_special_tokens=True)
        assert output.text.removeprefix(space) == decoded


def test_marians_own_tokenizer_gives_transformers_beams(marian):
    tokenizer = AutoTokenizer.from_pretrained(marian)
    assert isinstance(tokenizer, MarianTokenizer)
    result = Rig(marian, dtype="float32").generate(PROMPT, beam_width=4, max_tokens=8)
    assert_ranked_as(result.outputs, transformers_beams(marian, tokenizer.encode(PROMPT), 4, 8))


def test_byte_fallback_spells_any_entry_and_streams_whole_characters(llama_2):
    entry = "日本 \N{DECIDUOUS TREE}"
    rig, catalog = Rig(llama_2, draft_tokens=0), [processor("catalog", entries=[entry])]
    early, _, result = rig.stream(PROMPT, logits_processors=catalog)
    assert [progress.delta for progress in early if progress.delta] == list(" " + entry)
    assert result.outputs[0].token_ids == usual(rig, entry)


def test_text_that_a_vocabulary_cannot_spell_is_refused(marian):
    with pytest.raises(InvalidRequest, match="cannot be spelled"):
        Rig(marian).add(PROMPT, logits_processors=[processor("catalog", entries=["日本"])])


def test_a_chat_template_that_writes_bos_gives_one_bos(llama_2):
    vocabulary = Rig(llama_2).vocabulary
    for prompt in PROMPT, Chat([{"role": "user", "content": PROMPT}]):
        tokens = vocabulary.encode_prompt(prompt)
        assert (tokens[0], tokens.count(BOS)) == (BOS, 1)

"""How processors are found, described, and given their arguments."""

from typing import Literal

import jsonschema
import pytest

from hornbeam.engine.errors import InvalidRequest, LoadError
from hornbeam.engine.processors.registry import Registry
from tests.engine.oracles import assert_ranked_as, transformers_beams
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor
from tests.tiny import save_model

SOURCE = """
def favour(input_ids, scores, token=10):
    scores[..., token] += 100
    return scores

def one_row(input_ids, scores):
    return favour(input_ids, scores, 10 + scores.ndim)

def by_layout(req_id, logits, token_ids, stream_ptr):
    logits[..., 10 + logits.shape[1]] += 100

def lonely(scores):
    return scores
"""


class Favour:
    """Prefers a word.

    More than a listing needs.
    """

    def __init__(self, tokenizer, word: str, by: float = 100, mode: Literal["add"] = "add"):
        if by < 0:
            raise ValueError("by must not be negative")
        self.tokens, self.by = tokenizer.encode(word), by

    def __call__(self, input_ids, scores):
        scores[:, self.tokens] += self.by
        return scores


def favour_in_place(req_id, logits, token_ids, stream_ptr, client_id, token: int):
    logits[..., token] += 100


def first_token(engine, spec):
    return engine.generate(PROMPT, max_tokens=1, logits_processors=[spec]).outputs[0].token_ids[0]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (file := tmp_path / "some_plugins.py").write_text(SOURCE)
    return file


def test_a_plugin_loads_from_a_file_or_a_module(rig, source):
    engine = rig(plugins={"file": f"{source}:favour", "module": "some_plugins:favour"})
    assert first_token(engine, "file") == 10
    assert first_token(engine, processor("module", token=20)) == 20


def test_an_installed_package_brings_its_plugins(rig, source):
    (info := source.with_name("some_plugins-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: some-plugins\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[hornbeam.processors]\nrows = some_plugins:one_row\nrow = some_plugins:one_row [numpy]\n"
    )
    assert [first_token(rig(), name) for name in ("row", "rows")] == [11, 12]


@pytest.mark.parametrize(("extra", "second_axis"), [("[tensorrt]", 2), ("[tensorrt-torch]", 1)])
def test_an_entry_point_names_its_layout(rig, source, extra, second_axis):
    (info := source.with_name("some_plugins-1.0.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: some-plugins\nVersion: 1.0\n")
    points = f"[hornbeam.processors]\nmine = some_plugins:by_layout {extra}\n"
    (info / "entry_points.txt").write_text(points)
    result = rig().generate(PROMPT, beam_width=2, max_tokens=2, logits_processors=["mine"])
    assert result.outputs[0].token_ids == [11, 10 + second_axis]


def test_a_plugin_that_needs_a_tokenizer_is_refused_without_one(tmp_path):
    model = save_model(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(InvalidRequest, match="favour: it needs a tokenizer"):
        first_token(Rig(model, plugins={"favour": Favour}), processor("favour", word="x"))


def test_arguments_go_to_a_constructor_or_follow_a_functions_shape(rig):
    engine = rig(plugins={"class": Favour, "function": favour_in_place})
    assert [first_token(engine, processor("class", word="x"))] == engine.vocabulary.spell("x", "")
    assert first_token(engine, processor("function", token=20)) == 20


def test_transformers_own_processors_are_plugins_as_they_are(tiny, rig):
    engine = rig(plugins={"bias": "transformers:SequenceBiasLogitsProcessor"})
    bias = [[[10], 6.0], [[10, 11], 9.0]]
    chain = [processor("bias", sequence_bias=bias)]
    outputs = engine.generate(PROMPT, beam_width=3, max_tokens=6, logits_processors=chain).outputs
    assert_ranked_as(outputs, transformers_beams(tiny(), PROMPT, 3, 6, sequence_bias=bias))


def test_the_listing_gives_a_description_and_a_schema_of_arguments():
    listing = {info.name: info for info in Registry({"favour": Favour}).describe()}
    for info in listing.values():
        jsonschema.Draft202012Validator.check_schema(info.arguments)
        assert info.description
    assert listing["favour"].description == "Prefers a word."
    assert listing["favour"].arguments == {
        "type": "object",
        "properties": {
            "word": {"type": "string"},
            "by": {"type": "number", "default": 100},
            "mode": {"enum": ["add"], "default": "add"},
        },
        "required": ["word"],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("name", "target", "message"),
    [
        ("mine", "favour", "neither module:attr nor file.py:attr"),
        ("mine", "no_such_module:favour", "no_such_module"),
        ("mine", "no_such_file.py:favour", "FileNotFoundError.*no_such_file"),
        ("mine", "some_plugins:absent", "absent"),
        ("mine", "some_plugins:lonely", "none of the supported shapes"),
        ("mine", "some_plugins:by_layout@tensorrt_torch", "Did you mean tensorrt-torch"),
        ("mine", "some_plugins:favour@tensorrt-torch", "calls it with req_id"),
        ("regex", "some_plugins:favour", "that name is taken"),
    ],
)
def test_a_plugin_that_cannot_load_says_why(source, name, target, message):
    with pytest.raises(LoadError, match=f"^Cannot load the plugin {name}: .*{message}"):
        Registry({name: target})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("no_repeat_ngrams", "Did you mean no_repeat_ngram"),
        ({"name": "regex", "pattern": "a"}, "A processor is a name, or"),
        ({"name": "regex", "args": []}, "A processor is a name, or"),
        ("no_repeat_ngram", "no_repeat_ngram: it needs the argument size"),
        (processor("no_repeat_ngram", sise=2), "no argument 'sise'. Did you mean size"),
        (processor("no_repeat_ngram", size="2"), "size must be an integer, not '2'"),
        (processor("no_repeat_ngram", size=True), "size must be an integer, not True"),
        (processor("no_repeat_ngram", size=0), "size must be between 1 and"),
        (processor("ban_tokens", ids=[5, 9999]), "ids holds token id 9999"),
        (processor("ban_tokens", ids=[1.0]), "ids must be an array, each item an integer"),
        (processor("bad_words", words="word"), "words must be an array"),
        (processor("bad_words", words=[" "]), "bad_words: words takes"),
        (processor("force_prefix", text=""), "force_prefix: text must not be empty"),
        (processor("require", phrases=[]), "require: phrases takes"),
        (processor("require", phrases=["a", []]), "none empty"),
        (processor("require", phrases=[["a", ""]]), "none empty"),
        (processor("json_schema", schema="{}"), "schema must be an object"),
        (processor("favour", word="x", by=-1), "favour: .*by must not be negative"),
        (processor("favour", word="x", tokenizer="mine"), "no argument 'tokenizer'"),
    ],
)
def test_bad_arguments_are_named(rig, spec, message):
    with pytest.raises(InvalidRequest, match=message) as refusal:
        rig(plugins={"favour": Favour}).add(PROMPT, logits_processors=[spec])
    assert refusal.value.param == "logits_processors"

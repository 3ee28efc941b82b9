"""A bare request must give what a bare `model.generate` gives with sampling off."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from hornbeam.engine import Params
from hornbeam.engine.errors import InvalidRequest, LoadError
from tests.engine.oracles import (
    assert_ranked_as,
    assert_same_answer,
    transformers_beams,
    transformers_greedy,
)
from tests.engine.rig import Rig, processor
from tests.tiny import BOS, CONTEXT, EOS, TERSE, save_model

PROMPTS = [[40, 41, 300, 41, 300], [7, 99, 12], [5, 6, 7, 8], [200], [31, 77, 150, 9]]
SUMMARIZER = {
    "num_beams": 4,
    "length_penalty": 2.0,
    "early_stopping": True,
    "min_length": 10,
    "max_length": 18,
    "no_repeat_ngram_size": 2,
}
LOW = list(range(3, 200))


@pytest.fixture
def configured(tiny, tmp_path):
    """A copy of a tiny checkpoint, with more in its generation config."""

    def configured(architecture="llama", **settings):
        folder = shutil.copytree(tiny(architecture, **TERSE[architecture]), tmp_path / "model")
        file = folder / "generation_config.json"
        config = json.loads(file.read_text()) | {"_from_model_config": False} | settings
        file.write_text(json.dumps(config))
        return str(folder)

    return configured


def bare_generate(model, prompts):
    has_encoder = json.loads(Path(model, "config.json").read_text()).get("is_encoder_decoder")
    auto = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    network, tokenizer = auto.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    for prompt in prompts:
        ids = torch.tensor([prompt])
        rows = network.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, tokenizer=tokenizer
        )
        rows = rows[:, 1 if has_encoder else len(prompt) :].tolist()
        yield [row[: row.index(EOS) + 1] if EOS in row else row for row in rows]


def tokens(result):
    return [output.token_ids for output in result.outputs]


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((architecture, SUMMARIZER) for architecture in TERSE),
        ("llama", {"num_beams": 3, "num_return_sequences": 2}),
        ("llama", {"num_beams": 3, "length_penalty": 0.0}),
        ("llama", {"num_beams": 3, "length_penalty": 3.0, "early_stopping": "never"}),
        ("llama", {"num_beams": 3, "suppress_tokens": LOW, "renormalize_logits": True}),
        ("llama", {"min_new_tokens": 11}),
        ("llama", {"bad_words_ids": [*([token] for token in LOW), [EOS], [300, 301]]}),
        ("llama", {"begin_suppress_tokens": LOW}),
        ("llama", {"forced_bos_token_id": 17}),
        ("t5", {"repetition_penalty": 3.0}),
        ("t5", {"num_beams": 2, "repetition_penalty": 3.0}),
        ("bart", {"no_repeat_ngram_size": 1}),
        ("bart", {"begin_suppress_tokens": list(range(2, 320))}),
    ],
)
def test_free_text_gets_the_search_settings(tiny, configured, architecture, settings):
    length = {} if "max_length" in settings else {"max_new_tokens": 12}
    model = configured(architecture, **settings, **length)
    rig, plain = Rig(model), Rig(model, enable_generation_config=False)
    expected = list(bare_generate(model, PROMPTS))
    assert [tokens(rig.generate(prompt)) for prompt in PROMPTS] == expected
    unconfigured = tiny(architecture, **TERSE[architecture])
    greedy = [[transformers_greedy(unconfigured, prompt, 12)] for prompt in PROMPTS]
    assert [tokens(plain.generate(prompt, max_tokens=12)) for prompt in PROMPTS] == greedy
    assert greedy != expected


def test_each_prompt_of_one_request_gets_the_bans_after_its_own_tokens(configured):
    words = [[prompt[-1], token] for prompt in PROMPTS[1:3] for token in LOW]
    bans = {"no_repeat_ngram_size": 1, "bad_words_ids": words, "begin_suppress_tokens": [0, 300]}
    model = configured(**bans, forced_bos_token_id=17, max_new_tokens=12)
    rig = Rig(model)
    requests = rig.intake.prepare(PROMPTS, Params())
    for request in requests:
        rig.core.scheduler.add(request)
    rig.run()
    found = [tokens(rig.result(request)) for request in requests]
    assert found == list(bare_generate(model, PROMPTS))


def test_the_fields_of_a_request_come_first(configured):
    model, prompt = configured(**SUMMARIZER), PROMPTS[0]
    own = {"length_penalty": 0.5, "early_stopping": False}
    ngrams = [processor("no_repeat_ngram", size=3)]
    result = Rig(model).generate(
        prompt, beam_width=3, min_tokens=0, max_tokens=20, logits_processors=ngrams, **own
    )
    expected = transformers_beams(model, prompt, 3, 20, no_repeat_ngram_size=3, **own)
    assert_ranked_as(result.outputs, expected)


def test_rankings_and_constrained_outputs_do_not_get_them(configured):
    model = configured(**SUMMARIZER, repetition_penalty=2.0, suppress_tokens=LOW)
    rig, plain = Rig(model), Rig(model, enable_generation_config=False)
    entries = [[10, 10, 10], [11], [300, 301]]
    for fields in (
        {"logits_processors": [processor("catalog", entries=entries)], "beam_width": 3},
        {"logits_processors": [processor("regex", pattern="a{3,5}")]},
        {"allowed_token_ids": [10, EOS], "max_tokens": 4},
    ):
        assert_same_answer(rig.generate("The", **fields), plain.generate("The", **fields))
    assert rig.rank("The", candidates=entries).results == (
        plain.rank("The", candidates=entries).results
    )


def test_nothing_is_random_unless_asked(configured, caplog):
    caplog.set_level(logging.INFO, "hornbeam")
    model = configured(do_sample=True, temperature=5.0, top_k=2, max_new_tokens=8)
    rig, [greedy] = Rig(model), bare_generate(model, PROMPTS[:1])
    assert tokens(rig.generate(PROMPTS[0])) == greedy
    assert "['do_sample', 'temperature', 'top_k']" in caplog.text
    drawn = tokens(rig.generate(PROMPTS[0], temperature=5, n=20, seed=0))
    assert len({output[0] for output in drawn}) > 2


def test_a_request_that_samples_is_not_made_a_beam_search(configured, terse):
    asked = {"temperature": 1, "n": 3, "seed": 0, "max_tokens": 6}
    result = Rig(configured(num_beams=4)).generate(PROMPTS[0], **asked)
    assert_same_answer(result, Rig(terse).generate(PROMPTS[0], **asked))


def test_a_setting_that_cannot_be_honoured_is_named(configured):
    rig = Rig(configured(sequence_bias=[[[5], 2.0]], encoder_repetition_penalty=1.0))
    assert "sets sequence_bias, which" in rig.generate("The", max_tokens=1).warning
    assert rig.rank("The", candidates=["a"]).warning is None


@pytest.mark.parametrize(
    "setting",
    [{"num_beams": "4"}, {"num_beams": -1}, {"repetition_penalty": -1}, {"bad_words_ids": [[999]]}],
)
def test_a_bad_setting_stops_start_up_by_name(configured, setting):
    with pytest.raises(LoadError, match=next(iter(setting))):
        Rig(configured(**setting))


def test_a_setting_that_a_request_cannot_meet_names_the_field_to_send(configured):
    rig = Rig(configured(num_beams=8, max_length=4), max_beam_width=4)
    with pytest.raises(InvalidRequest, match="checkpoint's num_beams"):
        rig.generate([5])
    with pytest.raises(InvalidRequest, match=r"max_length of 4 tokens\. Send max_tokens"):
        rig.generate([5] * 4, beam_width=2)


def test_an_encoder_decoder_has_room_to_finish(tiny):
    [output] = Rig(tiny("t5")).generate(PROMPTS[0], ignore_eos=True).outputs
    assert len(output.token_ids) == CONTEXT - 1


def test_several_outputs_without_a_width_or_a_temperature_are_the_best(terse):
    result = Rig(terse).generate(PROMPTS[0], n=4, max_tokens=6)
    assert_ranked_as(result.outputs, transformers_beams(terse, PROMPTS[0], 4, 6))


def test_the_end_token_of_the_tokenizer_ends_an_output_too(tmp_path):
    model = save_model(tmp_path, eos_token_id=BOS, **TERSE["llama"])
    found = [Rig(model).generate(prompt, max_tokens=30).outputs[0].token_ids for prompt in PROMPTS]
    assert found == [transformers_greedy(model, p, 30, eos_token_id=[BOS, EOS]) for p in PROMPTS]
    assert EOS in [output[-1] for output in found]


def test_a_generation_config_that_is_no_json_stops_start_up(configured):
    file = Path(configured(), "generation_config.json")
    file.write_text('{"eos_token_id": [2, 17],}')
    with pytest.raises(LoadError, match=r"generation_config\.json of .* cannot be read: .* line 1"):
        Rig(str(file.parent))

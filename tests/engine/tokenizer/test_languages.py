"""NLLB, M2M100 and mBART with their own tokenizers, against transformers' way of using them."""

from functools import cache, partial

import pytest
import torch
from transformers import AutoTokenizer

from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, network, transformers_beams
from tests.engine.rig import Rig, processor
from tests.tiny import EOS
from tests.vocabularies import save_translator

CODES = {
    "nllb": ["eng_Latn", "deu_Latn", "fra_Latn"],
    "m2m100": ["en", "de", "fr"],
    "mbart": ["en_XX", "de_DE", "fr_XX"],
    "mbart50": ["en_XX", "de_DE", "fr_XX"],
}
TEXT = "The capital of France is Paris"


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    return cache(lambda family: save_translator(tmp_path_factory.mktemp(family), family))


def as_transformers(model, family, source, target, **truncation):
    """The encoder's input, and what `generate` has to be told."""
    tokenizer = AutoTokenizer.from_pretrained(model, src_lang=source)
    to_id = tokenizer.get_lang_id if family == "m2m100" else tokenizer.convert_tokens_to_ids
    field = "decoder_start_token_id" if family == "mbart" else "forced_bos_token_id"
    return tokenizer(TEXT, **truncation).input_ids, {field: to_id(target)}


@pytest.mark.parametrize("family", CODES)
def test_mixed_languages_and_widths_in_one_batch_equal_transformers(translator, family):
    model, (english, german, french) = translator(family), CODES[family]
    cases = [(english, german, 3), (german, french, 5), (french, english, 2), (english, french, 3)]
    batch = [
        (TEXT, {"source_language": a, "target_language": b, "beam_width": width, "max_tokens": 7})
        for a, b, width in cases
    ]
    results = Rig(model, dtype="float32").generate_all(batch)
    for (source, target, width), result in zip(cases, results, strict=True):
        prompt, settings = as_transformers(model, family, source, target)
        assert (result.prompt_token_ids, result.warning) == (prompt, None)
        assert_ranked_as(result.outputs, transformers_beams(model, prompt, width, 7, **settings))
        assert not any(target in o.text for o in result.outputs if family != "m2m100")


@pytest.mark.parametrize("family", CODES)
def test_entries_are_scored_in_the_target_language(translator, family):
    model, (english, german, _) = translator(family), CODES[family]
    rig, entries = Rig(model, dtype="float32"), ["Köln", "Die Hauptstadt"]
    languages = {"source_language": english, "target_language": german}
    prompt, settings = as_transformers(model, family, english, german)
    start = [*settings.values()] if family == "mbart" else [EOS, *settings.values()]
    expected = {}
    for entry in entries:
        tokens = [*rig.vocabulary.tokenizer.encode(entry, add_special_tokens=False), EOS]
        output = network(model)(torch.tensor([prompt]), None, torch.tensor([start + tokens]))
        rows = output.logits[0, len(start) - 1 : -1].log_softmax(1)
        expected[entry] = float(rows[range(len(tokens)), tokens].sum())

    ranked = rig.rank(TEXT, candidates=entries, **languages).results
    assert {r.text: r.logprob for r in ranked} == pytest.approx(expected, abs=1e-4)
    chain = [processor("catalog", entries=entries)]
    outputs = rig.generate(TEXT, beam_width=2, logits_processors=chain, **languages).outputs
    assert {o.text: o.cumulative_logprob for o in outputs} == pytest.approx(expected, abs=1e-4)
    chain = [processor("regex", pattern="Köln|Die Hauptstadt")]
    outputs = rig.generate(TEXT, beam_width=2, logits_processors=chain, **languages).outputs
    assert {output.text for output in outputs} == set(entries)


@pytest.mark.parametrize("family", CODES)
def test_a_prompt_is_truncated_as_its_tokenizer_would(translator, family):
    model, (_, german, french) = translator(family), CODES[family]
    prompt, _ = as_transformers(model, family, german, french, truncation=True, max_length=5)
    rig, params = (
        Rig(model, dtype="float32"),
        {"source_language": german, "target_language": french},
    )
    assert (
        rig.generate(TEXT, truncate_prompt_tokens=5, max_tokens=2, **params).prompt_token_ids
        == prompt
    )
    with pytest.raises(InvalidRequest, match="truncate_prompt_tokens must be above 2"):
        rig.add(TEXT, truncate_prompt_tokens=2, **params)


@pytest.mark.parametrize(
    ("family", "code", "meant"),
    [
        ("nllb", "de", "deu_Latn"),
        ("nllb", "fra_latn", "fra_Latn"),
        ("m2m100", "deu_Latn", "de"),
        ("mbart50", "de-DE", "de_DE"),
    ],
)
@pytest.mark.parametrize("field", ["source_language", "target_language"])
def test_an_unknown_code_gets_the_nearest_ones(translator, family, code, meant, field):
    with pytest.raises(InvalidRequest, match=rf"Did you mean .*\b{meant}\b") as raised:
        Rig(translator(family), dtype="float32").add(TEXT, **{field: code})
    assert raised.value.param == field


@pytest.mark.parametrize("field", ["source_language", "target_language"])
def test_a_language_is_refused_where_it_would_have_no_effect(tiny, translator, field):
    for architecture in "llama", "t5":
        with pytest.raises(InvalidRequest, match=f"{field} is for models with language codes"):
            Rig(tiny(architecture)).add(TEXT, **{field: "en"})
    with pytest.raises(InvalidRequest, match="source_language needs a prompt of text"):
        Rig(translator("nllb"), dtype="float32").add([10, EOS], source_language="eng_Latn")


@pytest.mark.parametrize("family", ["nllb", "m2m100", "mbart", "mbart50"])
def test_a_missing_target_language_is_refused(translator, family):
    rig = Rig(translator(family), dtype="float32")
    for ask in partial(rig.add, TEXT), partial(rig.add_rank, TEXT, candidates=["Paris"]):
        with pytest.raises(InvalidRequest, match="Send target_language") as refused:
            ask()
        assert refused.value.param == "target_language"


def test_a_missing_source_language_is_named_in_a_warning(translator):
    rig = Rig(translator("nllb"), dtype="float32")
    rig.generate(TEXT, source_language="deu_Latn", target_language="deu_Latn", max_tokens=2)
    # The request before it has left no trace in the tokenizer.
    result = rig.generate(TEXT, target_language="deu_Latn", max_tokens=2)
    assert rig.vocabulary.name(result.prompt_token_ids[0]) == "eng_Latn"

"""Text gets the tokens that it would have had in training: the tokenizer's, on the whole text."""

import re
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from hornbeam.engine import Chat
from hornbeam.engine.errors import InvalidRequest, LoadError
from tests.engine.oracles import assert_ranked_as, assert_same_answer
from tests.engine.processors.brute_force import rank
from tests.engine.rig import Rig, processor
from tests.tiny import BOS, EOS, save_model
from tests.vocabularies import ADDED, KINDS, SPECIAL, save_byt5, save_recommender

QUESTION = [{"role": "user", "content": "The capital of France"}]
OPEN = [*QUESTION, {"role": "assistant", "content": "The capital is"}]
ASKED = "<s>user: The capital of France\nassistant:"
# A prompt, and the text that a model would have been trained on, with words and with markers.
PLACES = {
    "after a word": ("Next item:", "Next item: {}", "Next item:{}"),
    "after a space": ("The capital is ", "The capital is {}", "The capital is {}"),
    "after a line break": ("Next item:\n", "Next item:\n{}", "Next item:\n{}"),
    "after a marker": ("Next<a_1>", "Next<a_1>{}", "Next<a_1>{}"),
    "after a special marker": ("Next<|answer|>", "Next<|answer|>{}", "Next<|answer|>{}"),
    "answer": (Chat(QUESTION), ASKED + " {}", ASKED + " {}"),
    "open message": (
        Chat(OPEN, continue_final_message=True),
        ASKED + " The capital is {}",
        ASKED + " The capital is{}",
    ),
    "target": ("The capital of France is", "{}", "{}"),
}
MARKERS = st.lists(st.sampled_from(ADDED + SPECIAL[:2]), min_size=1, max_size=3).map("".join)
WORDS = st.lists(
    st.sampled_from(["Paris", "New", "York", "the", "Café", "is,"]), min_size=1, max_size=3
).map(" ".join)
ENTRIES = st.one_of(WORDS, MARKERS, st.tuples(MARKERS, WORDS).map(" ".join)) | st.tuples(
    WORDS, MARKERS
).map("".join)


@pytest.fixture(scope="module")
def recommender(tmp_path_factory):
    @cache
    def recommender(kind="byte_level", architecture="llama"):
        name = save_recommender(tmp_path_factory.mktemp(kind), kind, architecture)
        return Rig(name, cache_tokens=512), AutoTokenizer.from_pretrained(name)

    return recommender


def at_place(recommender, kind, place):
    return recommender(kind, "t5" if place == "target" else "llama")


def trained_tokens(tokenizer, place, text):
    prompt, with_words, with_markers = PLACES[place]
    whole = (with_markers if text.startswith("<") else with_words).format(text)
    is_plain = isinstance(prompt, str) and place != "target"
    return tokenizer.encode(whole, add_special_tokens=is_plain)


def whole_tokens(rig, result, output):
    before = [] if rig.info.is_encoder_decoder else result.prompt_token_ids
    return before + [token for token in output.token_ids if token != EOS]


def under(rig, prompt, name, params=None, /, **args):
    params = {"beam_width": 8, "logits_processors": [processor(name, **args)]} | (params or {})
    return rig.generate(prompt, **params)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@example(["<a_1><b_2>", "<item_1><item_2>"])
@example(["Paris", "New York"])
@example(["Paris", "<a_12><item_1>", "the<b_1>"])
@given(st.lists(ENTRIES, min_size=1, max_size=4, unique=True))
def test_an_entry_has_the_tokens_and_the_score_of_the_whole_text(recommender, kind, place, entries):
    rig, tokenizer = at_place(recommender, kind, place)
    prompt = PLACES[place][0]
    result = under(rig, prompt, "catalog", entries=entries, end="eos")
    found = {e: whole_tokens(rig, result, o) for o in result.outputs for e in o.entries}
    assert found == {entry: trained_tokens(tokenizer, place, entry) for entry in entries}
    spelled = [output.token_ids[:-1] for output in result.outputs]
    assert_ranked_as(result.outputs, rank(rig.info.name, result.prompt_token_ids, spelled))
    assert all(o.text.replace(" ", "") == o.entry.replace(" ", "") for o in result.outputs)

    rig.catalogs.put("named", entries)
    assert_same_answer(under(rig, prompt, "catalog", name="named", end="eos"), result)


@pytest.mark.parametrize("place", ["after a space", "after a marker", "answer", "target"])
@pytest.mark.parametrize("kind", list(KINDS)[:3])
@pytest.mark.parametrize("text", ["New York", "<a_1><b_2>", "<item_1><a_12>"])
def test_a_prefix_and_a_regex_are_spelled_as_an_entry_is(recommender, kind, place, text):
    rig, tokenizer = at_place(recommender, kind, place)
    prompt, expected = PLACES[place][0], trained_tokens(tokenizer, place, text)
    result = under(rig, prompt, "force_prefix", {"beam_width": 1, "max_tokens": 9}, text=text)
    settled = expected if text.endswith(">") else trained_tokens(tokenizer, place, "New")
    assert whole_tokens(rig, result, result.outputs[0])[: len(settled)] == settled
    assert result.outputs[0].text.startswith(text)

    result = under(rig, prompt, "regex", {"beam_width": 1}, pattern=text)
    assert result.outputs[0].text == text
    assert whole_tokens(rig, result, result.outputs[0]) == expected


@pytest.mark.parametrize("place", ["after a word", "target"])
@pytest.mark.parametrize("kind", list(KINDS)[:3])
@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"<a_\d+><b_1>", ["<a_1><b_1>", "<a_2><b_1>", "<a_12><b_1>"]),
        (r"<item_\d>", ["<item_1>", "<item_2>"]),
        (r"<(a|item)_1><b_[12]>", ["<a_1><b_1>", "<a_1><b_2>", "<item_1><b_1>", "<item_1><b_2>"]),
    ],
)
def test_a_regex_over_markers_never_spells_them_out(recommender, kind, place, pattern, texts):
    rig, tokenizer = at_place(recommender, kind, place)
    outputs = under(rig, PLACES[place][0], "regex", pattern=pattern).outputs
    assert {output.text: output.token_ids[:-1] for output in outputs} == {
        text: tokenizer.convert_tokens_to_ids(re.findall("<.*?>", text)) for text in texts
    }


@pytest.mark.parametrize("width", [1, 2, 8])
@pytest.mark.parametrize(
    ("prompt", "pattern"),
    [
        ("Next item:", " (Paris|New York|ne(gative|utral))"),
        ("Next item: ", "Paris|New York|ne(gative|utral)"),
        ("Next item: ", r"<a_\d+> <b_1>"),
    ],
)
def test_a_regex_chooses_among_the_words_of_a_word_level_vocabulary(
    recommender, prompt, pattern, width
):
    rig, _ = recommender("word_level")
    outputs = under(rig, prompt, "regex", {"beam_width": width}, pattern=pattern).outputs
    assert len(outputs) == min(width, 3 if "<" in pattern else 4)
    assert all(re.fullmatch(pattern, output.text) for output in outputs)


def test_a_regex_still_reaches_text_that_only_begins_as_a_marker_does(recommender):
    for kind, architecture in ("byte_level", "llama"), ("sentencepiece", "t5"):
        rig, _ = recommender(kind, architecture)
        for texts in ["<a_1>", "<b>", "Paris"], ["<item_a", "<item_b"]:
            result = under(rig, "Next", "regex", {"beam_width": 32}, pattern="|".join(texts))
            assert sorted(output.text for output in result.outputs) == texts


def test_free_text_under_a_grammar_has_no_special_token_but_those_that_it_names(recommender):
    rig, tokenizer = recommender()
    item, other = tokenizer.convert_tokens_to_ids(SPECIAL[:2])
    params = {"beam_width": 1, "max_tokens": 1, "logit_bias": {item: 50, other: 100}}
    assert under(rig, "x", "regex", params, pattern=".*").outputs[0].token_ids[0] not in (
        item,
        other,
    )
    assert under(rig, "x", "regex", params, pattern=".*<item_1>").outputs[0].token_ids == [item]
    [output] = under(rig, "x", "grammar", lark='start: "a" <item_2>').outputs
    assert output.token_ids[1:] == [other, EOS]


def test_a_grammar_with_its_own_space_gets_no_second(recommender):
    rig, tokenizer = recommender()
    [output] = under(rig, Chat(QUESTION), "regex", {"beam_width": 1}, pattern=" Paris").outputs
    assert (output.text, output.token_ids[:-1]) == (" Paris", tokenizer.encode(" Paris"))


def test_a_prompts_last_space_moves_to_the_entry_but_not_to_its_text(recommender):
    rig, _ = recommender()
    spaced, plain = (under(rig, p, "catalog", entries=["Paris"]) for p in ("It is ", "It is"))
    assert_ranked_as(spaced.outputs, plain.outputs)
    assert (spaced.outputs[0].text, plain.outputs[0].text) == ("Paris", " Paris")
    chain = [processor("catalog", entries=["Paris"])]
    early, late, _ = rig.stream("It is ", logits_processors=chain)
    assert "".join(progress.delta for progress in early + late) == "Paris"


@pytest.mark.parametrize(
    "args",
    [{"entries": ["Paris"], "prefix": ""}, {"entries": ["Paris", [50]]}, {"entries": [[50]]}],
)
def test_a_prefix_or_token_ids_leave_the_prompt_as_it_was_sent(recommender, args):
    rig, tokenizer = recommender()
    assert under(rig, "It is ", "catalog", **args).prompt_token_ids == tokenizer.encode("It is ")


def test_an_open_message_gets_no_space_after_an_opening_quotation_mark(recommender):
    chat = Chat(
        [*QUESTION, {"role": "assistant", "content": '{"a": "'}], continue_final_message=True
    )
    assert under(recommender()[0], chat, "catalog", entries=["Paris"]).outputs[0].text == "Paris"


@pytest.mark.parametrize(
    ("kind", "architecture", "space"), [("byte_level", "llama", "Ġ"), ("sentencepiece", "t5", "▁")]
)
def test_an_explicit_prefix_is_used_as_given(recommender, kind, architecture, space):
    rig, tokenizer = recommender(kind, architecture)
    [output] = under(rig, "Next", "catalog", entries=["<a_1>"], prefix=" ", end="eos").outputs
    assert tokenizer.convert_ids_to_tokens(output.token_ids) == [space, "<a_1>", "</s>"]


def test_entries_are_normalized_and_reported_as_given(recommender):
    rig, tokenizer = recommender("sentencepiece", "t5")
    entries = ["New\u00a0York", "Paris™", "Cafe\u0301", "the  capital", "France "]
    outputs = under(rig, "Next", "catalog", entries=entries).outputs
    assert {o.entry: o.token_ids[:-1] for o in outputs} == {e: tokenizer.encode(e) for e in entries}


@pytest.mark.parametrize(
    "chain",
    [
        processor("catalog", entries=["<a_1><b_2>", "<a_3><b_2>"]),
        processor("force_prefix", text="<a_3>"),
        processor("require", phrases=["<a_3>"]),
    ],
)
def test_a_marker_that_the_tokenizer_lacks_is_refused_by_name(recommender, chain):
    with pytest.raises(InvalidRequest, match="'<a_3>', which looks like this model's added tokens"):
        recommender()[0].add("Next", logits_processors=[chain])


@pytest.mark.parametrize("kind", ["byte_level", "byte_fallback"])
def test_the_names_of_the_models_own_tokens_stay_text(recommender, kind):
    rig, tokenizer = recommender(kind)
    [output] = under(rig, "Next", "catalog", entries=["a<s><item_1></s>"]).outputs
    assert output.text == " a<s><item_1></s>"
    assert tokenizer.convert_tokens_to_ids("<item_1>") in output.token_ids
    assert not {BOS, EOS} & set(output.token_ids[:-1])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("marker", ["<a_1>", "<item_1>"])
def test_require_and_bad_words_take_a_marker_whole(recommender, kind, marker):
    rig, tokenizer = recommender(kind)
    token = tokenizer.convert_tokens_to_ids(marker)
    for output in under(rig, "Next", "require", {"max_tokens": 2}, phrases=[marker]).outputs:
        assert token in output.token_ids and marker in output.text
    liked = {"max_tokens": 2, "logit_bias": {token: 100}}
    assert token in rig.generate("Next", **liked).outputs[0].token_ids
    outputs = under(rig, "Next", "bad_words", liked, words=[marker]).outputs
    assert not any(token in output.token_ids for output in outputs)


@pytest.mark.parametrize(
    ("params", "text", "length"),
    [
        ({}, " Paris is", 6),
        ({"skip_special_tokens": False}, "<item_1> Paris<item_2><s> is", 6),
        ({"stop": "<item_2>"}, " Paris", 3),
        ({"stop": "<item_2>", "skip_special_tokens": False}, "<item_1> Paris", 3),
        ({"stop": "<s>"}, " Paris", 4),
        ({"stop": "item"}, " Paris is", 6),
    ],
)
def test_special_tokens_in_text_and_stops(recommender, params, text, length):
    rig, tokenizer = recommender("word_level")
    names = ["<item_1>", "Paris", "<item_2>", "<s>", "is", "</s>"]
    script = tokenizer.convert_tokens_to_ids(names)

    def follow(input_ids, scores):
        scores[:, script[input_ids.shape[1] - 1]] = 1e3
        return scores

    rig = Rig(rig.info.name, cache_tokens=64, plugins={"follow": follow})
    early, late, result = rig.stream([50], logits_processors=["follow"], **params)
    [output] = result.outputs
    assert (output.text.split(), output.token_ids) == (
        text.replace("<", " <").split(),
        script[:length],
    )
    assert "".join(progress.delta for progress in early + late) == output.text


def test_a_stop_string_is_normalized_too(recommender):
    rig, tokenizer = recommender("sentencepiece", "t5")
    tokens = iter(tokenizer.encode("Paris Café is"))

    def follow(input_ids, scores):
        scores[:, next(tokens)] = 1e3
        return scores

    rig = Rig(rig.info.name, cache_tokens=64, plugins={"follow": follow})
    [output] = rig.generate("Next", stop=" Cafe\u0301", logits_processors=["follow"]).outputs
    assert output.text == "Paris"


def test_byt5_spells_bytes(tmp_path):
    rig = Rig(save_byt5(tmp_path), dtype="float32")
    for name, args in ("catalog", {"entries": ["café"]}), ("regex", {"pattern": "café"}):
        [output] = under(rig, "Next", name, **args).outputs
        assert (output.text, output.token_ids) == ("café", rig.vocabulary.tokenizer.encode("café"))


def test_a_tokenizer_whose_pieces_do_not_join_to_its_text_is_refused(tmp_path):
    names = ["<pad>", "<s>", "</s>", *"Thecafisopn", *(f"{c}</w>" for c in "esn")]
    model = models.BPE({n: t for t, n in enumerate(names)}, [], end_of_word_suffix="</w>")
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    with pytest.raises(LoadError, match=r"whose pieces join to 'The</w>"):
        Rig(save_model(tmp_path, tokenizer=tokenizer))


@pytest.mark.hub
def test_t5s_sentinels_are_entries_patterns_and_stops():
    rig, prompt = (
        Rig("google-t5/t5-small", dtype="float32", cache_tokens=256),
        "The <extra_id_0> walks in <extra_id_1> park",
    )
    first, second = rig.vocabulary.tokenizer.convert_tokens_to_ids(["<extra_id_0>", "<extra_id_1>"])
    [output] = under(rig, prompt, "catalog", entries=["<extra_id_0><extra_id_1>"]).outputs
    assert (output.text, output.token_ids) == (output.entry, [first, second])
    [output] = under(rig, prompt, "regex", {"beam_width": 1}, pattern=r"<extra_id_\d+>").outputs
    assert output.token_ids[:-1] == [first]
    [output] = rig.generate(prompt, stop="<extra_id_1>").outputs
    assert output.token_ids[-1] == second and "<" not in output.text


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("kind", ["word_level", "byte_level"])
def test_a_prompt_with_a_code_that_the_vocabulary_lacks_is_refused(recommender, kind, architecture):
    rig, _ = recommender(kind, architecture)
    for fields in {}, {"truncate_prompt_tokens": 20}:
        with pytest.raises(InvalidRequest, match=r"The prompt .*<a_999>"):
            rig.add_rank("<a_1><b_1><a_999><b_999>", candidates=["<a_1>"], **fields)
    with pytest.raises(InvalidRequest, match="<b_999>"):
        rig.add("<a_1><b_999>")
    assert rig.rank("item <a_1><b_1>", candidates=["<a_1>"]).proven == 1

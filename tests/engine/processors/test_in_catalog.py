import math
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput
from tests.engine.oracles import assert_fits, assert_ranked_as, assert_same_answer
from tests.engine.processors.brute_force import PENALTIES, PROMPT, catalogs, rank
from tests.engine.rig import Rig, processor
from tests.tiny import EOS

CITIES = [
    {"id": "paris", "text": "Paris"},
    {"id": 7, "text": "New York"},
    {"id": "nyc", "text": "New York City"},
    "Lyon",
    [50, 51],
]


def search(rig, entries, prompt="The capital is", params=None, **args):
    chain = [processor("catalog", entries=entries, **args)]
    return rig.generate(prompt, **{"beam_width": 8, "logits_processors": chain} | (params or {}))


def found(result):
    return Counter(str(output.entry) for output in result.outputs)


@pytest.mark.parametrize("architecture", ["llama", "t5", "bart"])
@pytest.mark.parametrize("end", ["eos", "none"])
@settings(max_examples=12)
@given(catalogs(), PENALTIES, st.booleans(), st.sampled_from([False, True, "never"]), st.data())
def test_a_wide_enough_beam_equals_scoring_every_entry(
    tiny, kernel, architecture, end, entries, length_penalty, renormalize, early_stopping, data
):
    some = st.lists(st.sampled_from(entries), unique_by=tuple)
    include, exclude = data.draw(st.none() | some), data.draw(st.just([]) | some)
    legal = [e for e in (entries if include is None else include) if e not in exclude]
    scoring = {"length_penalty": length_penalty, "renormalize": renormalize}
    width = max(2, len(legal) + data.draw(st.integers(0, 2)))
    params = scoring | {"beam_width": width, "early_stopping": early_stopping}
    rig = Rig(tiny(architecture), enable_beam_search_kernel=kernel)
    if not legal:
        with pytest.raises(NoLegalOutput, match="catalog"):
            search(rig, entries, PROMPT, params, end=end, include=include, exclude=exclude)
        return
    result = search(rig, entries, PROMPT, params, end=end, include=include, exclude=exclude)
    assert_ranked_as(result.outputs, rank(tiny(architecture), PROMPT, legal, end, **scoring))
    assert found(result) == Counter(map(str, legal))
    assert {output.finish_reason for output in result.outputs} == {"stop"}
    assert result.proven == len(legal)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "prompt", "prefix", "renormalize"),
    [
        ("distilbert/distilgpt2", "The largest city in the United States is", " ", False),
        ("distilbert/distilgpt2", "The largest city in the United States is", " ", True),
        ("google-t5/t5-small", "translate English to French: New York", "", False),
    ],
)
def test_a_real_model_ranks_names_as_brute_force_does(name, prompt, prefix, renormalize):
    names = ["New York", "New York City", "New Orleans", "Los Angeles", "Paris", "Saint-Tropez"]
    tokenizer = AutoTokenizer.from_pretrained(name)
    entries = [tokenizer.encode(prefix + text, add_special_tokens=False) for text in names]
    expected = rank(
        name, tokenizer.encode(prompt), entries, "eos", 0, renormalize, tokenizer.eos_token_id
    )
    rig = Rig(name, dtype="float32", cache_tokens=256)
    result = search(rig, names, prompt, {"beam_width": 6, "renormalize": renormalize}, end="eos")
    assert_ranked_as(result.outputs, expected, 1e-3)
    assert [output.text for output in result.outputs] == [prefix + o.entry for o in result.outputs]


def test_the_sparse_head_computes_the_legal_tokens_alone(rig, monkeypatch):
    engine, asked = rig(draft_tokens=0), []
    project = engine.core.model.project

    def watch(hidden, columns=None):
        asked.append(columns if columns is None else columns.tolist())
        return project(hidden, columns)

    monkeypatch.setattr(engine.core.model, "project", watch)
    entries = [[10, 20], [10, 21], [11, 22]]
    sparse = search(engine, entries, params={"renormalize": True}, end="none")
    dense = search(engine, entries, params={"renormalize": True, "logprobs": 0}, end="none")
    assert asked == [[10, 11], [20, 21, 22], None, None]
    assert_ranked_as(sparse.outputs, dense.outputs)


@pytest.mark.parametrize("width", [3, 8])
def test_an_entry_is_returned_once_however_many_tokens_may_end_it(tiny, rig, width):
    entries = [[10], [10, 11], [12, 13, 10]]
    params = {"beam_width": width, "stop_token_ids": [60, 61]}
    result = search(rig(), entries, PROMPT, params, end="eos")
    ways = [e for end in (EOS, 60, 61) for e in rank(tiny(), PROMPT, entries, end_token=end)]
    chances = [sum(math.exp(w.score) for w in ways if w.token_ids[:-1] == e) for e in entries]
    truth = []
    for entry, chance in zip(entries, chances, strict=True):
        likeliest = max((w for w in ways if w.token_ids[:-1] == entry), key=lambda w: w.score)
        truth.append(likeliest._replace(score=math.log(chance)))
    assert_ranked_as(result.outputs, sorted(truth, key=lambda way: -way.score))


def test_three_entries_give_three_outputs_though_one_has_a_long_tail(rig):
    entries = ["a", "b", "c" + " and so on" * 12]
    result = search(rig(), entries)
    assert found(result) == Counter(entries)
    assert max(len(output.token_ids) for output in result.outputs) > 64  # the usual max_tokens


def test_every_entry_is_reached_byte_for_byte(rig):
    entries = ["北京", "北京大学", "🎉", "🎉🎊", "e\u0301", "\xe9", "a\tb\n", "</s>", " x ", "\0"]
    result = search(rig(), entries, params={"beam_width": 10})
    expected = {entry: " " + entry.removeprefix(" ") for entry in entries}
    assert {output.entry: output.text for output in result.outputs} == expected


@pytest.mark.parametrize(
    ("architecture", "prompt", "args", "prefix"),
    [
        ("llama", "The capital is", {}, " "),
        ("llama", "The capital is\n", {}, ""),
        ("llama", PROMPT, {}, ""),
        ("llama", "The capital is", {"prefix": ""}, ""),
        ("llama", PROMPT, {"prefix": ": "}, ": "),
        ("t5", "The capital is", {}, ""),
    ],
)
def test_the_prefix_is_a_space_only_after_a_word(tiny, architecture, prompt, args, prefix):
    [output] = search(Rig(tiny(architecture)), ["Paris"], prompt, **args).outputs
    assert (output.text, output.entry) == (prefix + "Paris", "Paris")


def test_an_output_names_its_id_or_else_its_entry(rig):
    entries = [output.entry for output in search(rig(), CITIES).outputs]
    assert sorted(entries, key=str) == [7, "Lyon", [50, 51], "nyc", "paris"]


def test_ids_that_share_their_tokens_are_all_reported_and_excluded_one_by_one(rig):
    entries = [{"id": name, "token_ids": [10, 11]} for name in ("a", "b", "c", "a")]
    assert [o.entries for o in search(rig(), entries).outputs] == [["a", "b", "c"]]
    assert [o.entries for o in search(rig(), entries, exclude=["a"]).outputs] == [["b", "c"]]
    assert [o.entries for o in search(rig(), entries, include=["c"]).outputs] == [["c"]]


@pytest.mark.parametrize(
    ("item", "entry"),
    [
        ("paris", "paris"),
        ("Paris", "paris"),
        ({"id": "nyc", "text": "New York City"}, "nyc"),
        (7, 7),
        ("7", 7),
        ("Lyon", "Lyon"),
        ([50, 51], [50, 51]),
        ({"token_ids": [50, 51]}, [50, 51]),
    ],
)
def test_include_and_exclude_take_an_id_or_an_entry(rig, item, entry):
    included = found(search(rig(), CITIES, include=[item]))
    assert included == Counter([str(entry)])
    assert included + found(search(rig(), CITIES, exclude=[item])) == found(search(rig(), CITIES))


def test_an_empty_id_names_its_entry(rig):
    entries = [{"id": "", "token_ids": [10]}, {"id": "b", "token_ids": [11]}]
    outputs = search(rig(), entries, exclude=[{"id": "", "token_ids": [12]}]).outputs
    assert [output.entry for output in outputs] == ["b"]


def test_excluding_what_is_no_entry_changes_nothing(rig):
    strangers = ["New", "New York City Hall", 8, [50], [50, 51, 52], [10**9], "\ud800"]
    assert_same_answer(search(rig(), CITIES, exclude=strangers), search(rig(), CITIES))


@pytest.mark.parametrize("width", [1, 2])
def test_a_branch_whose_entries_are_all_excluded_is_never_entered(rig, width):
    entries = [[first, 20, last] for first in range(10, 16) for last in (30, 31)]
    for kept in range(10, 16):
        others = [entry for entry in entries if entry[0] != kept]
        outputs = search(rig(), entries, params={"beam_width": width}, exclude=others).outputs
        assert [output.entry[0] for output in outputs] == [kept] * width


def test_samples_follow_the_model_among_the_legal_tokens(tiny, rig):
    entries = [[10], [10, 11], [12, 10], [12, 13], [13]]
    truth = rank(tiny(), PROMPT, entries, length_penalty=0, renormalize=True)
    params = {"beam_width": 1, "temperature": 1, "n": 600, "seed": 0}
    counts = found(search(rig(), entries, PROMPT, params))
    assert_fits(counts, {str(e.token_ids[:-1]): 2.718281828**e.score for e in truth})


def test_without_an_end_token_ids_may_hold_the_models_own(rig):
    entries = [[EOS, 10], [10, EOS]]
    assert found(search(rig(), entries, end="none")) == Counter(map(str, entries))


def test_an_entry_that_is_cut_off_ranks_last_and_is_neither_named_nor_proven(rig):
    result = search(
        rig(), [[10], [11, 12, 13]], params={"max_tokens": 3, "length_penalty": 5}, end="eos"
    )
    whole, cut = result.outputs
    assert cut.score > whole.score
    assert (whole.entry, whole.finish_reason) == ([10], "stop")
    assert (cut.token_ids, cut.entry, cut.finish_reason) == ([11, 12, 13], None, "length")
    assert result.proven == 1


@pytest.mark.parametrize("end", ["eos", "none"])
def test_min_tokens_rules_out_short_entries(rig, end):
    result = search(rig(), [[10], [10, 11], [12], [12, 13, 14]], params={"min_tokens": 2}, end=end)
    assert found(result) == Counter(["[10, 11]", "[12, 13, 14]"])


def test_a_stop_string_never_leaves_half_an_entry(rig):
    assert found(search(rig(), ["Paris", "New York"], params={"stop": "York"})) == {"Paris": 1}


@pytest.mark.parametrize(
    ("args", "params", "message"),
    [
        ({"entries": []}, {}, "at least one entry"),
        ({"entries": ["a", ""]}, {}, r"entries\[1\] is empty"),
        ({"entries": [[]]}, {}, r"entries\[0\] is empty"),
        ({"entries": ["a", [5, 9999]]}, {}, r"entries\[1\] holds 9999"),
        ({"entries": [[-1]]}, {}, r"entries\[0\] holds -1"),
        ({"entries": [{"token_ids": [1.5]}]}, {}, r"entries\[0\] holds 1.5"),
        ({"entries": [{"id": 1}]}, {}, r"entries\[0\] has no text, token_ids or tokens"),
        ({"entries": [{"id": None, "text": "a"}]}, {}, r"entries\[0\] has no id"),
        ({"entries": [{"text": [5]}]}, {}, r"entries\[0\] has a text of the wrong type"),
        ({"entries": None}, {}, "either name or entries"),
        ({"entries": ["a"], "name": "b"}, {}, "either name or entries"),
        (
            {"entries": ["a"], "end": "never"},
            {},
            "end must be 'auto' or 'eos' or 'none' or 'boundary'",
        ),
        ({"entries": ["a"], "include": ["b"]}, {}, "include names 'b', which is no entry"),
        ({"entries": ["a"], "exclude": ["a", ""]}, {}, r"exclude\[1\] is empty"),
        ({"entries": ["a"], "exclude": [{"token_ids": ["a"]}]}, {}, r"exclude\[0\] holds 'a'"),
        ({"entries": ["a"]}, {"ignore_eos": True}, "needs an end token"),
        ({"entries": [[5], [5, 6]], "end": "none"}, {"beam_width": 1}, "some entries begin others"),
    ],
)
def test_bad_arguments_are_named(rig, args, params, message):
    with pytest.raises(InvalidRequest, match=f"^catalog: .*{message}"):
        search(rig(), params=params, **args)


def test_two_catalogs_must_end_alike(rig):
    def both(**args):
        catalogs = [[[50, 60], [50, 70]], [[50], [50, 60]]]  # Only the second needs an end.
        chain = [processor("catalog", entries=entries, **args) for entries in catalogs]
        return rig().generate(PROMPT, beam_width=2, logits_processors=chain)

    with pytest.raises(InvalidRequest, match="Give each the same end"):
        both()
    assert [output.token_ids for output in both(end="eos").outputs] == [[50, 60, EOS]]

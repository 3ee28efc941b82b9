"""A history gives what the prompt that a user would have written for it does."""

import asyncio
from unittest.mock import patch

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from hornbeam.engine import Engine, History, HornbeamError, Options, Params, RankParams
from hornbeam.engine.inputs.prompt_format import PromptFormat
from hornbeam.engine.recommender import Recommender
from hornbeam.engine.tokenizer.vocabulary import Vocabulary
from tests.app.packing.layouts import COUNT, coded_tokenizer, names
from tests.tiny import save_model

INDEX = {str(row): item for row, item in enumerate(names())}
CONTEXT = 32
ITEMS = {"name": "catalog", "args": {"name": "items"}}


@pytest.fixture(scope="module", params=["llama", "t5"])
def engine(request, tmp_path_factory):
    model = save_model(tmp_path_factory.mktemp("model"), request.param, 0, coded_tokenizer())
    options = Options(dtype="float64", cache_tokens=2048, max_context=CONTEXT)
    with Engine(model, options) as engine:
        engine.catalogs.put("items", INDEX)
        yield engine


def text_of(ids):
    return "".join(name for id in ids for name in INDEX[str(id)])


def ranked(engine, prompt, **params):
    result = engine.rank_sync(prompt, RankParams(**{"catalog": "items", "n": COUNT} | params))
    return {found.entry: found.logprob for found in result.results}


def close(expected):
    return pytest.approx(expected, abs=1e-5)


def test_it_works_with_any_named_catalog(engine):
    assert ranked(engine, History(["17", "4", "17"])) == close(ranked(engine, text_of([17, 4, 17])))
    engine.catalogs.put("towns", [{"id": 1, "text": "Paris"}, {"id": 1, "text": "Lutetia"}, "York"])
    found = ranked(engine, History(["York", 1]), catalog="towns")
    assert found == close(ranked(engine, "YorkParis", catalog="towns"))


@pytest.mark.parametrize("length", [9, 10, 11, 40, 5000])
def test_the_newest_items_that_fit_are_kept(engine, length):
    ids = [str(number % COUNT) for number in range(length)]
    fit = (CONTEXT - (0 if engine.info.is_encoder_decoder else 3)) // 3
    assert ranked(engine, History(ids)) == close(ranked(engine, text_of(ids[-fit:])))
    found = ranked(engine, History(ids), truncate_prompt_tokens=8)
    assert found == close(ranked(engine, text_of(ids[-2:])))


def test_all_of_it_is_excluded_even_if_it_does_not_fit(engine):
    ids, scores = list(range(30)), ranked(engine, History(range(30)))
    found = ranked(engine, History(ids), exclude_history=True, exclude=[35])
    assert found == close({id: scores[id] for id in range(30, COUNT) if id != 35})
    spec = {"name": "catalog", "args": {"name": "items", "exclude": [35]}}
    params = Params(beam_width=COUNT, logits_processors=[spec], exclude_history=True)
    outputs = engine.generate_sync(History(ids), params).outputs
    assert {output.entry: output.cumulative_logprob for output in outputs} == close(found)


def test_candidates_without_ids_are_excluded_too(engine):
    params = RankParams(candidates=names([1, 2]), exclude_history=True)
    assert [found.entry for found in engine.rank_sync(History([1]), params).results] == names([2])


def test_ids_come_back_in_the_type_of_the_historys(engine):
    engine.catalogs.put("mixed", dict(zip([7, "8", "007", "B1"], names(), strict=False)))
    for history, expected in (
        (np.array([7.0, 8.0]), {7, 8, "007", "B1"}),
        (["7"], {"7", "8", "007", "B1"}),
        ([8, "B1"], {7, "8", "007", "B1"}),
    ):
        assert set(ranked(engine, History(history), catalog="mixed")) == expected


def test_unknown_ids_are_left_out_and_listed_on_request(engine):
    history = History([3, "gone", 99, 5, 99])
    result = engine.rank_sync(history, RankParams(catalog="items", n=COUNT, skip_unknown=True))
    assert result.unknown == ["gone", 99]
    assert {r.entry: r.logprob for r in result.results} == close(ranked(engine, text_of([3, 5])))
    params = Params(logits_processors=[ITEMS], skip_unknown=True)
    assert engine.generate_sync(history, params).unknown == ["gone", 99]
    assert engine.generate_sync(History([3]), params).unknown == []


def test_the_prompt_and_the_ranking_are_of_one_version(engine):
    engine.catalogs.put("live", INDEX)
    expected, prompt = ranked(engine, History([1, 2]), catalog="live"), PromptFormat.prompt

    def prompt_and_replace(*arguments):
        engine.catalogs.put("live", dict(zip(INDEX, names()[::-1], strict=True)))
        return prompt(*arguments)

    with patch.object(PromptFormat, "prompt", prompt_and_replace):
        assert ranked(engine, History([1, 2]), catalog="live") == expected
    assert ranked(engine, History([1, 2]), catalog="live") != close(expected)


def test_many_histories_each_have_their_own_exclusions(engine):
    params = RankParams(catalog="items", n=COUNT, exclude_history=True)
    results = engine.rank_many([History([id]) for id in range(COUNT)], params)
    for id, result in enumerate(results):
        assert {found.entry for found in result.results} == set(range(COUNT)) - {id}


def test_a_baseline_of_histories_follows_the_ids(engine):
    def scores(baseline):
        params = RankParams(catalog="moved", baseline=baseline, exclude_history=True)
        return [found.score for found in engine.rank_sync(History([5]), params).results]

    for shift in 0, 1:  # The entries stay the same, and their ids move.
        engine.catalogs.put("moved", dict(enumerate(names(), shift)))
        texts = [text_of([id - shift]) for id in (1, 2)]
        assert scores([History([1]), History([2])]) == close(scores(texts))


@pytest.mark.parametrize(
    ("ids", "params", "field", "words"),
    [
        ([1, 99], RankParams(catalog="items"), "history", "has 99, .* skip_unknown"),
        ([99], RankParams(catalog="items", skip_unknown=True), "history", "Nor is any other"),
        ([], RankParams(catalog="items"), "history", "is empty"),
        ([True], RankParams(catalog="items"), "history", "holds True"),
        ([[1]], RankParams(catalog="items"), "history", r"holds \[1]"),
        ("17", RankParams(catalog="items"), "history", "must be a list"),
        ({1, 2}, RankParams(catalog="items"), "history", "must be a list"),
        ([1], RankParams(candidates=["2", "3"]), "candidates", "send them as include"),
        ([1], Params(), "history", "needs a named catalog"),
        (
            [1],
            Params(logits_processors=[{"name": "catalog", "args": {"name": []}}]),
            "logits_processors",
            "name must be",
        ),
        (
            None,
            RankParams(catalog="items", exclude_history=True),
            "exclude_history",
            "needs history",
        ),
        (None, Params(skip_unknown=True), "skip_unknown", "needs history"),
    ],
)
def test_a_bad_history_is_refused_by_name(engine, ids, params, field, words):
    with pytest.raises(HornbeamError, match=words) as raised:
        asyncio.run(engine.submit_all(["a" if ids is None else History(ids)], params))
    assert raised.value.param == field


def spacing_tokenizer():
    """As in SentencePiece, a text gets a space in front, but not after an added token."""
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate("\u2581Sen:,x")}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=tokenizer)
    tokenizer.add_tokens(sorted({name for item in names() for name in item}))
    return tokenizer


@pytest.mark.parametrize(
    ("make", "is_quick"), [(coded_tokenizer, True), (spacing_tokenizer, False)]
)
def test_the_tokens_are_those_of_the_whole_text(make, is_quick):
    tokenizer = make()
    vocabulary = Vocabulary(tokenizer, len(tokenizer), has_encoder=False)
    format = PromptFormat(Recommender(template="Seen: {}, nex", separator=","), vocabulary)
    prompt = format.prompt(list(map(tokenizer.convert_tokens_to_ids, names([3, 1]))))
    text = f"Seen: {text_of([3])},{text_of([1])}, nex"
    assert vocabulary.encode_prompt(prompt) == tokenizer.encode(text)
    assert format.skips_tokenizer == is_quick

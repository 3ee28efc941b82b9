import gc
import math
import random
import sys
import tracemalloc
from collections import Counter
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine import Chat, RankParams
from hornbeam.engine.cache import nodes
from hornbeam.engine.errors import InvalidRequest, NoLegalOutput, UnknownCatalog
from hornbeam.engine.frontend import job
from hornbeam.engine.outputs.report import report_on
from tests.engine.oracles import assert_ranked_as, assert_same_answer
from tests.engine.processors.brute_force import PENALTIES, PROMPT
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import score_entries, true_ranking
from tests.engine.search.rank.cases import (
    CLOSE,
    ENDS,
    SEQUENCES,
    STOP,
    assert_honest,
    catalogs,
    random_catalog,
    with_ids,
)
from tests.tiny import EOS, make_tokenizer, save_model


@pytest.mark.parametrize("architecture", ["llama", "t5", "bart"])
@pytest.mark.parametrize("end", ENDS)
def test_proven_results_are_the_true_best_and_the_mass_is_bounded(
    tiny, searching, architecture, end
):
    name, seen = tiny(architecture), Counter()

    @settings(max_examples=20)
    @given(catalogs(), PENALTIES, st.integers(1, 6), st.none() | st.integers(1, 12), st.data())
    def check(entries, length_penalty, n, max_rows, data):
        some = st.lists(st.sampled_from([entry["id"] for entry in entries]), min_size=1)
        include, exclude = data.draw(st.none() | some), data.draw(st.just([]) | some)
        legal = [e for e in entries if e["id"] in (include or [e["id"]]) and e["id"] not in exclude]
        params = {"n": n, "end": end, "length_penalty": length_penalty, "max_rows": max_rows}
        params |= {"candidates": entries, "include": include, "exclude": exclude}
        if not legal:
            with pytest.raises(NoLegalOutput):
                Rig(name).rank(PROMPT, **params)
            return
        result = Rig(name).rank(PROMPT, **params)
        truth, mass = true_ranking(name, PROMPT, entries, end, length_penalty, legal)
        assert_honest(result, truth, mass)
        assert result.usage.rows <= (max_rows or math.inf)
        is_whole = result.proven == len(result.results) == min(n, len(truth))
        assert is_whole or (max_rows and f"max_rows ({max_rows})" in result.warning)
        seen.update(
            whole=is_whole, cut=not is_whole, pruned=is_whole and result.mass[0] < result.mass[1]
        )

    check()
    assert all(seen.values()), seen


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0])
def test_the_entries_of_an_id_add_up(tiny, searching, end, length_penalty):
    """Under nearly equal probabilities, an id often leads only by the sum of its entries."""
    name, chance, lifted = tiny(initializer_range=0.08), random.Random(2), 0
    for _ in range(4):
        entries = random_catalog(chance, 90, aliases=True)
        params = {"n": 3, "end": end, "length_penalty": length_penalty}
        result = Rig(name).rank(PROMPT, candidates=entries, **params)
        assert_honest(result, *true_ranking(name, PROMPT, entries, end, length_penalty))
        assert result.proven == 3
        apart = with_ids([entry["token_ids"] for entry in entries])
        singles, _ = true_ranking(name, PROMPT, apart, end, length_penalty)
        lifted += [entries[t.entry]["id"] for t in singles[:3]] != [r.entry for r in result.results]
    assert lifted


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_alone_equals_mixed_chunked_preempted_and_cached(tiny, kernel, architecture):
    chance, name = random.Random(0), tiny(architecture)
    rankings = [
        (
            [*PROMPT, 50 + at],
            {
                "candidates": random_catalog(chance, 200, at % 2),
                "n": 4,
                "end": end,
                "cache_salt": "a",
            },
        )
        for at, end in enumerate(ENDS * 2)
    ]
    beams = {
        "beam_width": 4,
        "max_tokens": 8,
        "logits_processors": [processor("require", phrases=["x"])],
    }
    others = [
        (PROMPT, beams),
        (PROMPT, {"n": 2, "temperature": 1.0, "seed": 0, "logprobs": 1, "max_tokens": 9}),
    ]
    alone = Rig(name, enable_prefix_cache=False)
    expected = [alone.rank(prompt, **params) for prompt, params in rankings]
    assert all(result.proven == 4 for result in expected)

    roomy, tight = {}, {"cache_tokens": alone.stats.cache_tokens_peak + 8}
    for options in roomy, tight, tight | {"max_batch_tokens": 6, "max_logits_bytes": 4000}:
        rig = Rig(name, enable_beam_search_kernel=kernel, **options)
        results = [rig.add_rank(prompt, **params) for prompt, params in rankings]
        for answer, (prompt, params) in zip(rig.generate_all(others), others, strict=True):
            assert_same_answer(answer, alone.generate(prompt, **params))
        for result, solo in zip([result() for result in results], expected, strict=True):
            assert [r.entry for r in result.results] == [r.entry for r in solo.results]
            assert_ranked_as(result.results, solo.results)
            assert result.proven == 4
            if "max_batch_tokens" not in options:
                assert (result.usage.rows, result.mass) == (
                    solo.usage.rows,
                    pytest.approx(solo.mass, rel=1e-4),
                )
        assert rig.stats.preemptions or options is not tight
        assert bool(rig.stats.cached_tokens) == (architecture == "llama")
        assert rig.core.slots.used == 0


def test_rankings_that_outgrow_the_store_of_nodes_in_mid_step_equal_those_run_alone(
    rig, searching, monkeypatch
):
    chance = random.Random(3)
    rankings = [{"candidates": random_catalog(chance, 200), "n": 20} for _ in range(6)]
    expected = [rig(max_batch_tokens=64).rank(PROMPT, **params) for params in rankings]
    monkeypatch.setattr(nodes, "_FIRST_SIZE", 1)
    together = rig(max_batch_tokens=64)
    results = [together.add_rank(PROMPT, **params) for params in rankings]
    together.step()
    size = len(together.core.scheduler.running.nodes.array)
    together.run()
    assert len(together.core.scheduler.running.nodes.array) > size
    for result, solo in zip(results, expected, strict=True):
        assert_ranked_as(result().results, solo.results)


@pytest.mark.parametrize("max_per", [None, {"shelf": 2}])
def test_a_ranking_gives_back_its_memory_whether_it_ends_or_is_cancelled(rig, searching, max_per):
    rig, entries = rig(), random_catalog(random.Random(4), 600, aliases=True)
    rig.catalogs.put("items", [e | {"attributes": {"shelf": e["id"] % 7}} for e in entries])
    params = {"catalog": "items", "max_per": max_per}
    rig.rank(PROMPT, **params)  # What is compiled or loaded on first use stays.

    def bytes_from_steps():
        gc.collect()
        sys._clear_type_cache()  # It keeps the names of attributes that Numba has looked up.
        in_step = tracemalloc.Filter(True, "*/core/sampler.py")
        return sum(t.size for t in tracemalloc.take_snapshot().filter_traces([in_step]).traces)

    tracemalloc.start()
    try:
        kept = rig.add_rank(PROMPT, **params)
        rig.run()
        assert bytes_from_steps() > 0
        del kept
        rig.add_rank(PROMPT, **params)
        rig.step(3)
        rig.core.scheduler.remove(*rig.core.scheduler.running.in_order)
        assert bytes_from_steps() == 0
    finally:
        tracemalloc.stop()


def test_a_report_counts_all_that_it_has_to_sort_and_not_only_its_results(rig):
    rig, tied = rig(), with_ids([[40, 41]] * 20_000)
    [request] = rig.intake.prepare([PROMPT], RankParams(candidates=tied, n=1))
    rig.core.scheduler.add(request)
    rig.run()
    assert report_on(request, rig.vocabulary).size > job._SMALL


def test_a_small_trie_is_computed_with_the_prompt_and_its_mass_is_exact(tiny, rig):
    entries = random_catalog(random.Random(1), 30)
    result = rig().rank(PROMPT, candidates=entries, n=3, end="eos")
    truth, mass = true_ranking(tiny(), PROMPT, entries, "eos")
    assert_honest(result, truth, mass)
    assert (result.proven, result.usage.passes) == (3, 1)
    assert result.mass == pytest.approx((mass, mass), rel=1e-4)


def test_all_of_many_candidates_are_ranked_in_pieces_through_a_small_cache(tiny, rig):
    entries = with_ids(list(product(range(40, 50), repeat=3)))
    result = rig(max_beam_width=2, cache_tokens=50).rank(PROMPT, candidates=entries, end="eos")
    assert_honest(result, *true_ranking(tiny(), PROMPT, entries, "eos"))
    assert (result.proven, result.usage.rows, result.warning) == (1000, 1 + 10 + 100 + 1000, None)
    assert sum(found.probability for found in result.results) == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "params", "cause"),
    [
        ({}, {"max_rows": 40}, "max_rows (40)"),
        ({"cache_tokens": len(PROMPT) + 12}, {}, "--cache-tokens"),
    ],
)
def test_a_flat_distribution_ends_in_the_best_found_with_a_warning(tiny, options, params, cause):
    name, entries = tiny(initializer_range=1e-4), with_ids(list(product(range(40, 48), repeat=3)))
    result = Rig(name, **options).rank(PROMPT, candidates=entries, n=3, end="eos", **params)
    assert_honest(result, *true_ranking(name, PROMPT, entries, "eos"))
    assert (len(result.results), result.proven) == (3, 0)
    assert cause in result.warning


def test_ids_that_share_their_tokens_are_results_of_their_own_in_catalog_order(rig):
    entries = with_ids([[40, 41]] * 4, ["c", "a", "c", "b"])
    results = rig().rank(PROMPT, candidates=entries).results
    assert [(r.entry, r.probability) for r in results] == [("c", 1), ("a", 1), ("b", 1)]
    assert [r.entry for r in rig().rank(PROMPT, candidates=entries, n=2).results] == ["c", "a"]


def test_an_entry_that_is_listed_twice_is_one_result(rig):
    results = rig().rank("It is", candidates=["yes", "no", "yes", [40], [40]]).results
    assert sorted(str(found.entry) for found in results) == ["[40]", "no", "yes"]


def test_every_end_token_counts_and_the_likeliest_is_shown(tmp_path):
    name = save_model(tmp_path, eos_token_id=[EOS, 60, 61])
    entries = with_ids([[40], [40, 41], [42, 43], [44], [45]])
    result = Rig(name).rank(PROMPT, candidates=entries, end="eos")
    assert_honest(result, *true_ranking(name, PROMPT, entries, "eos"))
    assert result.proven == 5


@pytest.mark.parametrize(
    ("architecture", "prompt", "candidates", "end"),
    [
        ("llama", "It is", [[40, 41], [40, 42]], "none"),
        ("t5", "It is", [["a", "b"], ["a", "c"]], "none"),
        ("llama", "It is", [[40], [40, 42]], "boundary"),
        ("llama", "It is", ["Paris", "Lyon"], "boundary"),
        ("llama", Chat([{"role": "user", "content": "Where?"}]), ["Paris", "Lyon"], "eos"),
        ("t5", "It is", ["Paris", "Lyon"], "eos"),
    ],
)
def test_the_default_end_follows_from_the_entries_and_the_prompt(
    tiny, architecture, prompt, candidates, end
):
    rig = Rig(tiny(architecture))
    chosen, given = (rig.rank(prompt, candidates=candidates, end=e) for e in ("auto", end))
    assert (chosen.end, chosen.results) == (end, given.results)


def test_added_tokens_need_no_end(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<a_1>", "<a_2>", "<b_1>"], special_tokens=True)
    rig = Rig(save_model(tmp_path, tokenizer=tokenizer))
    result = rig.rank("Next:", candidates=["<a_1><b_1>", "<a_2><b_1>"])
    assert result.end == "none"
    for found in result.results:
        assert (found.text, found.token_ids) == (found.entry, tokenizer.encode(found.entry))
    assert rig.rank("Next:", candidates=["<a_1> or so", "<a_2><b_1>"]).end == "boundary"


def test_text_is_spelled_as_it_is_under_generate(rig):
    for prompt in "It is", "It is ":
        catalog = processor("catalog", entries=["Paris", "New York"])
        outputs = rig().generate(prompt, beam_width=2, logits_processors=[catalog]).outputs
        results = rig().rank(prompt, candidates=["Paris", "New York"]).results
        assert_ranked_as(results, outputs)
        assert [(r.entry, r.text) for r in results] == [(o.entry, o.text) for o in outputs]


@pytest.mark.parametrize("architecture", ["llama", "bart"])
@settings(max_examples=15)
@given(
    st.lists(SEQUENCES, min_size=4, max_size=12, unique_by=tuple),
    PENALTIES,
    st.booleans(),
    st.data(),
)
def test_beam_search_ends_at_a_boundary_too(
    tiny, architecture, sequences, length_penalty, logprobs, data
):
    truth, _ = true_ranking(
        tiny(architecture), PROMPT, with_ids(sequences), "boundary", length_penalty
    )
    params = {"length_penalty": length_penalty, "logprobs": 1 if logprobs else None}
    params["logits_processors"] = [processor("catalog", entries=sequences, end="boundary")]
    rig = Rig(tiny(architecture))
    wide = rig.generate(PROMPT, beam_width=len(sequences), **params)
    assert_ranked_as(wide.outputs, truth)
    assert all(len(o.logprobs or o.token_ids) == len(o.token_ids) for o in wide.outputs)
    narrow = rig.generate(PROMPT, beam_width=data.draw(st.integers(2, 3)), **params)
    assert_ranked_as(narrow.outputs[: narrow.proven], truth[: narrow.proven])


def test_a_sample_pays_for_its_boundary_and_streams_no_token_for_it(tiny, rig):
    sequences = [[40], [40, STOP], [41, 42]]
    scored = score_entries(tiny(), PROMPT, sequences, "boundary")
    params = {"n": 12, "temperature": 5.0, "seed": 0, "logprobs": 0}
    catalog = [processor("catalog", entries=sequences, end="boundary")]
    early, late, result = rig().stream(PROMPT, logits_processors=catalog, **params)
    for output in result.outputs:
        assert output.cumulative_logprob == pytest.approx(
            scored[tuple(output.token_ids)][1], **CLOSE
        )
        events = [event for event in early + late if event.index == output.index]
        assert [t.id for event in events for t in event.logprobs or ()] == output.token_ids


@pytest.mark.parametrize(
    ("params", "error", "param", "says"),
    [
        ({}, InvalidRequest, "catalog", "either catalog.* or candidates"),
        ({"catalog": "a", "candidates": ["a"]}, InvalidRequest, "catalog", "either"),
        ({"catalog": "itmes"}, UnknownCatalog, None, "Did you mean items"),
        ({"candidates": []}, InvalidRequest, "candidates", "at least one"),
        ({"candidates": ["a", ""]}, InvalidRequest, "candidates", r"candidates\[1\] is empty"),
        ({"catalog": "items", "n": 0}, InvalidRequest, "n", "between 1"),
        ({"catalog": "items", "max_rows": 0}, InvalidRequest, "max_rows", "between 1"),
        ({"catalog": "items", "end": "stop"}, InvalidRequest, "end", "boundary"),
        ({"catalog": "items", "prefix": ": "}, InvalidRequest, "prefix", "tokenized for"),
        ({"catalog": "items", "include": ["c"]}, InvalidRequest, "include", "no entry"),
        ({"catalog": "items", "exclude": "a"}, InvalidRequest, "exclude", "must be a list"),
        ({"catalog": "items", "exclude": ["a", "b"]}, NoLegalOutput, "exclude", "No entry"),
        ({"candidates": [[40] * 510]}, InvalidRequest, "prompt", "context is 512"),
        ({"candidates": [[40] * 100]}, InvalidRequest, "prompt", "--cache-tokens"),
        ({"candidates": [[EOS, 40]], "end": "eos"}, NoLegalOutput, None, 'needs end "none"'),
    ],
)
def test_a_bad_request_is_refused_by_name(rig, params, error, param, says):
    rig = rig(cache_tokens=64)
    rig.catalogs.put("items", ["a", "b"])
    with pytest.raises(error, match=says) as refusal:
        rig.rank(PROMPT, **params)
    assert refusal.value.param == param

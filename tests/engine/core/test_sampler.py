"""What a step costs in calls, and logits that come in pieces."""

import sys
from itertools import product

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hornbeam.engine.core import step
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.engine.strategies import CONSTRAINTS, PLUGINS, requests
from tests.tiny import EOS

PROMPT = [40, 41, 300, 7, 99]
HARD = [
    {"beam_width": 5, "top_k": 3},
    {"beam_width": 6, "beam_groups": 2, "diversity_penalty": 1.0},
    {"beam_width": 5, "logits_processors": CONSTRAINTS[-1:]},
    {"n": 5, "temperature": 1.0, "seed": 0},
]


def count_calls(function):
    """Of functions written in Python or in C, however deep."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_a_step_of_64_catalog_requests_makes_at_most_twice_the_calls_of_one(tiny, architecture):
    def calls(requests):
        # The plain torch kernels loop over requests, so this needs the fast ones.
        rig = Rig(tiny(architecture), dtype="float32", enable_beam_search_kernel=True)
        rig.catalogs.put("items", [list(item) for item in product(range(10, 16), repeat=4)])
        for number in range(requests):
            catalog = processor("catalog", name="items", end="none", exclude=[[10, 11, 12, 13]])
            rig.add([20 + number, *PROMPT], beam_width=8, logits_processors=[catalog])
        rig.step(2)
        count = count_calls(rig.step)
        assert (rig.core.last_rows, rig.stats.requests_running) == (8 * requests, requests)
        return count

    assert calls(64) <= 2 * calls(1)


@pytest.mark.parametrize("end", ["none", "boundary"])
def test_a_step_of_64_rankings_makes_at_most_twice_the_calls_of_one(tiny, end):
    def calls(requests):
        rig = Rig(tiny(), dtype="float32", cache_tokens=8192, enable_beam_search_kernel=True)
        items = enumerate(product(range(10, 16), repeat=4))
        rig.catalogs.put("items", [{"id": n // 2, "token_ids": list(item)} for n, item in items])
        for number in range(requests):
            boost = [{"entries": [number], "by": 1}]
            rig.add_rank([20 + number, *PROMPT], catalog="items", n=4, end=end, boost=boost)
        rig.step(2)
        count = count_calls(rig.step)
        assert (rig.core.last_rows, rig.stats.requests_running) == (4 * requests, requests)
        return count

    assert calls(64) <= 2 * calls(1)


def test_any_mix_of_beams_samples_biases_and_penalties_takes_one_selection_a_step(
    rig, kernel, monkeypatch
):
    def counting(*arguments):
        select = select_kernel(*arguments)
        return lambda logits, table: tables.append(table) or select(logits, table)

    tables, select_kernel = [], step.select_kernel
    monkeypatch.setattr(step, "select_kernel", counting)
    searches = [{}, {"beam_width": 3}, {"n": 2, "temperature": 0.7, "seed": 1}, HARD[1]]
    edits = [
        {"repetition_penalty": 1.3},
        {"presence_penalty": 0.5, "frequency_penalty": 0.2, "logprobs": 2},
        {"logit_bias": {50: 3.0}, "top_k": 5},
        {"top_p": 0.8, "min_p": 0.01},
        {"logits_processors": [processor("catalog", entries=[[5] * 9, [6] * 9], end="none")]},
        {},
    ]
    limits = {"max_tokens": 5, "ignore_eos": True}
    batch = [(PROMPT, search | edit | limits) for search, edit in product(searches, edits)]
    together = rig(enable_beam_search_kernel=kernel, draft_tokens=0)
    results = together.generate_all(batch)
    assert len(tables) == together.stats.forward_passes == 5
    for (prompt, params), result in zip(batch, results, strict=True):
        assert_same_answer(result, together.generate(prompt, **params))


def test_a_catalogs_legal_tokens_go_to_selection_as_lists(rig, monkeypatch):
    rig, tables = rig(draft_tokens=0), []
    select = rig.core._sampler._select
    monkeypatch.setattr(
        rig.core._sampler,
        "_select",
        lambda logits, table: tables.append(table) or select(logits, table),
    )
    entries = [[10, 20], [10, 21], [11, 22], [12]]
    catalog = processor("catalog", entries=entries, exclude=[[10, 21]], end="eos")
    rig.generate(PROMPT, beam_width=3, min_tokens=2, logits_processors=[catalog])
    assert [sorted(table.listed()[1]) for table in tables] == [[10, 11, 12], [20, 22], [EOS, EOS]]
    assert not any(table.masks.size for table in tables)


def holding(rig, rows):
    return {"max_logits_bytes": rows * 4 * rig().info.vocab_size}


def test_logits_in_pieces_give_the_same_answers_as_whole(terse, rig, kernel):
    without_plugins = requests().filter(lambda request: "contrary" not in str(request))

    @settings(max_examples=10)
    @example([(PROMPT, params | {"max_tokens": 8, "logprobs": 1}) for params in HARD], 2, True)
    @given(st.lists(without_plugins, min_size=2, max_size=3), st.integers(1, 3), st.booleans())
    def check(batch, rows, trace):
        batch = [(prompt, params | {"trace": trace}) for prompt, params in batch]
        pieces = Rig(terse, enable_beam_search_kernel=kernel, **holding(rig, rows))
        assert pieces.core.model.piece_rows == rows
        wholes = Rig(terse).generate_all(batch)
        for actual, expected in zip(pieces.generate_all(batch), wholes, strict=True):
            assert_same_answer(actual, expected)

    check()


def test_no_more_rows_are_held_than_the_limit_allows(rig, monkeypatch):
    rig, sizes = rig(**holding(rig, 7)), []
    project = rig.core.model.project

    def measured(hidden, *rest):
        sizes.append(len(hidden))
        return project(hidden, *rest)

    monkeypatch.setattr(rig.core.model, "project", measured)
    searches = {"beam_width": 40}, {"n": 20, "temperature": 1.0}, {"prompt_logprobs": 1}
    rig.generate_all([(PROMPT * 4, params | {"max_tokens": 3}) for params in searches])
    assert max(sizes) == 7


@pytest.mark.parametrize(
    ("params", "param"), [({"beam_width": 5}, "beam_width"), ({"n": 5, "temperature": 1.0}, "n")]
)
def test_a_plugin_that_cannot_see_all_its_rows_at_once_is_refused(rig, params, param):
    small = rig(plugins=PLUGINS, **holding(rig, 4))
    with pytest.raises(InvalidRequest, match=r"contrary.*--max-logits-bytes holds 4") as refusal:
        small.add(PROMPT, logits_processors=["contrary"], **params)
    assert refusal.value.param == param

    fitting = {"beam_width": 4, "max_tokens": 4, "logits_processors": ["contrary"]}
    assert_same_answer(
        small.generate(PROMPT, **fitting), rig(plugins=PLUGINS).generate(PROMPT, **fitting)
    )

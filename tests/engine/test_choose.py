"""Logits that come in pieces."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig
from tests.engine.strategies import CONSTRAINTS, PLUGINS, requests

PROMPT = [40, 41, 300, 7, 99]
HARD = [
    {"beam_width": 5, "top_k": 3},
    {"beam_width": 6, "beam_groups": 2, "diversity_penalty": 1.0},
    {"beam_width": 5, "logits_processors": CONSTRAINTS[-1:]},
    {"n": 5, "temperature": 1.0, "seed": 0},
]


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

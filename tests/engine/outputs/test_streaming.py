from collections import Counter, defaultdict

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hornbeam.engine import HornbeamError
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.engine.strategies import PLUGINS, requests
from tests.tiny import TERSE

PROMPT = [40, 41, 300, 7, 99]
NO_DRAFTS = {"draft_tokens": 0}
CITY = {"logits_processors": [processor("force_prefix", text="Quito")], "max_tokens": 12}


def forcing(text):
    return [processor("catalog", entries=[text], end="eos")]


@pytest.mark.parametrize("architecture", ["llama", "t5", "bart"])
def test_streamed_equals_unstreamed(tiny, architecture):
    model, seen = tiny(architecture, **TERSE[architecture]), Counter()

    @settings(max_examples=40)
    @example((PROMPT, {"beam_width": 2} | CITY), [], NO_DRAFTS)
    @example((PROMPT, {"n": 2, "temperature": 1.0, "seed": 0} | CITY), [False], NO_DRAFTS)
    @given(
        requests(),
        st.lists(st.booleans(), max_size=3),
        st.sampled_from([NO_DRAFTS, {"speculate": "lookup"}]),
    )
    def check(request, reads, drafts):
        prompt, params = request
        rig = Rig(model, plugins=PLUGINS, **drafts)
        (expected,) = rig.generate_all([request])
        if isinstance(expected, HornbeamError):
            return
        early, late, result = rig.stream(prompt, [True, *reads], **params)
        assert_same_answer(result, expected)

        texts, logprobs = defaultdict(str), defaultdict(list)
        for progress in early + late:
            texts[progress.index] += progress.delta
            logprobs[progress.index] += progress.logprobs or []
        beams = "beam_width" in params
        for output in result.outputs[:1] if beams else result.outputs:
            assert texts.pop(output.index, "") == output.text
            assert logprobs[output.index] == (output.logprobs or [])
        assert not texts
        seen["beams" if beams else "samples"] += any(progress.delta for progress in early)

    check()
    assert seen["beams"] and seen["samples"]


def test_text_is_settled_as_soon_as_every_beam_shares_it(rig):
    catalog = [processor("catalog", entries=["xyz-qqq", "xyz-www"])]
    early, _, result = rig(draft_tokens=0).stream(PROMPT, beam_width=2, logits_processors=catalog)
    assert [progress.delta for progress in early] == ["x", "y", "z", "-", "", "", ""]
    assert {beam.text for beam in early[5].beams} == {"qq", "ww"}
    sums = [beam.cumulative_logprob for beam in early[-1].beams]
    assert sums == sorted(sums, reverse=True)
    assert len(result.outputs) == 2


def test_a_kept_hypothesis_holds_text_back(rig):
    catalog = [processor("catalog", entries=["x", "xqqqq"])]
    early, _, _ = rig(draft_tokens=0).stream(PROMPT, beam_width=2, logits_processors=catalog)
    assert "".join(progress.delta for progress in early) == "x"


@pytest.mark.parametrize("width", [1, 2])
def test_half_a_character_never_reaches_a_delta(rig, width):
    text = "a\N{DECIDUOUS TREE}日b"
    params = {"beam_width": width, "logprobs": 0, "logits_processors": forcing(text)}
    early, late, _ = rig(draft_tokens=0).stream(PROMPT, **params)
    assert [progress.delta for progress in early if progress.delta] == list(text)
    pieces = [token.bytes for progress in early + late for token in progress.logprobs]
    assert b"".join(pieces).decode() == text
    assert len(pieces) == len(text.encode()) + 1


def test_what_may_become_a_stop_string_is_held_until_it_cannot(rig):
    def script(input_ids, scores):
        scores[:, tokens[input_ids.shape[1] - len(PROMPT)]] = 1e3
        return scores

    rig = rig(plugins={"script": script})
    tokens = rig.vocabulary.spell("qwzqwx", "text")
    early, late, result = rig.stream(PROMPT, stop=["qwx", "wy"], logits_processors=["script"])
    assert [progress.delta for progress in early + late] == ["", "", "qwz", "", ""]
    assert result.outputs[0].text == "qwz"


def test_prompt_logprobs_come_with_the_first_event_only(rig):
    early, late, result = rig().stream(PROMPT, prompt_logprobs=0, max_tokens=4)
    first, *rest = early + late
    assert first.prompt_logprobs == result.prompt_logprobs
    assert [progress.prompt_logprobs for progress in rest] == [None] * len(rest)


def test_a_stream_that_outgrows_the_cache_still_joins_to_its_outputs(rig):
    params = {"n": 3, "temperature": 1.0, "seed": 0, "logprobs": 0, "ignore_eos": True}
    early, late, result = rig(cache_tokens=20).stream(PROMPT, **params)
    assert result.warning
    for output in result.outputs:
        own = [progress for progress in early + late if progress.index == output.index]
        assert "".join(progress.delta for progress in own) == output.text
        assert [token for progress in own for token in progress.logprobs] == output.logprobs

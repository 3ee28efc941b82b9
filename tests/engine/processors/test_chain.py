"""Every processor under every search: stacked, and among other requests."""

import json
import re
from itertools import pairwise

import pytest
import torch

from hornbeam.engine.errors import NoLegalOutput
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.tiny import EOS

SEARCHES = {
    "greedy": {},
    "sampled": {"temperature": 1.2, "n": 3, "seed": 5},
    "beams": {"beam_width": 3},
    "widening": {"beam_width": [2, 4], "renormalize": True},
    "groups": {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 0.5},
}
PROMPT = "The review is"
X, Y, Z = (ord(letter) - ord("!") + 3 for letter in "xyz")  # in the tiny vocabulary


def pairs(output):
    return list(pairwise(output.token_ids))


def case(check, *chain, **params):
    return {"max_tokens": 8, "logits_processors": list(chain)} | params, check


CASES = {
    "ban_tokens": case(
        lambda o: X not in o.token_ids, processor("ban_tokens", ids=[X]), logit_bias={X: 50}
    ),
    "no_repeat_ngram": case(
        lambda o: len(set(pairs(o))) == len(pairs(o)),
        processor("no_repeat_ngram", size=2),
        logit_bias={X: 50},
    ),
    "bad_words": case(
        lambda o: "x" in o.text and "xx" not in o.text,
        processor("bad_words", words=["xx"]),
        logit_bias={X: 50},
    ),
    "allowed_token_ids": case(lambda o: set(o.text) <= set("xy"), allowed_token_ids=[X, Y]),
    "presence_penalty": case(
        lambda o: sorted(o.text) == list("xyz"),
        allowed_token_ids=[X, Y, Z],
        presence_penalty=100,
        max_tokens=3,
    ),
    "force_prefix": case(
        lambda o: o.text.startswith("Hi 北"), processor("force_prefix", text="Hi 北")
    ),
    "require": case(
        lambda o: "Paris" in o.text and re.search("12|34", o.text),
        processor("require", phrases=["Paris", ["12", "34"]]),
    ),
    "regex": case(
        lambda o: re.fullmatch("[a-f]{2}-[0-9]", o.text), processor("regex", pattern=r"[a-f]{2}-\d")
    ),
    "json_schema": case(
        lambda o: json.loads(o.text) in range(10, 100),
        processor("json_schema", schema={"type": "integer", "minimum": 10, "maximum": 99}),
    ),
    "grammar": case(
        lambda o: o.text in ("[a]", "[b]"), processor("grammar", lark='start: "[" ("a" | "b") "]"')
    ),
    "catalog": case(
        lambda o: o.text == o.entry in ("x1", "x12", "y2"),
        processor("catalog", entries=["x1", "x12", "y2"], prefix=""),
    ),
    "prefix, phrase and bans": case(
        lambda o: o.text.startswith("Hi") and "123" in o.text and "xx" not in o.text,
        processor("force_prefix", text="Hi"),
        processor("require", phrases=["123"]),
        processor("bad_words", words=["xx"]),
        logit_bias={X: 50},
        repetition_penalty=1.3,
        max_tokens=12,
    ),
    "catalog and regex": case(
        lambda o: o.entry in ("x1", "y2"),
        processor("catalog", entries=["x1", "xa", "y2", "z3"], prefix=""),
        processor("regex", pattern=r"[xy]\d"),
    ),
    "catalog without an end, and a ban": case(
        lambda o: o.entry in ([X, Y], [Y, X]),
        processor("ban_tokens", ids=[Z]),
        processor("catalog", entries=[[X, Y], [Y, X], [X, Z], [Z, X]], end="none"),
    ),
    "two regexes and a plugin": case(
        lambda o: o.text in ("b1", "b2"),
        processor("regex", pattern=r"[ab]\d"),
        processor("regex", pattern="[bc][12]"),
        "level",
    ),
}


def level(input_ids, scores):
    """Would make every token legal again."""
    return torch.linspace(-2, -1, scores.shape[1]).expand_as(scores)


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize("name", CASES)
def test_each_takes_effect_under_each_search(tiny, name, search):
    params, check = CASES[name]
    for architecture in "llama", "t5":
        engine = Rig(tiny(architecture), plugins={"level": level})
        outputs = engine.generate(PROMPT, **params, **SEARCHES[search]).outputs
        assert [output.text for output in outputs if not check(output)] == []
        assert len(outputs) >= SEARCHES[search].get("n", 1)


def test_a_crowded_batch_changes_no_answer(rig, kernel):
    options = {"plugins": {"level": level}, "enable_beam_search_kernel": kernel}
    requests = [(PROMPT, p | search) for p, _ in CASES.values() for search in SEARCHES.values()]
    alone, crowded = rig(draft_tokens=0, **options), rig(cache_tokens=120, **options)
    for (prompt, params), answer in zip(requests, crowded.generate_all(requests), strict=True):
        assert_same_answer(answer, alone.generate(prompt, **params))
    assert crowded.stats.preemptions > 0
    assert crowded.stats.accepted_tokens > 0


def test_each_processor_sees_only_its_own_rows(rig):
    """Each request bans what the other would write, behind a long prompt that has no row yet."""
    engine = rig(max_batch_tokens=12)
    requests = [(list(range(10, 90)), {"max_tokens": 3}), (PROMPT, {"max_tokens": 9})]
    for liked, banned in (X, Y), (Y, X):
        chain = [processor("ban_tokens", ids=[banned])]
        params = {"beam_width": 3, "max_tokens": 9, "logit_bias": {liked: 20, banned: 25}}
        requests.insert(0, (PROMPT, params | {"logits_processors": chain}))
    answers = engine.generate_all(requests)
    assert [answer.outputs[0].text for answer in answers[:2]] == ["y" * 9, "x" * 9]
    for (prompt, params), answer in zip(requests, answers, strict=True):
        assert_same_answer(answer, rig().generate(prompt, **params))


def test_processors_apply_in_order_after_the_shorthands(rig):
    def total(*chain, **params):
        plugins = {"halve": lambda ids, scores: scores / 2, "lower": lambda ids, scores: scores - 1}
        params |= {"beam_width": 2, "max_tokens": 1, "allowed_token_ids": [X]}
        result = rig(plugins=plugins).generate([X], logits_processors=chain, **params)
        return result.outputs[0].cumulative_logprob

    assert total("halve", "lower") == pytest.approx(total() / 2 - 1)
    assert total("lower", "halve") == pytest.approx((total() - 1) / 2)
    assert total("lower", repetition_penalty=3) == pytest.approx(total() * 3 - 1)


def test_no_plugin_can_undo_min_tokens(rig):
    def end_now(input_ids, scores):
        return torch.full_like(scores, -9).index_fill(1, torch.tensor(EOS), 0)

    engine = rig(plugins={"end_now": end_now})
    [output] = engine.generate(PROMPT, min_tokens=3, logits_processors=["end_now"]).outputs
    assert output.token_ids.index(EOS) == 3


@pytest.mark.parametrize("search", SEARCHES)
def test_constraints_that_leave_nothing_are_named(rig, search):
    chain = [processor("catalog", entries=["x"]), processor("regex", pattern="y")]
    with pytest.raises(NoLegalOutput, match="catalog and regex"):
        rig().generate(PROMPT, logits_processors=chain, **SEARCHES[search])

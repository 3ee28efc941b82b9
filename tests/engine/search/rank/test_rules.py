"""`softmax_over`, `max_per` and `baseline` on a ranking, alone and in any mix."""

import math
import random
from collections import Counter
from itertools import pairwise, product
from statistics import fmean
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from hornbeam.engine import Engine, Options, RankParams
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, assert_same_answer
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import capped, true_ranking
from tests.engine.search.rank.cases import (
    CLOSE,
    COMMA,
    ENDS,
    assert_honest,
    random_catalog,
    with_ids,
)

RULES = ["vocabulary", "level", "catalog"]
TYPICAL = [[7, 8], [300, 41, 9], [50]]


@pytest.fixture(scope="module", params=["llama", "t5", "bart"])
def engine(request, tiny):
    with Engine(tiny(request.param), Options(dtype="float64", cache_tokens=4096)) as engine:
        yield engine


def with_attributes(chance, entries):
    """Each attribute is missing somewhere, and a list may be empty or repeat an item."""
    for entry in entries:
        attributes = {
            "kind": chance.choice("aab"),
            "size": chance.choice([1, 2.5, 3, 4]),
            "tags": chance.choices("vwxyz", k=chance.randrange(4)),
            "new": chance.random() < 0.7,
        }
        is_whole = entry is entries[0]
        entry["attributes"] = {
            k: v for k, v in attributes.items() if is_whole or chance.random() < 0.9
        }
    return entries


def any_request(chance):
    tokens = [40, 41, 42, 43, COMMA]
    lengths = chance.choice([(1, 4), (3, 3), (4, 4)])
    sequences = [
        chance.choices(tokens, k=chance.randint(*lengths)) for _ in range(chance.randint(4, 60))
    ]
    ids = [chance.choice([n, n, chance.randrange(8)]) for n in range(len(sequences))]
    entries = with_attributes(chance, with_ids(sequences, chance.choice([ids, None])))
    some_ids = [chance.choice(entries)["id"] for _ in range(len(entries) // 3)]
    capping = chance.sample(["kind", "size", "tags", "new"], chance.randint(1, 3))
    choices = {
        "end": ENDS,
        "softmax_over": RULES,
        "n": [1, 3, 6, 12],
        "max_per": [None, *[{name: chance.randint(1, 3) for name in capping}] * 2],
        "baseline": [None, None, TYPICAL],
        "filter": [None, {"new": {"$ne": False}}],
        "exclude": [[], some_ids],
        "boost": [[], [{"entries": some_ids[:2], "by": 3}, {"attribute": "size", "by": -0.5}]],
    }
    params = {name: chance.choice(values) for name, values in choices.items()}
    if not params["baseline"]:
        params["length_penalty"] = chance.choice([0, 0, 1.0, -0.5])
        params["max_rows"] = chance.choice([None, None, chance.randint(1, 25)])
    return entries, params


def brute_force(name, entries, params):
    """The whole list, the mass, and each id's probability under a baseline."""
    legal = [e for e in entries if e["id"] not in params["exclude"]]
    legal = [e for e in legal if not params["filter"] or e["attributes"].get("new") is not False]
    assume(legal)

    def rank(prompt):
        rules = params["end"], params.get("length_penalty", 0), legal, params["softmax_over"]
        return true_ranking(name, prompt, entries, *rules)

    (truths, mass), means, shares = rank(PROMPT), Counter(), None
    if params["baseline"]:
        after = [{t.entry: t.logprob for t in rank(prompt)[0]} for prompt in params["baseline"]]
        means = {t.entry: fmean(logprobs[t.entry] for logprobs in after) for t in truths}
        lifts = {t.entry: math.exp(t.logprob - means[t.entry]) for t in truths}
        shares = {entry: lift / sum(lifts.values()) for entry, lift in lifts.items()}

    def boost(truth):
        if not params["boost"]:
            return 0
        is_listed = truth.entry in params["boost"][0]["entries"]
        return 3 * is_listed - 0.5 * truth.source["attributes"].get("size", 0)

    truths = [t._replace(score=t.score + boost(t) - means[t.entry]) for t in truths]
    truths.sort(key=lambda truth: (-truth.score, entries.index(truth.source)))
    # Rounding decides between scores that are equal only by arithmetic, and caps would show that.
    near = [(a, b) for a, b in pairwise(truths) if a.score - b.score < 1e-4]
    assume(all(a.score == b.score and a.token_ids == b.token_ids for a, b in near))
    return capped(truths, params["max_per"] or {}), mass, shares


def test_any_mix_of_rules_gives_the_list_of_brute_force(engine, searching):
    seen = Counter()

    @settings(max_examples=120)
    @given(st.integers(0, 1 << 30))
    def check(seed):
        entries, params = any_request(random.Random(seed))
        truth, mass, shares = brute_force(engine.info.name, entries, params)
        result = engine.rank_sync(PROMPT, RankParams(candidates=entries, **params))
        proven, expected = result.results[: result.proven], truth[: params["n"]]
        assert [r.entry for r in proven] == [t.entry for t in expected[: len(proven)]]
        for found, true in zip(proven, expected, strict=False):
            assert (found.token_ids, found.attributes) == (
                true.token_ids,
                true.source["attributes"],
            )
            assert (found.logprob, found.score) == pytest.approx(
                (true.logprob, true.score), **CLOSE
            )
            share = shares[true.entry] if shares else math.exp(true.logprob) / result.mass[1]
            assert found.probability == pytest.approx(min(1, share), rel=1e-3)
        assert result.mass[0] <= mass * 1.0001 and mass <= result.mass[1] * 1.0001
        is_whole = len(proven) == len(result.results) == len(expected)
        assert is_whole or f"max_rows ({params['max_rows']})" in result.warning
        assert not (result.warning and params.get("max_rows") is None)
        seen.update(
            {params["softmax_over"]: 1, "cut": not is_whole, "calibrated": bool(shares)},
            short=bool(params["max_per"]) and len(expected) < params["n"],
            pruned=bool(params["max_per"]) and is_whole and result.mass[0] < result.mass[1],
        )

    check()
    assert len(seen) == 7 and all(seen.values()), seen


def test_an_id_that_is_found_late_may_push_out_two_and_so_let_in_a_worse_one(tiny, rig, searching):
    sequences = list(product(range(40, 46), repeat=3))
    order = [t.entry for t in true_ranking(tiny(), PROMPT, with_ids(sequences), "none")[0]]
    for first in range(0, 60, 6):  # The dive misses some of these firsts.
        entries = with_ids([sequences[at] for at in order[first:]])
        tags = [["a", "b"]] + [["a"], ["b"]] * 50 + [["c"]] * len(entries)
        for entry, own in zip(entries, tags, strict=False):
            entry["attributes"] = {"tags": own}
        result = rig().rank(PROMPT, candidates=entries, n=2, max_per={"tags": 1})
        assert ([r.entry for r in result.results], result.proven) == ([0, 101], 2)


def test_entries_that_a_cap_rules_out_get_no_rows(tiny, rig):
    entries = with_ids(list(product(range(40, 52), repeat=3)))
    for entry in entries:
        entry["attributes"] = {"kind": entry["token_ids"][0] % 2}
    result = rig().rank(PROMPT, candidates=entries, n=10, max_per={"kind": 1})
    expected = capped(true_ranking(tiny(), PROMPT, entries, "none")[0], {"kind": 1})
    assert_ranked_as(result.results, expected)
    assert (len(expected), result.proven, result.warning) == (2, 2, None)
    assert result.usage.rows < (1 + 12 + 144) / 2


def test_the_rules_follow_a_catalog_through_its_patches(tiny, rig, searching):
    rig, chance = rig(), random.Random(5)
    entries = with_attributes(chance, random_catalog(chance, 80))
    rig.catalogs.put("items", entries)
    for step in range(4):
        for rule in "level", "catalog":
            caps = {"kind": 3, "tags": 2}
            result = rig.rank(PROMPT, catalog="items", end="eos", softmax_over=rule, max_per=caps)
            truth, mass = true_ranking(tiny(), PROMPT, entries, "eos", softmax_over=rule)
            assert [r.entry for r in result.results] == [t.entry for t in capped(truth, caps)[:10]]
            assert result.mass[0] <= mass * 1.0001 and mass <= result.mass[1] * 1.0001
        gone = [entry["id"] for entry in entries if entry["token_ids"][1] == 40 + step]
        added = with_attributes(chance, with_ids([[60 + step, 61, 62, 63, 64]], [100 + step]))
        rig.catalogs.patch("items", upsert=added, delete=gone)
        entries = [entry for entry in entries if entry["id"] not in gone] + added


def test_under_the_catalogs_softmax_an_id_is_scored_once_it_is_unique(tiny, rig):
    entries = with_ids([[40, 41, 42, 43], [40, 42, 42, 43], [44, 45, 46, 47], [44, 45, 46, 47]])
    result = rig().rank(PROMPT, candidates=entries, softmax_over="catalog")
    assert_honest(result, *true_ranking(tiny(), PROMPT, entries, "none", softmax_over="catalog"))
    assert (result.proven, result.usage.rows) == (4, 2)
    assert result.mass == pytest.approx((1, 1))


@pytest.mark.parametrize("rule", ["level", "catalog"])
def test_rules_share_a_batch_and_compute_only_their_columns(tiny, kernel, rule, searching):
    chance = random.Random(6)
    entries = with_attributes(chance, random_catalog(chance, 150))
    rankings = [
        {"candidates": entries, "n": 4, "softmax_over": over, "max_per": caps, "end": end}
        for over, caps, end in product([rule, "vocabulary"], [None, {"size": 1}], ["none", "eos"])
    ]
    in_catalog = [processor("catalog", entries=entries, end="eos", softmax_over=rule)]
    others = [
        (PROMPT, {"beam_width": 4, "max_tokens": 6}),
        (PROMPT, {"beam_width": 4, "logits_processors": in_catalog}),
        (PROMPT, {"n": 3, "temperature": 1.0, "seed": 1, "logits_processors": in_catalog}),
    ]
    alone = Rig(tiny(), enable_beam_search_kernel=False)
    for options in {}, {"max_batch_tokens": 8, "max_logits_bytes": 4000}:
        rig = Rig(tiny(), enable_beam_search_kernel=kernel, **options)
        results = [rig.add_rank(PROMPT, **params) for params in rankings]
        for answer, (prompt, params) in zip(rig.generate_all(others), others, strict=True):
            assert_same_answer(answer, alone.generate(prompt, **params))
        for result, params in zip(results, rankings, strict=True):
            assert_ranked_as(result().results, alone.rank(PROMPT, **params).results)

    model, computed = rig.core.model, []

    def project(hidden, columns, project=model.project):
        computed.append(columns)
        logits = project(hidden, columns)
        logits[:, np.setdiff1d(np.arange(logits.shape[1]), columns)] = math.nan
        return logits

    with patch.object(model, "project", project):
        for params in rankings[:4]:
            assert_ranked_as(
                rig.rank(PROMPT, **params).results, alone.rank(PROMPT, **params).results
            )
        for prompt, params in others[1:]:
            assert_same_answer(rig.generate(prompt, **params), alone.generate(prompt, **params))
    assert set(np.concatenate(computed).tolist()) == {*range(40, 46), *rig.info.end_tokens}


@pytest.mark.parametrize(
    ("params", "param", "says"),
    [
        ({"softmax_over": "levels"}, "softmax_over", '"vocabulary", "level" or "catalog"'),
        ({"max_per": {"knid": 1}}, "max_per", "Did you mean kind"),
        ({"max_per": {"kind": 0}}, "max_per", "at least 1"),
        ({"max_per": {"kind": 1.5}}, "max_per", "to an integer"),
        ({"max_per": ["kind"]}, "max_per", "must be a mapping"),
        ({"baseline": []}, "baseline", "1 to 128 prompts"),
        ({"baseline": "It is"}, "baseline", "must be a list"),
        ({"baseline": [[1.5]]}, "baseline", "must be a list"),
        ({"baseline": ["a"], "length_penalty": 1}, "baseline", "length_penalty"),
        ({"baseline": ["a"], "max_rows": 2}, "max_rows", "baseline scores every entry"),
    ],
)
def test_a_bad_rule_is_refused_by_name(rig, params, param, says):
    entries = with_attributes(random.Random(0), with_ids([[40, 41], [42, 43]]))
    with pytest.raises(InvalidRequest, match=says) as refusal:
        rig().rank(PROMPT, candidates=entries, **params)
    assert refusal.value.param == param

"""How a request is run never changes its answer, and no request can harm the next."""

import math
from collections import Counter
from functools import partial

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hornbeam.engine import HornbeamError
from hornbeam.engine.errors import InvalidRequest, NoLegalOutput, PluginError
from tests.engine import strategies
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor
from tests.engine.strategies import PLUGINS, requests
from tests.tiny import TERSE

# A change to each tiny model that makes a draft model which is often right.
BLURS = {"llama": {"rms_norm_eps": 0.02}, "t5": {"layer_norm_epsilon": 0.3}}

# Hypothesis may draw otherwise after any edit, so what each test must meet is also spelled out.
STEM = list(range(30, 48))
CATALOG = {"logits_processors": strategies.CONSTRAINTS[:1], "max_tokens": 14}
LONG = {"max_tokens": 14, "min_tokens": 14}
MIXED = [
    ([*STEM, 5], LONG | {"beam_width": 3}),
    ([*STEM, 6], LONG | {"n": 2, "temperature": 1.0, "seed": 0, "logprobs": 2}),
    ([7], CATALOG | {"beam_width": [4, 2]}),
    ([8], CATALOG | {"beam_width": 4}),
    ([*STEM, 9], CATALOG | strategies.THOUGHT | {"beam_width": 3}),
    ([9], LONG | {"beam_width": 3, "stochastic_beams": True, "seed": 0}),
]
REPEATING = LONG | strategies.FEW_TOKENS | {"frequency_penalty": 0.5}
SINGLES = [
    ([50, 60, 70, 50], REPEATING),
    ([*STEM, 5], LONG),
    ([60, 70, 70], REPEATING | {"temperature": 1.0, "seed": 0}),
]


@pytest.fixture(params=BLURS)
def kind(request):
    return request.param


@pytest.fixture
def engine(tiny, kind):
    return partial(Rig, tiny(kind, **TERSE[kind]), plugins=PLUGINS)


def alone(engine, batch):
    """Each answer with no neighbour, chunk, draft or cached prefix; and the cache that takes."""
    rig = engine(draft_tokens=0, enable_prefix_cache=False)
    answers = [rig.generate_all([request])[0] for request in batch]
    # Intake asks for the prompt, a decoder's start and one step, even if the search needs less.
    asked = max(len(prompt) + 1 + strategies.WIDEST for prompt, _ in batch)
    return answers, max(rig.stats.cache_tokens_peak, asked)


def assert_same_answers(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_same_answer(one, other)


def test_alone_equals_mixed_chunked_preempted_and_cached(engine, kind, kernel):
    engine, seen = partial(engine, enable_beam_search_kernel=kernel), Counter()

    @settings(max_examples=6)
    @example(MIXED, 4, 1)
    @given(st.lists(requests(), min_size=3, max_size=4), st.integers(1, 9), st.integers(0, 4))
    def check(batch, budget, delay):
        expected, cache_tokens = alone(engine, batch)
        mixed = engine()
        assert_same_answers(mixed.generate_all(batch), expected)

        # Requests join at any step, of an engine that chunks and preempts.
        rig, added = engine(max_batch_tokens=budget, cache_tokens=cache_tokens), []
        for prompt, params in batch:
            added.append(rig.add(prompt, **params))
            rig.step(delay)
        rig.run()
        assert_same_answers([rig.outcome(request) for request in added], expected)

        tight = engine(cache_tokens=cache_tokens)
        assert_same_answers(tight.generate_all(batch), expected)
        assert_same_answers(mixed.generate_all(batch[::-1]), expected[::-1])
        seen.update(
            chunked=any(len(prompt) > budget for prompt, _ in batch),
            preempted_in_chunks=rig.stats.preemptions,
            preempted=tight.stats.preemptions,
            forced_drafts=mixed.stats.accepted_tokens,
        )
        seen["cached"] += mixed.stats.cached_tokens

    check()
    assert bool(seen.pop("cached")) == (
        kind == "llama"
    )  # A decoder's keys depend on the encoder's.
    assert all(seen.values()), seen


@pytest.mark.parametrize("drafter", ["lookup", "lookahead", "draft", "prediction", "constraints"])
def test_drafts_change_no_answer(engine, tiny, kind, kernel, drafter):
    engine, seen = partial(engine, enable_beam_search_kernel=kernel), Counter()
    options = {
        "draft": {"speculate": "draft", "draft_model": tiny(kind, **TERSE[kind] | BLURS[kind])},
        "lookup": {"speculate": "lookup"},
        "lookahead": {"speculate": "lookahead"},
    }.get(drafter, {})
    if drafter == "constraints":
        each = requests(strategies.beams | strategies.searches, strategies.constraints)
    else:
        rules = st.just(strategies.FEW_TOKENS) | strategies.edits | strategies.constraints
        each = requests(strategies.single, rules)

    @settings(max_examples=5)
    @example(MIXED if drafter == "constraints" else SINGLES)
    @given(st.lists(each, min_size=2, max_size=3))
    def check(batch):
        expected, cache_tokens = alone(engine, batch)
        if drafter == "prediction":
            batch = [
                (prompt, params | {"prediction": nearly(answer)})
                for (prompt, params), answer in zip(batch, expected, strict=True)
            ]
        for rig in engine(**options), engine(cache_tokens=cache_tokens + 2, **options):
            assert_same_answers(rig.generate_all(batch), expected)
            stats = rig.stats
            rejected = stats.drafted_tokens - stats.accepted_tokens
            seen.update(
                accepted=stats.accepted_tokens, rejected=rejected, preempted=stats.preemptions
            )
            assert not rig.core.draft_model or rig.core.draft_model.slots.used == 0

    check()
    assert all(seen.values()), seen


def nearly(answer):
    text = "" if isinstance(answer, HornbeamError) else answer.outputs[0].text
    return text[:4] + "?" + text[5:]


FATES = ["cancelled", "raises", "nan", "shape", "stuck", "invalid", "outgrows"]


def failing(input_ids, scores, how: str, after: int):
    if input_ids.shape[1] < after:
        return scores
    if how == "raises":
        raise RuntimeError("on purpose")
    return {"nan": scores * math.nan, "shape": scores[:, 1:], "stuck": scores - math.inf}[how]


def test_after_any_bad_failed_or_cancelled_request_a_good_one_succeeds(engine):
    engine, seen = partial(engine, plugins=PLUGINS | {"failing": failing}), Counter()

    @settings(max_examples=15)
    @example(MIXED[0], [(MIXED[at], fate, 2) for at in (1, 4, 5) for fate in FATES], 2048)
    @given(
        requests(),
        st.lists(
            st.tuples(requests(), st.sampled_from(FATES), st.integers(0, 5)), min_size=2, max_size=4
        ),
        st.sampled_from([4, 2048]),
    )
    def check(good, others, budget):
        rig = engine(cache_tokens=128, max_batch_tokens=budget, speculate="lookup")
        beside, doomed = rig.add(good[0], **good[1]), []
        for (prompt, params), fate, steps in others:
            if fate == "invalid":
                with pytest.raises(InvalidRequest):
                    rig.add(prompt * 128, **params)
            elif fate == "outgrows":
                doomed.append(rig.add(prompt, n=40, temperature=1.0, seed=0, ignore_eos=True))
            elif fate == "cancelled":
                request = rig.add(prompt, **params)
                rig.step(steps)
                seen["cancelled while running"] += request.started > 0 and not request.is_over
                rig.core.scheduler.remove(request)
            else:
                after = 1 + steps if rig.info.is_encoder_decoder else len(prompt) + steps
                chain = [
                    *params.get("logits_processors", []),
                    processor("failing", how=fate, after=after),
                ]
                doomed.append(rig.add(prompt, **params | {"logits_processors": chain}))
        rig.run()
        assert rig.core.slots.used == rig.stats.cache_tokens_used == 0
        for outcome in map(rig.outcome, doomed):
            seen[type(outcome)] += 1
            seen["outgrown"] += bool(getattr(outcome, "warning", None))

        (expected,), _ = alone(engine, [good])
        assert_same_answer(rig.outcome(beside), expected)
        assert_same_answer(rig.generate_all([good])[0], expected)
        # No slot was lost, and none was freed twice.
        assert sorted(rig.core.slots.allocate(128)) == list(range(128))

    check()
    assert all(
        seen[key] for key in (PluginError, NoLegalOutput, "outgrown", "cancelled while running")
    )
    assert not seen[HornbeamError], "The engine itself failed."

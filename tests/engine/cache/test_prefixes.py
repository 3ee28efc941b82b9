import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hornbeam.engine.cache.prefixes import BLOCK, Namespace
from hornbeam.engine.cache.slots import Slots
from hornbeam.engine.cache.trunk import Trunk
from hornbeam.engine.state import State
from tests.engine.oracles import assert_same_answer

A, B, C = (list(range(start, start + 21)) for start in (100, 150, 200))


def cached(rig, prompt, cache_salt="ours"):
    return rig.generate(prompt, max_tokens=1, cache_salt=cache_salt).usage.cached_tokens


def test_a_prompt_reuses_what_it_shares_with_an_earlier_one(rig):
    rig = rig()
    # The last token is always computed, for its logits.
    prompts = [A, A, A[:8], A[:12] + B, A[:12] + B[:5] + C, B]
    assert [cached(rig, prompt) for prompt in prompts] == [0, 20, 7, 12, 17, 0]


def test_without_a_salt_a_guess_learns_nothing_short_of_a_whole_block(rig):
    secret = A + B
    for right in 1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, len(secret):
        engine, guess = rig(), secret[:right] + C
        cached(engine, secret, None)
        assert cached(engine, guess, None) == right // BLOCK * BLOCK
        assert_same_answer(
            engine.generate(guess, max_tokens=2), rig().generate(guess, max_tokens=2)
        )


def test_concurrent_requests_hold_a_common_prefix_once(rig):
    batch = [([*A, last, last], {"max_tokens": 1, "cache_salt": "ours"}) for last in (5, 6, 7)]
    together = rig()
    results = together.generate_all(batch)
    assert [result.usage.cached_tokens for result in results] == [0, 21, 21]
    assert (together.stats.forward_passes, together.stats.cache_tokens_peak) == (1, 21 + 3 * 2)
    for (prompt, params), result in zip(batch, results, strict=True):
        assert_same_answer(result, rig().generate(prompt, **params))


def test_a_salt_keeps_tenants_apart(rig):
    rig, salts = rig(), [None, "one", "two"]
    assert [cached(rig, A, cache_salt=salt) for salt in salts] == [0] * 3
    assert [cached(rig, A, cache_salt=salt) for salt in salts] == [BLOCK, 20, 20]
    assert cached(rig, A, cache_salt="") == BLOCK  # An empty salt is none.


@pytest.mark.parametrize(("used_last", "other"), [(A, B), (B, A)])
def test_the_least_recently_used_prompt_is_evicted_from_its_end(rig, used_last, other):
    rig = rig(cache_tokens=50)
    for prompt in A, B, used_last, C:
        cached(rig, prompt)
    assert cached(rig, used_last) == 20
    assert cached(rig, other) == 50 - 20 - 21


def test_the_prefix_cache_can_be_turned_off(rig):
    rig = rig(enable_prefix_cache=False)
    assert [cached(rig, A), cached(rig, A)] == [0, 0]


def test_recomputing_after_a_preemption_does_not_count_as_cached(rig):
    rig = rig(cache_tokens=60)
    results = rig.generate_all([(p, {"max_tokens": 15, "ignore_eos": True}) for p in (A, B)])
    assert rig.stats.preemptions
    assert [result.usage.cached_tokens for result in results] == [0, 0]


prompts = st.lists(st.integers(0, 1), min_size=1, max_size=9)
namespaces = st.builds(Namespace, st.sampled_from("ab"), st.just(b""), st.sampled_from([1, 3]))


@settings(max_examples=200)
@given(st.lists(st.tuples(prompts, namespaces, st.integers(0, 3), st.integers(1, 9)), max_size=20))
def test_a_reused_slot_still_holds_the_tokens_that_it_is_reused_for(arrivals):
    slots, contents, live = Slots(20), {}, []
    for prompt, namespace, keep, chunk in arrivals:
        while len(live) > keep or slots.available < len(prompt):
            live.pop(len(live) // 2).release()
        state, tokens = State(), np.array([*prompt, 0])  # The last token is not the trunk's.
        trunk, done = Trunk(state, slots, tokens, 0, source=tokens[:0], namespace=namespace), 0
        while done < len(prompt):
            start = done + trunk.reuse()
            done = start + trunk.grow(chunk)[1]
            for position, slot in enumerate(trunk._slots[:done]):
                if position >= start:
                    contents[slot] = namespace, prompt[: position + 1]
                assert contents[slot] == (namespace, prompt[: position + 1])
        live.append(trunk)
    for trunk in live:
        trunk.release()
    assert sorted(slots.allocate(20)) == list(range(20))

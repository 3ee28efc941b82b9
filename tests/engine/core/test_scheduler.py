import numpy as np
import pytest

from tests.engine.oracles import assert_ranked_as, assert_same_answer, transformers_beams
from tests.engine.rig import Rig

PROMPT = [40, 41, 300, 7, 99]
ENDLESS = {"max_tokens": 400, "ignore_eos": True}


def passes_of(rig, monkeypatch):
    """A list that gains the sizes of each pass's segments."""
    passes, forward = [], rig.core.model.forward

    def measured(batch):
        passes.append(np.diff(batch.metadata.token_bounds).tolist())
        return forward(batch)

    monkeypatch.setattr(rig.core.model, "forward", measured)
    return passes


def test_a_pass_keeps_to_the_budget_unless_one_requests_beams_exceed_it(rig, monkeypatch):
    rig = rig(max_batch_tokens=8)
    passes = passes_of(rig, monkeypatch)
    widths = 1, 3, 12, 5, 1
    rig.generate_all([([w, *range(100, 130)], {"beam_width": w, "max_tokens": 5}) for w in widths])
    assert [sizes for sizes in passes if sum(sizes) > 8] == [[12]] * 4
    assert any(len(sizes) > 2 for sizes in passes)


def test_a_long_prompt_does_not_stall_generation(rig):
    rig = rig(max_batch_tokens=16)
    running = rig.add(PROMPT, beam_width=3, **ENDLESS)
    rig.step()
    long = rig.add(list(range(3, 303)))
    rig.step(10)
    assert (running.search.length, long.search.length) == (11, 0)


def test_a_short_request_does_not_wait_for_a_long_prompt(rig):
    rig = rig(max_batch_tokens=64)
    long, short = rig.add(list(range(3, 303))), rig.add([9, 8, 7], max_tokens=2)
    rig.step(2)
    assert short.is_over
    assert long.search.length == 0


def test_wide_and_narrow_requests_take_turns(rig):
    rig = rig(max_batch_tokens=8)
    requests = [rig.add(PROMPT, beam_width=width, **ENDLESS) for width in (1, 30, 4, 7, 20)]
    rig.step(10)
    for _ in range(4):
        before = [request.search.length for request in requests]
        rig.step(len(requests))
        assert all(r.search.length > n for r, n in zip(requests, before, strict=True))


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones(rig):
    rig = rig(cache_tokens=60)
    rig.add([9, 8, 7], max_tokens=4)
    rig.step()
    large = rig.add(list(range(100, 156)), max_tokens=2)
    for _ in range(8):
        rig.add([9, 8, 7], max_tokens=4)
        rig.step()
    assert large.is_over
    assert len(rig.result(large).outputs[0].token_ids) == 2


def test_the_newest_request_is_preempted_and_the_oldest_never(rig):
    rig = rig(cache_tokens=40)
    requests = [rig.add([n, 8, 7], max_tokens=30, ignore_eos=True) for n in (10, 11, 12)]
    while not rig.stats.preemptions:
        rig.step()
    oldest, middle, newest = (request.search.length for request in requests)
    assert oldest == middle == newest + 1
    rig.step(30 - oldest)
    assert [request.is_over for request in requests] == [True, False, False]


def test_a_preempted_request_keeps_its_place_before_later_ones(rig):
    rig = rig(cache_tokens=40)
    _, preempted = (rig.add([n, 8, 7], max_tokens=30, ignore_eos=True) for n in (10, 11))
    later = rig.add(list(range(100, 135)), max_tokens=1)
    while not preempted.is_over:
        rig.step()
    assert rig.stats.preemptions
    assert not later.started


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("params", [{}, {"beam_width": 16}, {"n": 5, "temperature": 1.0}], ids=str)
def test_cache_use_never_exceeds_the_prompt_plus_width_times_new_tokens(tiny, architecture, params):
    rig, prompt = Rig(tiny(architecture)), list(range(100, 200))
    request = rig.add(prompt, max_tokens=12, ignore_eos=True, **params)
    width = request.search.params.max_rows
    while not request.is_over:
        rig.step()
        assert rig.stats.cache_tokens_peak <= len(prompt) + width * request.search.length
    assert rig.stats.cache_tokens_peak >= len(prompt) + 11


def test_the_cache_holds_exactly_the_live_beams_ancestors(rig):
    def record(input_ids, scores):
        histories = input_ids.tolist()
        nodes = {tuple(row[:end]) for row in histories for end in range(1, len(row) + 1)}
        counts.append((rig.core.slots.used, len(nodes)))
        return scores

    counts, rig = [], rig(plugins={"record": record})
    rig.generate(PROMPT, beam_width=8, max_tokens=20, ignore_eos=True, logits_processors=["record"])
    assert all(used == nodes for used, nodes in counts)
    assert counts[-1][0] < len(PROMPT) + 8 * 19 / 2


def test_a_request_that_outgrows_the_cache_ends_with_what_it_has(tiny, rig):
    rig = rig(cache_tokens=30)
    result, after = rig.generate_all(
        [(PROMPT, {"beam_width": 4} | ENDLESS), (PROMPT, {"max_tokens": 5})]
    )
    assert "outgrew the cache of 30 tokens" in result.warning
    assert {output.finish_reason for output in result.outputs} == {"length"}
    length = len(result.outputs[0].token_ids)
    assert length > (30 - len(PROMPT)) // 4
    expected = transformers_beams(tiny(), PROMPT, 4, length, eos_token_id=None)
    assert_ranked_as(result.outputs, expected)
    assert after.warning is None


def test_a_width_that_grows_beyond_the_cache_ends_with_a_warning(rig):
    result = rig(cache_tokens=30).generate(PROMPT, beam_width=[2, 100], max_tokens=5)
    assert result.warning
    assert [len(output.token_ids) for output in result.outputs] == [2] * 100


@pytest.mark.parametrize("steps", [0, 1, 3, 8])
def test_a_removed_request_frees_its_slots_and_leaves_its_neighbour_alone(rig, steps):
    prompt, params = list(range(100, 120)), {"beam_width": 3, "max_tokens": 12}
    expected, rig = rig().generate(prompt, **params), rig(max_batch_tokens=8)
    removed, kept = rig.add(prompt, beam_width=2, **ENDLESS), rig.add(prompt, **params)
    rig.step(steps)
    rig.core.scheduler.remove(removed)
    length = removed.search.length
    rig.run()
    assert removed.search.length == length
    assert rig.core.slots.used == 0
    assert_same_answer(rig.result(kept), expected)


def test_the_counters_add_up(rig):
    rig = rig()
    for _ in range(2):
        rig.generate(PROMPT, max_tokens=6, ignore_eos=True, cache_salt="ours")
    stats = rig.stats
    assert (stats.forward_passes, stats.prompt_tokens, stats.generated_tokens) == (12, 10, 12)
    assert (stats.cached_tokens, stats.requests_running, stats.cache_tokens_used) == (4, 0, 0)

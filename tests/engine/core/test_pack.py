"""Each request gets its own logit rows, whatever else is in the batch."""

from functools import partial
from itertools import pairwise

import pytest

from hornbeam.engine.core.grow import grow
from hornbeam.engine.core.pack import pack
from tests.engine.oracles import assert_same_answer
from tests.engine.rig import processor

PROMPT = [40, 41, 300, 7, 99]


def next_pass(rig):
    running = rig.core.scheduler.running
    growth = grow(running, rig.core.scheduler.schedule())
    return partial(pack, running.forest(), growth.segments, growth.nodes, has_encoder=False)


def rows_of(rig):
    packed = next_pass(rig)()
    requests = rig.core.scheduler.running.requests[packed.request_indices]
    bounds = pairwise(packed.row_bounds)
    return {request: list(range(*own)) for request, own in zip(requests, bounds, strict=True)}


def test_packing_changes_nothing(rig):
    rig = rig()
    rig.add(PROMPT, beam_width=3, cache_salt="ours")
    rig.step(3)
    rig.add(PROMPT, cache_salt="ours", logits_processors=[processor("force_prefix", text="qz")])
    packing = next_pass(rig)
    before = [array.tobytes() for array in rig.core.scheduler.running.forest()]
    assert len(packing().batch.tokens) == 3 + 3
    assert [array.tobytes() for array in rig.core.scheduler.running.forest()] == before


def test_context_rows_come_first_then_one_for_each_beam_and_draft(rig):
    rig = rig(max_batch_tokens=64)
    three_beams, greedy = rig.add(PROMPT, beam_width=3), rig.add(PROMPT)
    rig.step()
    last_chunk = rig.add([5, 6, 7])
    middle_chunk = rig.add(list(range(100, 300)))
    rows = rows_of(rig)
    assert rows == {last_chunk: [0], middle_chunk: [], three_beams: [1, 2, 3], greedy: [4]}


def test_drafts_take_one_row_each(rig):
    rig = rig()
    greedy = rig.add(PROMPT)
    drafting = rig.add(PROMPT, logits_processors=[processor("force_prefix", text="qz")])
    after = rig.add(PROMPT)
    rows = rows_of(rig)
    assert [rows[each] for each in (greedy, drafting, after)] == [[0], [1, 2, 3], [4]]


@pytest.mark.parametrize("how", ["ban_tokens", "plugin"])
def test_requests_that_ban_different_tokens_each_equal_their_solo_run(rig, kernel, how):
    def plugin(input_ids, scores, ids: list[int]):
        scores[:, ids] = float("-inf")
        return scores

    def banning(ids):
        return PROMPT, {
            "beam_width": 3,
            "max_tokens": 8,
            "logits_processors": [processor(how, ids=ids)],
        }

    options = {"plugins": {"plugin": plugin}, "enable_beam_search_kernel": kernel}
    evens, odds = list(range(0, 300, 2)), list(range(1, 300, 2))
    batch = [
        banning(evens),
        (list(range(100, 160)), {"max_tokens": 3}),
        banning(odds),
        (PROMPT, {"max_tokens": 8}),
    ]
    together = rig(max_batch_tokens=16, **options).generate_all(batch)
    for (prompt, params), result in zip(batch, together, strict=True):
        assert_same_answer(result, rig(**options).generate(prompt, **params))
    for result, ids in (together[0], evens), (together[2], odds):
        assert not {token for output in result.outputs for token in output.token_ids} & {*ids}


def record(rig, neighbours=(), **options):
    def plugin(input_ids, scores):
        calls.append(input_ids.tolist())
        return scores

    calls, rig = [], rig(plugins={"record": plugin}, **options)
    params = {"beam_width": 4, "max_tokens": 10, "ignore_eos": True}
    *_, result = rig.generate_all(
        [*neighbours, (PROMPT, params | {"logits_processors": ["record"]})]
    )
    return calls, result, rig.stats


def test_a_plugin_is_called_once_a_step_with_each_beams_true_ancestry(rig):
    calls, result, _ = record(rig, max_batch_tokens=2)
    assert [len(histories) for histories in calls] == [1] + [4] * 9
    assert calls[0] == [PROMPT]
    for before, histories in pairwise(calls):
        assert all(history[:-1] in before for history in histories)
    assert all(PROMPT + output.token_ids[:-1] in calls[-1] for output in result.outputs)


def test_a_plugin_never_sees_a_preemption(rig):
    calls, result, _ = record(rig)
    older = [9, 8, 7], {"n": 3, "temperature": 1.0, "seed": 0, "max_tokens": 12, "ignore_eos": True}
    preempted_calls, preempted, stats = record(rig, [older], cache_tokens=42)
    assert stats.preemptions
    assert preempted_calls == calls
    assert_same_answer(preempted, result)

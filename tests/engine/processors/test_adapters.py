"""What a plugin of each shape sees, and what becomes of its mistakes."""

import math
from itertools import pairwise

import numpy as np
import pytest
import torch

from hornbeam.engine.errors import InvalidRequest, NoLegalOutput, PluginError
from tests.engine.oracles import (
    assert_ranked_as,
    assert_same_answer,
    transformers_beams,
    transformers_greedy,
)
from tests.engine.processors.brute_force import PROMPT
from tests.engine.rig import Rig, processor
from tests.tiny import PAD

BEAMS = {"beam_width": 4, "min_tokens": 10, "max_tokens": 10}


# One rule in each shape. It depends on the whole history, so a wrong ancestry shows.
def transformers_shape(input_ids, scores):
    return scores - 5 * ((input_ids.sum(1, keepdim=True) + torch.arange(scores.shape[1])) % 3)


def tensorrt_shape(req_id, logits, token_ids, stream_ptr):
    assert logits.shape[:2] == (1, len(token_ids))
    logits[0] = transformers_shape(torch.tensor(token_ids), logits[0])


class TensorRtClass:
    def __call__(self, req_ids, logits, ids, stream_ptr, client_id):
        tensorrt_shape(req_ids, logits, ids, stream_ptr)


def tensorrt_torch_shape(req_id, logits, token_ids, stream_ptr):
    assert logits.shape[:2] == (len(token_ids), 1)
    for beam, history in zip(logits, token_ids, strict=True):
        beam[:] = transformers_shape(torch.tensor([history]), beam)


class TensorRtTorchClass:
    def __call__(self, req_id, logits, token_ids, stream_ptr, client_id):
        tensorrt_torch_shape(req_id, edited := logits.clone(), token_ids, stream_ptr)
        return edited


def numpy_shape(input_ids, scores):
    assert (input_ids.ndim, input_ids.dtype, scores.ndim, scores.dtype) == (
        1,
        np.intc,
        1,
        np.single,
    )
    return scores - 5 * ((input_ids.sum() + np.arange(len(scores))) % 3)


class NativeShape:
    def initial(self):
        return tuple(PROMPT)

    def advance(self, state, token):
        return (*state, token)

    def apply(self, states, scores):
        return transformers_shape(torch.tensor(states), scores)


SHAPES = {
    "transformers": transformers_shape,
    "tensorrt": f"{__file__}:tensorrt_shape@tensorrt",
    "tensorrt_class": f"{__file__}:TensorRtClass@tensorrt",
    "tensorrt_torch": f"{__file__}:tensorrt_torch_shape@tensorrt-torch",
    "tensorrt_torch_class": f"{__file__}:TensorRtTorchClass@tensorrt-torch",
    "numpy": f"{__file__}:numpy_shape@numpy",
    "native": NativeShape,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_what_transformers_gives_for_the_same_rule(tiny, rig, shape):
    engine, theirs = rig(plugins=SHAPES), {"logits_processor": [transformers_shape]}
    beams = engine.generate(PROMPT, beam_width=4, max_tokens=10, logits_processors=[shape])
    assert_ranked_as(beams.outputs, transformers_beams(tiny(), PROMPT, 4, 10, **theirs))
    [greedy] = engine.generate(PROMPT, max_tokens=10, logits_processors=[shape]).outputs
    assert greedy.token_ids == transformers_greedy(tiny(), PROMPT, 10, **theirs)


@pytest.mark.parametrize("params", [BEAMS, {"temperature": 1, "n": 4, "seed": 1, "max_tokens": 10}])
def test_all_shapes_agree_in_one_batch_through_forks_and_preemption(rig, params):
    expected = rig(plugins=SHAPES).generate(PROMPT, logits_processors=["transformers"], **params)
    engine = rig(plugins=SHAPES, cache_tokens=50)
    for answer in engine.generate_all(
        [(PROMPT, params | {"logits_processors": [s]}) for s in SHAPES]
    ):
        assert_same_answer(answer, expected)
    assert engine.stats.preemptions > 0


@pytest.mark.parametrize("plugin", [tensorrt_shape, tensorrt_torch_shape])
def test_tensorrts_signature_serves_one_row_until_its_layout_is_named(tiny, rig, plugin):
    engine, theirs = rig(plugins={"mine": plugin}), {"logits_processor": [transformers_shape]}
    [greedy] = engine.generate(PROMPT, max_tokens=10, logits_processors=["mine"]).outputs
    assert greedy.token_ids == transformers_greedy(tiny(), PROMPT, 10, **theirs)
    for rows in {"beam_width": 2}, {"n": 2, "temperature": 1}:
        with pytest.raises(InvalidRequest, match=r"mine .* @tensorrt for .* @tensorrt-torch for"):
            engine.add(PROMPT, logits_processors=["mine"], **rows)


def recorded(name, neighbours=0, **options):
    calls = []

    def record(input_ids, scores):
        calls.append(input_ids.tolist())
        return scores

    engine = Rig(name, plugins={"record": record}, **options)
    others = [engine.add([20 + number] * 5, **BEAMS) for number in range(neighbours)]
    request = engine.add(PROMPT, logits_processors=["record"], **BEAMS)
    engine.run()
    assert all(engine.result(other).outputs for other in others)
    return calls, engine.result(request), engine.stats


@pytest.mark.parametrize(("architecture", "start"), [("llama", PROMPT), ("t5", [PAD])])
def test_a_plugin_is_called_once_a_step_with_true_histories(tiny, architecture, start):
    calls, result, _ = recorded(tiny(architecture))
    assert calls[0] == [start]
    assert [len(histories) for histories in calls] == [1] + [4] * 9
    for before, after in pairwise(calls):
        assert all(history[:-1] in before for history in after)
    assert all(start + output.token_ids[:-1] in calls[-1] for output in result.outputs)


def test_chunks_and_preemption_add_no_call(tiny):
    calls, result, _ = recorded(tiny())
    again, same, stats = recorded(tiny(), neighbours=3, cache_tokens=48, max_batch_tokens=9)
    assert stats.preemptions > 0
    assert again == calls
    assert_same_answer(same, result)


def test_a_plugin_sees_every_position_of_a_forced_run(rig):
    lengths = []

    def record(input_ids, scores):
        lengths.append(input_ids.shape[1] - len(PROMPT))
        return scores

    chain = [processor("catalog", entries=[[10] * 8, [11] * 8]), "record"]
    result = rig(plugins={"record": record}).generate(PROMPT, beam_width=2, logits_processors=chain)
    assert result.usage.accepted_tokens > 0
    assert lengths == list(range(8))


def test_each_request_has_an_id_and_an_instance_of_its_own(rig):
    seen = set()

    class Record:
        def __call__(self, req_id, logits, token_ids, stream_ptr):
            seen.add((req_id, self))

    rig(plugins={"record": Record}).generate_all(
        [(PROMPT, {"max_tokens": 4, "logits_processors": ["record"]})] * 3
    )
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [3, 3]
    assert len(seen) == 3


def only(legal):
    """A plugin that leaves each beam `legal(its generated tokens)`."""

    def plugin(input_ids, scores):
        mask = torch.full_like(scores, -math.inf)
        for row, history in zip(mask, input_ids.tolist(), strict=True):
            row[legal(history[len(PROMPT) :])] = 0
        return scores + mask

    return {"only": plugin}


@pytest.mark.parametrize("renormalize", [False, True])
def test_beams_without_a_legal_token_die_and_nothing_fills_their_places(rig, kernel, renormalize):
    def search(legal):
        engine = rig(plugins=only(legal), enable_beam_search_kernel=kernel)
        params = {"beam_width": 8, "max_tokens": 2, "renormalize": renormalize}
        outputs = engine.generate(PROMPT, logits_processors=["only"], **params).outputs
        assert all(math.isfinite(output.score) for output in outputs)
        return sorted(output.token_ids for output in outputs)

    assert search(lambda tokens: [10, 11]) == [[10, 10], [10, 11], [11, 10], [11, 11]]
    assert search(lambda tokens: [] if tokens == [10] else [10, 11]) == [[11, 10], [11, 11]]
    with pytest.raises(NoLegalOutput, match="under only"):
        search(lambda tokens: [] if tokens else [10, 11])


def raising(error):
    def method(*arguments):
        raise error

    return method


def late(fault):
    """A plugin that behaves until its request has several rows."""
    return lambda input_ids, scores: fault(scores) if len(scores) > 1 else scores


def native(**methods):
    return type("Faulty", (NativeShape,), methods)


def spoil_in_place(req_id, logits, token_ids, stream_ptr):
    logits.fill_(math.nan)


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (late(raising(KeyError("lost"))), "raised KeyError.*lost"),
        (late(raising(SystemExit(1))), "raised SystemExit"),
        (late(lambda scores: scores.index_fill(1, torch.tensor(9), math.nan)), "returned NaN"),
        (late(lambda scores: scores.index_fill(1, torch.tensor(9), math.inf)), r"NaN or \+inf"),
        (late(lambda scores: scores[:1]), r"returned \[1, 325\] .* \[4, 325\]"),
        (late(lambda scores: None), "returned NoneType"),
        (f"{__file__}:spoil_in_place@tensorrt", "returned NaN"),
        (native(advance=raising(ValueError("lost"))), "raised ValueError.*lost"),
        (native(advance=raising(StopIteration())), "raised StopIteration"),
        (native(apply=lambda self, states, scores: scores.tolist()), "returned list"),
    ],
)
def test_a_faulty_plugin_fails_its_own_request_alone(rig, plugin, message):
    engine, good = rig(plugins={"faulty": plugin}), (PROMPT, BEAMS)
    before, failed, after = engine.generate_all(
        [good, (PROMPT, BEAMS | {"logits_processors": ["faulty"]}), good]
    )
    with pytest.raises(PluginError, match=f"The plugin faulty .*{message}"):
        raise failed
    for answer in before, after, engine.generate(PROMPT, **BEAMS):
        assert_same_answer(answer, rig().generate(PROMPT, **BEAMS))
    assert engine.core.slots.used == 0


@pytest.mark.parametrize("method", ["__init__", "initial"])
def test_a_plugin_that_cannot_begin_fails_before_it_is_queued(rig, method):
    engine = rig(plugins={"faulty": native(**{method: raising(OSError("lost"))})})
    with pytest.raises(PluginError, match=r"faulty raised .*lost"):
        engine.add(PROMPT, logits_processors=["faulty"])


def test_a_tensor_that_a_plugin_keeps_is_not_edited(rig):
    kept = torch.zeros(1, 325)
    engine = rig(plugins={"constant": lambda input_ids, scores: kept})
    chain = ["constant", processor("ban_tokens", ids=[0])]
    assert engine.generate(PROMPT, max_tokens=2, logits_processors=chain).outputs[0].token_ids == [
        1,
        1,
    ]
    assert not kept.any()

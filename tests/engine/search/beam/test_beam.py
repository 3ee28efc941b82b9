import itertools
import math

import pytest
import torch

from hornbeam.engine.errors import NoLegalOutput
from tests.engine.oracles import (
    assert_ranked_as,
    own_logprobs,
    slow_search,
    transformers_beams,
)
from tests.engine.rig import Rig, processor
from tests.tiny import EOS, TERSE, save_model

PROMPT = [40, 41, 300, 7, 99]
MODES = [False, True, "never"]


@pytest.mark.parametrize("width", [2, 3, 8, 21, 64])
def test_beams_equal_transformers(terse, kernel, width):
    rig = Rig(terse, dtype="float32", enable_beam_search_kernel=kernel)
    cases = [
        {"beam_width": width, "max_tokens": 12, "length_penalty": penalty, "early_stopping": mode}
        for penalty, mode in itertools.product([-1.0, 0.0, 1.0, 2.0], MODES)
    ]
    results = rig.generate_all([(PROMPT, case) for case in cases])
    for case, result in zip(cases, results, strict=True):
        assert_ranked_as(result.outputs, transformers_beams(terse, PROMPT, **case))

    # The settings mattered: outputs ended in both ways, and the modes stopped at different steps.
    assert {o.finish_reason for result in results for o in result.outputs} == {"stop", "length"}
    assert len({str([o.token_ids for o in result.outputs]) for result in results[-3:]}) > 1


def test_min_tokens_and_built_ins_equal_transformers(terse):
    result = Rig(terse, dtype="float32").generate(
        PROMPT,
        beam_width=5,
        max_tokens=14,
        min_tokens=6,
        repetition_penalty=1.3,
        logits_processors=[processor("no_repeat_ngram", size=2)],
    )
    settings = {"min_new_tokens": 6, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    assert_ranked_as(result.outputs, transformers_beams(terse, PROMPT, 5, 14, **settings))


def test_the_slow_search_equals_transformers(terse):
    for penalty, mode in itertools.product([-1.0, 2.0], MODES):
        settings = {"length_penalty": penalty, "early_stopping": mode}
        expected = transformers_beams(terse, PROMPT, 3, 10, **settings)
        assert_ranked_as(slow_search(terse, PROMPT, [3], 10, **settings), expected)


@pytest.mark.parametrize("widths", [[2, 5, 12], [12, 5, 2], [1, 6], [6, 1], [3, 9, 2, 4]], ids=str)
@pytest.mark.parametrize("penalty", [0.0, 1.0])
def test_per_step_widths_equal_the_slow_search(terse, widths, penalty):
    result = Rig(terse).generate(PROMPT, beam_width=widths, max_tokens=8, length_penalty=penalty)
    assert len(result.outputs) == widths[-1]
    assert_ranked_as(result.outputs, slow_search(terse, PROMPT, widths, 8, length_penalty=penalty))


def test_n_takes_the_best_outputs_of_the_same_search(terse):
    result = Rig(terse).generate(PROMPT, beam_width=8, n=3, max_tokens=10)
    assert_ranked_as(result.outputs, transformers_beams(terse, PROMPT, 8, 10)[:3])
    assert result.usage.completion_tokens == sum(len(o.token_ids) for o in result.outputs)


def test_any_of_several_end_tokens_ends_a_beam_and_the_width_stays_full(terse, tmp_path):
    likely = own_logprobs(terse, PROMPT, [0])[0].topk(3).indices.tolist()
    ends = sorted({EOS, *likely})
    folder = save_model(tmp_path, eos_token_id=ends, **TERSE["llama"])
    params = {"beam_width": 3, "max_tokens": 8, "early_stopping": "never"}
    result = Rig(folder).generate(PROMPT, trace=True, **params)
    assert_ranked_as(result.outputs, transformers_beams(folder, PROMPT, **params))
    assert [node.id for node in result.trace[0].finished] == likely
    assert {len(step.kept) for step in result.trace[:-1]} == {3}


def test_ignore_eos_runs_to_max_tokens(terse):
    result = Rig(terse).generate(PROMPT, beam_width=4, max_tokens=9, ignore_eos=True)
    assert_ranked_as(result.outputs, slow_search(terse, PROMPT, [4], 9, ends=lambda _: False))
    assert any(EOS in output.token_ids[:-1] for output in result.outputs)


def test_early_stopping_is_decided_per_request(terse):
    rig = Rig(terse)
    params = {"beam_width": 3, "max_tokens": 30, "early_stopping": True}
    short, long = rig.add(PROMPT, **params), rig.add(PROMPT, min_tokens=25, **params)
    while not short.is_over:
        rig.step()
    assert not long.is_over
    assert rig.stats.forward_passes < 25
    rig.run()
    assert_ranked_as(rig.result(short).outputs, transformers_beams(terse, PROMPT, **params))
    expected = transformers_beams(terse, PROMPT, min_new_tokens=25, **params)
    assert_ranked_as(rig.result(long).outputs, expected)


def only(tokens):
    def plugin(input_ids, scores):
        return scores.masked_fill(~torch.isin(torch.arange(scores.shape[1]), tokens), -math.inf)

    return plugin


@pytest.mark.parametrize("max_tokens", [1, 2, 3])
def test_two_legal_tokens_give_eight_beams_no_filler(rig, max_tokens):
    rig = rig(plugins={"two": only(torch.tensor([50, 60]))})
    for way in {"logits_processors": ["two"]}, {"allowed_token_ids": [50, 60]}:
        outputs = rig.generate(PROMPT, beam_width=8, max_tokens=max_tokens, **way).outputs
        every = itertools.product([50, 60], repeat=max_tokens)
        assert sorted(tuple(output.token_ids) for output in outputs) == list(every)
        assert all(-100 < output.score < 0 for output in outputs)


def test_a_beam_with_no_legal_token_dies_and_with_none_left_the_request_fails(rig):
    def dead_end(input_ids, scores, after: list[int]):
        scores[torch.isin(input_ids[:, -1], torch.tensor(after))] = -math.inf
        return scores

    def search(after):
        return rig(plugins={"dead_end": dead_end}).generate(
            PROMPT,
            beam_width=4,
            max_tokens=2,
            allowed_token_ids=[50, 60],
            logits_processors=[processor("dead_end", after=after)],
        )

    assert sorted(output.token_ids for output in search([50]).outputs) == [[60, 50], [60, 60]]
    with pytest.raises(NoLegalOutput, match="dead_end"):
        search([50, 60])


def test_logprobs_change_no_beam_and_follow_each_outputs_ancestry(terse):
    rig = Rig(terse)
    plain, *others = (
        rig.generate(PROMPT, beam_width=32, max_tokens=7, logprobs=count) for count in (None, 2, 20)
    )
    assert plain.outputs[0].logprobs is None
    for result, count in zip(others, (2, 20), strict=True):
        assert_ranked_as(result.outputs, plain.outputs, 1e-6)
        for output in result.outputs:
            rows = own_logprobs(terse, PROMPT, output.token_ids)
            assert [token.id for token in output.logprobs] == output.token_ids
            for token, row in zip(output.logprobs, rows, strict=True):
                assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
                assert [t.logprob for t in token.top] == pytest.approx(
                    row.topk(count).values.tolist(), abs=1e-4
                )
                assert token.top[0].id == row.argmax()


@pytest.mark.parametrize("penalty", [-1.0, 0.0, 1.0])
def test_proven_outputs_lead_the_exhaustive_ranking(terse, penalty):
    rig, proven = Rig(terse), []
    params = {"max_tokens": 4, "allowed_token_ids": [EOS, 50, 60, 70], "length_penalty": penalty}
    everything = rig.generate(PROMPT, beam_width=121, early_stopping="never", **params)
    assert len(everything.outputs) == everything.proven == 1 + 3 + 9 + 27 + 81
    for width in 2, 4, 8, 30:
        result = rig.generate(PROMPT, beam_width=width, **params)
        assert_ranked_as(result.outputs[: result.proven], everything.outputs[: result.proven])
        proven.append(result.proven / width)
    assert min(proven) < 1
    assert max(proven) > 0

import pytest

from tests.engine.oracles import assert_same_answer
from tests.engine.rig import Rig, processor

PROMPT = [40, 41, 300, 7, 99]
SEARCHES = {
    "beams": {"beam_width": 4},
    "widths": {"beam_width": [6, 2, 3], "early_stopping": True},
    "groups": {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1.0},
    "greedy": {},
    "samples": {"n": 3, "temperature": 1.0, "seed": 1},
    "narrowed": {"beam_width": 3, "top_k": 2, "stop": "e"},
    "catalog": {
        "beam_width": 2,
        "logits_processors": [
            processor("catalog", entries=["Paris", "New York", "New", "Rome"], end="eos")
        ],
    },
    "regex": {
        "beam_width": 12,
        "logits_processors": [processor("regex", pattern="( th|the|an|is)+")],
    },
}


@pytest.mark.parametrize("search", SEARCHES)
def test_a_trace_changes_nothing_and_holds_every_output(terse, search):
    params = SEARCHES[search] | {"max_tokens": 10}
    plain, traced = (Rig(terse).generate(PROMPT, trace=on, **params) for on in (False, True))
    assert plain.trace is None
    assert_same_answer(traced, plain)

    paths, sums, finished = [()], [0.0], {}
    for step in traced.trace:
        for node in step.kept + step.finished + step.pruned:
            assert sums[node.parent] + node.logprob == pytest.approx(node.cumulative_logprob)
        # Every beam is continued, or is said to have ended.
        continued = {node.parent for node in step.kept}
        assert sorted([*continued, *(end.beam for end in step.ended)]) == list(range(len(paths)))
        finished |= {(*paths[node.parent], node.id): node.score for node in step.finished}
        paths = [(*paths[node.parent], node.id) for node in step.kept]
        sums = [node.cumulative_logprob for node in step.kept]
    assert not paths
    for output in traced.outputs:
        assert finished[tuple(output.token_ids)] == pytest.approx(output.score)


def test_a_trace_says_why_a_candidate_was_pruned(terse):
    def reasons(search):
        trace = Rig(terse).generate(PROMPT, trace=True, max_tokens=20, **SEARCHES[search]).trace
        return {node.reason for step in trace for node in step.pruned}

    assert reasons("widths") == {"outscored", "search_stopped"}
    assert "merged" in reasons("regex")

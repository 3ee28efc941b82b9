"""Under a catalog, beams that are wide enough must give the ranking, with no field to say so."""

import pytest

from hornbeam.engine import Chat
from tests.engine.oracles import assert_ranked_as
from tests.engine.rig import Rig, processor
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import EOS, save_model

TOPICS = ["Paris", "New York", "New York City", "the capital of France", "neutral", "x", "review"]
PROMPTS = {"text": "The capital is", "chat": Chat([{"role": "user", "content": "Where?"}])}
IDS = {
    "of one length": [[10, 20], [10, 21], [11, 20]],
    "nested": [[10], [10, 21], [11, 20, 30]],
    "with their end token": [[10, 20, EOS], [10, EOS], [11, 20, 30, EOS]],
}


def assert_beams_rank(rig, prompt, entries):
    ranking = rig.rank(prompt, candidates=entries, n=len(entries))
    constraint = [processor("catalog", entries=entries)]
    found = rig.generate(prompt, beam_width=len(entries), logits_processors=constraint)
    assert [output.entry for output in found.outputs] == [r.entry for r in ranking.results]
    assert found.proven == len(entries)
    assert_ranked_as(found.outputs, ranking.results)
    return found


@pytest.mark.parametrize("architecture", ["llama", "t5", "bart"])
@pytest.mark.parametrize("prompt", PROMPTS.values(), ids=PROMPTS)
@pytest.mark.parametrize("entries", [TOPICS, *IDS.values()], ids=["texts", *IDS])
def test_beams_score_as_a_ranking_does(tiny, architecture, prompt, entries, kernel):
    assert_beams_rank(Rig(tiny(architecture), enable_beam_search_kernel=kernel), prompt, entries)


def test_the_probabilities_of_several_end_tokens_add_up(tmp_path, kernel):
    model = save_model(tmp_path, eos_token_id=[EOS, 50, 60])
    rig = Rig(model, enable_beam_search_kernel=kernel)
    entries = [{"id": n, "token_ids": tokens} for n, tokens in enumerate(IDS["nested"])]
    found = assert_beams_rank(rig, PROMPTS["chat"], entries)
    assert_ranked_as(found.outputs, true_ranking(model, found.prompt_token_ids, entries, "eos")[0])

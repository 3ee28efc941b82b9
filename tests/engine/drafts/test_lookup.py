import numpy as np
import pytest

from hornbeam.engine.drafts.lookup import Lookup
from tests.engine.oracles import assert_same_answer

PROMPT = [40, 41, 300, 7, 99]
TEXT = "Jackdaws love my big sphinx of quartz, and five boxing wizards jump quickly."


@pytest.mark.parametrize(
    ("history", "drafts"),
    [
        ([1, 2, 3, 4], []),
        ([1, 2, 3, 4, 1], [2, 3]),
        ([1, 2, 3, 9, 2, 5, 1, 2], [3, 9, 2, 5]),  # The longer match beats the later one.
        ([1, 5, 1, 6, 1], [6, 1]),
        ([7, 8, 7, 8, 7], [8, 7, 8, 7, 8]),
    ],
)
def test_lookup_continues_the_best_match(history, drafts):
    assert Lookup().propose(np.array(history), depth=5, room=9).tokens.tolist() == drafts


@pytest.fixture
def recite(rig):
    """Generates TEXT, whatever is predicted; gives the result and the number of passes."""

    def script(input_ids, scores):
        scores[:, tokens[input_ids.shape[1] - len(PROMPT)]] = 1e3
        return scores

    def recite(prediction):
        engine = rig(plugins={"script": script})
        params = {"max_tokens": len(tokens), "logits_processors": ["script"]}
        return engine.generate(PROMPT, prediction=prediction, **params), engine.stats.forward_passes

    tokens = rig().vocabulary.encode_output(TEXT, "prediction")
    return recite


@pytest.mark.parametrize(
    "prediction",
    [
        TEXT,
        TEXT.replace("big", "small"),
        TEXT.replace("love my big ", ""),
        TEXT.replace("sphinx", "sphinx (0123456789)"),
        "Well: " + TEXT,
        TEXT + " And so on." * 10_000,
    ],
    ids=["right", "replaced", "missing", "extra", "late", "over-long"],
)
def test_a_prediction_finds_its_place_again_after_a_mismatch(recite, prediction):
    (result, passes), (plain, plain_passes) = recite(prediction), recite(None)
    assert_same_answer(result, plain)
    assert result.outputs[0].text == TEXT
    assert passes < plain_passes / 2


@pytest.mark.parametrize("prediction", ["", "0123456789", TEXT[::-1], "</s><s>"])
def test_a_wrong_prediction_changes_nothing(recite, prediction):
    assert_same_answer(recite(prediction)[0], recite(None)[0])

"""Bans, and the penalties beside them."""

from collections import Counter

import pytest
import torch
from transformers import AutoTokenizer

from tests.engine.oracles import (
    assert_ranked_as,
    own_logprobs,
    slow_search,
    transformers_beams,
    transformers_greedy,
)
from tests.engine.rig import Rig, processor

PROMPT = [10, 11, 12, 10, 11, 13, 10]
FEW = list(range(10, 16))  # so few that outputs have to repeat themselves
OTHERS = [token for token in range(325) if token not in FEW]
# Hornbeam's fields, and transformers' for the same thing.
PAIRS = {
    "ngram 2": (
        {"logits_processors": [processor("no_repeat_ngram", size=2)]},
        {"no_repeat_ngram_size": 2},
    ),
    "ngram 3": (
        {"logits_processors": [processor("no_repeat_ngram", size=3)]},
        {"no_repeat_ngram_size": 3},
    ),
    "ban": (
        {"logits_processors": [processor("ban_tokens", ids=FEW[:3])]},
        {"bad_words_ids": [[t] for t in FEW[:3]]},
    ),
    "repetition": ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
    "repetition below 1": ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
}


def assert_equals_transformers(name, prompt, width, ours, theirs):
    outputs = Rig(name).generate(prompt, beam_width=width, max_tokens=14, **ours).outputs
    if width == 1:
        assert outputs[0].token_ids == transformers_greedy(name, prompt, 14, **theirs)
    else:
        assert_ranked_as(outputs, transformers_beams(name, prompt, width, 14, **theirs))
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("pair", PAIRS)
def test_processors_that_transformers_has_give_its_results(tiny, architecture, width, pair):
    (ours, theirs), name = PAIRS[pair], tiny(architecture)
    ours, theirs = ours | {"allowed_token_ids": FEW}, theirs | {"suppress_tokens": OTHERS}
    assert_equals_transformers(name, PROMPT, width, ours, theirs)


@pytest.mark.parametrize("size", [1, 2, 8, 9])
def test_ngrams_may_be_single_tokens_or_longer_than_the_prompt(tiny, size):
    ours = {
        "logits_processors": [processor("no_repeat_ngram", size=size)],
        "repetition_penalty": 0.01,
    }
    theirs = {"no_repeat_ngram_size": size, "repetition_penalty": 0.01}
    assert_equals_transformers(tiny(), [10] * 7, 1, ours, theirs)


@pytest.mark.parametrize("width", [1, 4])
def test_bad_words_are_banned_with_and_without_a_space(tiny, width):
    encode, words = (
        AutoTokenizer.from_pretrained(tiny()).encode,
        ["xq", "qqz", "zxz", "xx", "the", "t t"],
    )
    allowed = sorted({token for text in ("x", "q", "z", " ", " the") for token in encode(text)})
    ours = {"allowed_token_ids": allowed}
    theirs = {"suppress_tokens": sorted(set(range(325)) - set(allowed))}
    prompt = encode("It is qq")  # Its end begins a word.
    free = assert_equals_transformers(tiny(), prompt, width, ours, theirs)
    ours["logits_processors"] = [processor("bad_words", words=words)]
    theirs["bad_words_ids"] = [encode(space + word) for word in words for space in ("", " ")]
    assert assert_equals_transformers(tiny(), prompt, width, ours, theirs) != free


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.7), (-1, 0.4)])
def test_presence_and_frequency_count_generated_tokens_only(tiny, rig, presence, frequency):
    def values(tokens, logits):
        row = logits.log_softmax(0).index_fill(0, torch.tensor(OTHERS), -torch.inf)
        for token, count in Counter(tokens).items():
            row[token] -= presence + frequency * count
        return row

    params = {"presence_penalty": presence, "frequency_penalty": frequency, "max_tokens": 10}
    for width in 1, 4:
        outputs = rig().generate(PROMPT, beam_width=width, allowed_token_ids=FEW, **params).outputs
        expected = slow_search(tiny(), PROMPT, [width], 10, values=values)
        if width > 1:
            assert_ranked_as(outputs, expected)
        else:  # At width 1 the sum is of the model's own values.
            tokens = expected[0].token_ids
            own = own_logprobs(tiny(), PROMPT, tokens)[range(10), tokens].sum()
            assert outputs[0].token_ids == tokens
            assert outputs[0].cumulative_logprob == pytest.approx(float(own), abs=1e-3)

"""Requests of every kind, for the property tests."""

from hypothesis import strategies as st

from tests.engine.rig import processor
from tests.tiny import EOS

_STEM = list(range(30, 48))  # more than a block of the prefix cache
_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "boolean"}},
    "required": ["answer"],
    "additionalProperties": False,
}
WIDEST = 5
FEW_TOKENS = {"allowed_token_ids": [50, 60, 70]}  # Such text repeats itself, but not reliably.
CONSTRAINTS = [
    processor("catalog", entries=["Paris", "New York", "New York City", "Ulaanbaatar", "日本"]),
    processor("catalog", entries=["Paris", "New York", "New York City", "日本"], end="eos"),
    processor("catalog", entries=[[5, 6, 7, 8], [5, 9, 10, 11], [12, 13, 14, 15]], end="none"),
    processor("regex", pattern="(positively|négatif) [a-c]{2}!"),
    processor("json_schema", schema=_SCHEMA),
    processor("force_prefix", text="Quizzed"),
    processor("require", phrases=["Paris"]),
]


def contrary(input_ids, scores):
    """A plugin whose effect depends on all of each row's history."""
    scores[range(len(scores)), input_ids.sum(1) % scores.shape[1]] += 6
    return scores


PLUGINS = {"contrary": contrary}

# Prompts that share beginnings of any length.
prompts = st.builds(
    lambda shared, rest: _STEM[:shared] + rest,
    st.integers(0, len(_STEM)),
    st.lists(st.integers(3, 300), min_size=1, max_size=6),
)
_seeded = {"temperature": st.sampled_from([0.3, 1.0]), "seed": st.integers(0, 99)}
single = st.just({}) | st.fixed_dictionaries(_seeded, optional={"top_k": st.just(4)})
_samples = st.fixed_dictionaries(_seeded | {"n": st.integers(2, 3)})
beams = st.fixed_dictionaries(
    {"beam_width": st.sampled_from([2, 3, WIDEST, [2, 4], [WIDEST, 2]])},
    optional={
        "length_penalty": st.sampled_from([-1.0, 0.0, 2.0]),
        "early_stopping": st.sampled_from([True, "never"]),
        "renormalize": st.just(True),
    },
) | st.just({"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1.0})
_stochastic = st.fixed_dictionaries(
    _seeded | {"beam_width": st.sampled_from([2, WIDEST]), "stochastic_beams": st.just(True)}
)
searches = st.one_of(single, _samples, beams, _stochastic)

edits = st.sampled_from(
    [
        {},
        FEW_TOKENS,
        {"allowed_token_ids": [50, 60, 70, EOS], "min_tokens": 3, "frequency_penalty": 0.5},
        {"logits_processors": ["contrary"]},
        {"logits_processors": [processor("no_repeat_ngram", size=1)]},
        {"logit_bias": {50: 4.0}, "repetition_penalty": 1.2},
        {"stop": ["e", "PZ", "dP"], "logit_bias": {50: 5.0, 60: 5.0, 70: 5.0}},
    ]
)
# Some beams write this marker by themselves, at different steps, and the rest are made to.
THOUGHT = {"constrain_after": "P", "max_free_tokens": 2, "logit_bias": {50: 4.0}}
constraints = st.builds(
    lambda constraint, when: {"logits_processors": [constraint]} | when,
    st.sampled_from(CONSTRAINTS),
    st.sampled_from([{}, {}, THOUGHT]),
)


def requests(searches=searches, rules=edits | constraints):
    """(prompt, params) pairs."""
    sizes = st.fixed_dictionaries(
        {"max_tokens": st.sampled_from([9, 14, 6, 4])},
        optional={"logprobs": st.just(2), "cache_salt": st.just("ours")},
    )
    params = st.builds(lambda a, b, c: a | b | c, searches, rules, sizes)
    return st.tuples(prompts, params)

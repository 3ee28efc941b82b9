"""Catalogs to rank, and what must hold of any ranking."""

import math

import pytest
from hypothesis import strategies as st

from tests.tiny import make_tokenizer

COMMA, STOP = make_tokenizer().convert_tokens_to_ids([",", "."])
# Few tokens and few ids, so that entries begin one another, share an id, and share their tokens.
SEQUENCES = st.lists(st.sampled_from([40, 41, 42, COMMA]), min_size=1, max_size=4)
ENDS = ["eos", "boundary", "none"]
CLOSE = {"abs": 1e-4, "rel": 1e-4}


@st.composite
def catalogs(draw):
    sequences = draw(st.lists(SEQUENCES, min_size=3, max_size=30))
    ids = [
        draw(st.integers(0, 9)) if draw(st.booleans()) else 10 + n for n in range(len(sequences))
    ]
    return with_ids(sequences, draw(st.sampled_from([ids, None])))


def with_ids(sequences, ids=None):
    pairs = zip(ids or range(len(sequences)), sequences, strict=True)
    return [{"id": id, "token_ids": list(tokens)} for id, tokens in pairs]


def random_catalog(chance, size, aliases=False):
    sequences = [chance.choices(range(40, 46), k=chance.randint(2, 4)) for _ in range(size)]
    return with_ids(sequences, [chance.randrange(size // 3) for _ in sequences] * aliases)


def assert_honest(result, truth, mass):
    """What is called proven is the true best, and the true mass lies between the bounds."""
    proven, by_id = result.results[: result.proven], {t.entry: t for t in truth}
    assert [r.score for r in proven] == pytest.approx(
        [t.score for t in truth[: result.proven]], **CLOSE
    )
    for found in proven:
        assert found.token_ids == by_id[found.entry].token_ids
        assert found.logprob == pytest.approx(by_id[found.entry].logprob, **CLOSE)
    assert len({found.entry for found in result.results}) == len(result.results)
    assert all(found.logprob <= by_id[found.entry].logprob + 1e-4 for found in result.results)
    assert result.mass[0] <= mass * 1.0001 and mass <= result.mass[1] * 1.0001
    for found in result.results:
        assert found.probability == pytest.approx(min(1, math.exp(found.logprob) / result.mass[1]))

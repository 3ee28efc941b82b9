"""Token ids straight from a tokenizer or a data loader."""

import pytest
import torch
from transformers import AutoTokenizer

from hornbeam.engine import Engine, Options, Params, RankParams
from hornbeam.engine.errors import InvalidRequest
from tests.engine.oracles import assert_ranked_as, transformers_greedy
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import EOS, PAD

TEXTS = ["The capital of France is", "New York", "The review is positive"]
ENTRIES = [{"id": n, "token_ids": [10 + n // 4, 40 + n % 4]} for n in range(12)]
RANK = RankParams(candidates=ENTRIES, n=12)


@pytest.fixture(scope="module", params=["t5", "llama"])
def engine(tiny, request):
    with Engine(tiny(request.param), Options(cache_tokens=512)) as engine:
        yield engine


def encode(engine, side="right", **settings):
    tokenizer = AutoTokenizer.from_pretrained(engine.info.name, padding_side=side)
    return tokenizer(TEXTS, padding=True, **settings), tokenizer(TEXTS).input_ids


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", [None, "np", "pt"])
def test_the_mask_is_honoured(engine, side, kind):
    batch, prompts = encode(engine, side, return_tensors=kind)
    for ranking, prompt in zip(engine.rank_many(batch, RANK), prompts, strict=True):
        truth, _ = true_ranking(engine.info.name, prompt, ENTRIES, "none")
        assert_ranked_as(ranking.results, truth)
    row = {name: column[1] for name, column in batch.items()}
    [output] = engine.generate_sync(row, Params(max_tokens=3)).outputs
    assert output.token_ids == transformers_greedy(engine.info.name, prompts[1], 3)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_without_its_mask_is_refused(engine, side):
    batch, prompts = encode(engine, side, return_tensors="pt")
    with pytest.raises(InvalidRequest, match=r"prompts\[1\] is padded.*attention_mask"):
        engine.rank_many(batch.input_ids, RANK)
    with pytest.raises(InvalidRequest, match="is padded"):
        engine.generate_many(batch.input_ids.tolist())
    assert len(engine.rank_many(torch.tensor([prompt[:2] for prompt in prompts]), RANK)) == 3


def test_one_row_with_padding_after_its_end_is_refused(engine):
    with pytest.raises(InvalidRequest, match="padding after its end token"):
        engine.rank_sync([23, 310, EOS, PAD, PAD, PAD], RANK)


@pytest.mark.parametrize("mask", [[[1, 1]], [[1, 1], [1]], [[1, 1], [1, 2]]])
def test_a_mask_that_does_not_fit_is_refused(engine, mask):
    with pytest.raises(InvalidRequest, match="attention_mask must have"):
        engine.rank_many({"input_ids": [[5, 6], [7, 8]], "attention_mask": mask}, RANK)

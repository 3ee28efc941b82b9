"""The default type rounds no weight, whatever the hardware could do faster."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from hornbeam.engine.kernels.devices import choose_dtype
from hornbeam.engine.model.checkpoint import Checkpoint
from tests.engine.oracles import assert_ranked_as, assert_same_answer, transformers_beams
from tests.engine.rig import Rig
from tests.engine.search.rank.brute_force import true_ranking
from tests.tiny import save_model

PROMPT = list(range(40, 80))


def stored_as(folder, dtype, **saving):
    model = AutoModelForCausalLM.from_pretrained(save_model(folder), dtype=dtype)
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, **saving)
    return str(folder)


@pytest.fixture
def has_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)


@pytest.mark.parametrize(
    ("device", "stored", "card_has_bfloat16", "expected"),
    [
        ("cpu", "bfloat16", True, "float32"),
        ("cpu", "float16", True, "float32"),
        ("cpu", "float64", True, "float64"),
        ("cuda", "float32", True, "float32"),
        ("cuda", "bfloat16", True, "bfloat16"),
        ("cuda", "bfloat16", False, "float32"),
        ("cuda", "float16", True, "float16"),
    ],
)
def test_auto_is_never_narrower_than_the_checkpoint(
    has_bfloat16, monkeypatch, device, stored, card_has_bfloat16, expected
):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: card_has_bfloat16)
    device, stored = torch.device(device), getattr(torch, stored)
    assert choose_dtype("auto", device, stored) == getattr(torch, expected)
    assert choose_dtype("bfloat16", device, stored) == torch.bfloat16


@pytest.mark.parametrize("saving", [{}, {"max_shard_size": "20KB"}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_files_say_how_weights_are_stored_and_not_the_configuration(tmp_path, dtype, saving):
    config = Path(stored_as(tmp_path, dtype, **saving), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float16"}))
    assert Checkpoint.find(str(tmp_path), None).stored_dtype() == dtype


def test_a_float32_recommender_gets_the_lists_of_float32(has_bfloat16, tmp_path):
    model = save_model(tmp_path, "t5")
    entries = [{"id": n, "token_ids": [10 + n // 20, 40 + n % 20]} for n in range(400)]
    ranking = Rig(model, dtype="auto").rank(PROMPT, candidates=entries, n=50)
    truth = true_ranking(model, PROMPT, entries, "none")[0][:50]
    assert ([result.entry for result in ranking.results], ranking.proven) == (
        [best.entry for best in truth],
        50,
    )
    assert_ranked_as(ranking.results, truth)


def test_a_bfloat16_checkpoint_answers_alike_with_its_prompt_cached(has_bfloat16, tmp_path):
    model = stored_as(tmp_path, torch.bfloat16)
    rig = Rig(model, dtype="auto")
    first, again = (rig.generate(PROMPT, beam_width=4, max_tokens=8) for _ in range(2))
    assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)
    assert_same_answer(again, first)
    assert_ranked_as(again.outputs, transformers_beams(model, PROMPT, 4, 8))


@pytest.mark.parametrize("gain", [1, 100_000])
def test_t5_runs_in_float16_even_where_its_hidden_states_would_overflow(tiny, tmp_path, gain):
    shutil.copytree(tiny("t5"), tmp_path, dirs_exist_ok=True)
    network = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    first = network.encoder.block[0].layer[1].DenseReluDense.wo
    first.weight.data *= gain
    network.save_pretrained(tmp_path)
    peaks = []
    first.register_forward_hook(lambda _, __, output: peaks.append(output.abs().max()))
    prompt, answer = [20, 21, 22], [40, 41]
    loss = network(torch.tensor([prompt]), labels=torch.tensor([answer])).loss.item()
    assert (peaks[0] > torch.finfo(torch.float16).max) == (gain > 1)
    [found] = Rig(str(tmp_path), dtype="float16").rank(prompt, candidates=[answer]).results
    assert found.logprob == pytest.approx(-2 * loss, abs=0.05)

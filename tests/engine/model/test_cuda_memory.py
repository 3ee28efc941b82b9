"""A GPU's cache takes what the largest step leaves. Here the card's counters are given."""

from dataclasses import replace

import pytest
import torch

from hornbeam.engine import Options
from hornbeam.engine.errors import LoadError
from hornbeam.engine.model import memory
from hornbeam.engine.model.loading import load_model

OPTIONS = Options(device="cpu", cache_tokens=1, max_batch_tokens=100, max_beam_width=700)
TOKEN_BYTES = 1000


def room(folder, free, monkeypatch):
    model, passes = load_model(folder, OPTIONS), []
    forward = model.runner.forward

    def measured(batch, cache):
        passes.append(len(forward(batch, cache)) * TOKEN_BYTES)

    monkeypatch.setattr(model.runner, "forward", measured)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", passes.clear)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 77)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 77 + max(passes))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, 1 << 40))
    ten_rows = replace(OPTIONS, max_logits_bytes=10 * 4 * model.info.vocab_size)
    return memory._cuda_room(model.runner, model.info, ten_rows) + 12 * ten_rows.max_logits_bytes


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "t5"])
def test_the_widest_beam_is_measured_even_beyond_the_context(tiny, architecture, monkeypatch):
    assert room(tiny(architecture), 10**7, monkeypatch) == 10**7 - 2 * 700 * TOKEN_BYTES


def test_a_card_with_no_room_for_a_step_is_refused_with_the_flags_to_lower(tiny, monkeypatch):
    with pytest.raises(LoadError, match="--max-batch-tokens"):
        room(tiny(), 10**6, monkeypatch)

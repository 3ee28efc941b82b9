"""An engine beside a trainer, on a real device."""

import pytest
import torch

from hornbeam.engine import Engine, Options
from tests.engine.model.modules import load, logprobs, train, true_logprobs


@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "t5"])
def test_an_engine_follows_its_module_and_takes_weights_from_the_host(device, tiny, architecture):
    host, there = load(tiny(architecture)), load(tiny(architecture)).to(device)
    with Engine(there, Options(max_beam_width=64, max_batch_tokens=64)) as engine:
        assert engine.info.device.startswith(device)
        engine.update_weights(train(host))
        assert logprobs(engine) == pytest.approx(true_logprobs(host), abs=2e-3)
        engine.update_weights(there)
        with engine.asleep():
            there.load_state_dict(train(host, 1).state_dict())
        assert logprobs(engine) == pytest.approx(true_logprobs(host), abs=2e-3)


def test_sleep_frees_the_cards_memory_and_an_update_takes_none(cuda, tiny):
    module = load(tiny("qwen3", vocab_size=100_000)).to(cuda)
    size = sum(weight.nbytes for weight in module.parameters())
    with Engine(module, Options(cache_tokens=4096)) as engine:
        awake, random = torch.cuda.memory_allocated(), torch.cuda.get_rng_state()
        engine.update_weights(module)
        assert torch.cuda.memory_allocated() == awake
        with engine.asleep():
            assert awake - torch.cuda.memory_allocated() > size
        assert torch.equal(torch.cuda.get_rng_state(), random)

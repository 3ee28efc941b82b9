"""What a step sends to the device, with the GPU's own kernels in Triton's interpreter."""

from collections import Counter

import numpy as np
import pytest

pytest.importorskip("triton", reason="Triton runs on Linux only")

from torch.utils._pytree import tree_map_only
from triton.runtime.interpreter import InterpretedFunction

from hornbeam.engine.kernels import devices
from hornbeam.engine.model import graphs, loading
from tests.engine.rig import Rig, processor
from tests.second_device.backend import NAME, DeviceTensor

pytestmark = [pytest.mark.second_device, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

VOCAB = 4099  # An odd size leaves most rows of logits unaligned.
OPTIONS = {"device": NAME, "dtype": "float32", "cache_tokens": 256, "enable_prefix_cache": False}
OPTIONS |= {"max_batch_tokens": 32, "max_beam_width": 32, "draft_tokens": 0}
IDS = np.indices([3, 3, 3]).reshape(3, -1).T + 40
CATALOG = {"logits_processors": [processor("catalog", entries=IDS.tolist(), end="none")]}
FREE = {"max_tokens": 3, "ignore_eos": True}


@pytest.fixture
def rig(backend, tiny, monkeypatch):
    def launch(kernel, *args, run=InterpretedFunction.run, **options):
        backend.counts["launches"] += 1
        args = tree_map_only(DeviceTensor, lambda tensor: tensor.host, args)
        if kernel.__name__ == "_score_rows":  # Triton would compile it again.
            backend.counts["unaligned"] += args[0].data_ptr() % 16
        return run(kernel, *args, **options)

    def capture(run):
        def replay():
            before = backend.counts["launches"]
            output = run()
            backend.counts["launches"] = before + 1
            return output

        return replay

    monkeypatch.setattr(InterpretedFunction, "run", launch)
    monkeypatch.setattr(graphs, "_recorder", lambda device: capture)
    monkeypatch.setattr(devices, "multiprocessors", lambda device: 2)
    monkeypatch.setattr("tests.engine.rig._model", loading.load_model)
    # test_triton_engine.py runs these checks, which are slow in the interpreter.
    monkeypatch.setattr(loading, "check_kernels", lambda *_: None)
    monkeypatch.setattr(devices, "check_select", lambda *_: None)
    tiny_layer = {"num_hidden_layers": 1, "num_key_value_heads": 1}
    return Rig(tiny("llama", vocab_size=VOCAB, **tiny_layer), **OPTIONS)


def test_a_beam_step_is_two_uploads_few_launches_and_one_wait(rig, backend):
    def count_beam_step(requests):
        for at, params in enumerate(requests):
            rig.add([5 + at], beam_width=3, **params)
        rig.step()
        backend.counts.clear()
        rig.step()  # It commits one pass of beams, and launches the next.
        counts = Counter(backend.counts)
        rig.run()
        assert (counts["waits"], counts["downloads"], counts["unaligned"]) == (1, 1, 0)
        return counts

    one, four = count_beam_step([CATALOG]), count_beam_step([CATALOG] * 4)
    mixed = count_beam_step([CATALOG, FREE])
    assert one["uploads"] == four["uploads"] == mixed["uploads"] == 2
    assert one["launches"] == four["launches"] <= mixed["launches"] <= 1 + 10  # with the graph
    # A further beam's legal tokens go as a list. As a mask alone they would take VOCAB / 8 bytes.
    assert (four["bytes of uploads"] - one["bytes of uploads"]) / 9 < VOCAB / 8 / 2
    assert four["bytes of downloads"] < 12 * 32  # a few keys for each beam

    sparse = count_beam_step([CATALOG | {"renormalize": True}])
    assert sparse["uploads"] == 3  # with the head's columns
    assert sparse["launches"] <= one["launches"]
    edited = count_beam_step([CATALOG, FREE | {"repetition_penalty": 1.2, "logprobs": 1}])
    assert edited["launches"] > mixed["launches"]

import pytest
import torch

from hornbeam.engine.model.loading import load_model
from tests.engine.rig import Rig

NEEDS_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device"),
]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    """The runs on a CPU keep these tests in working order where there is no GPU."""
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NEEDS_GPU)])
def cuda(request):
    return request.param


@pytest.fixture
def start(tiny, monkeypatch):
    """`start(device, architecture, **options)` loads an engine as a server does, graphs and all."""
    monkeypatch.setattr("tests.engine.rig._model", load_model)

    def start(device, architecture="qwen3", config=(), **options):
        defaults = {"device": device, "dtype": "float32", "max_beam_width": 256}
        return Rig(
            tiny(architecture, **dict(config)), **defaults | {"max_batch_tokens": 256} | options
        )

    return start

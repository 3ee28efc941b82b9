import pytest
import torch

from hornbeam.engine.kernels import devices
from hornbeam.engine.model import loading
from tests.engine.rig import Rig
from tests.second_device import backend as second


@pytest.fixture(scope="session")
def library():
    return second.register()


@pytest.fixture
def backend(library, monkeypatch):
    """Lets `device="second"` through, with passes that overlap as they do on a busy GPU."""

    def choose_device(name):
        return torch.device(name, 0) if name == second.NAME else devices.choose_device(name)

    monkeypatch.setattr(loading, "choose_device", choose_device)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 28, 1 << 28))
    monkeypatch.setattr(
        devices, "_GPU_LIMITS", devices.BatchLimits(8192, cheap_tokens=1, passes_ahead=2)
    )
    second.backend.is_lost = False
    return second.backend


@pytest.fixture
def options():
    """The CPU's kernels cannot read this device's memory, so those in plain torch run."""
    return {"device": second.NAME, "dtype": "float64", "enable_beam_search_kernel": False}


@pytest.fixture
def start(backend, tiny, options):
    """`start(architecture, **options)` is a fresh engine on the second device."""
    return lambda architecture="llama", **more: Rig(tiny(architecture), **options | more)

import gc
import os
from functools import cache
from importlib import import_module

import pytest
from hypothesis import HealthCheck, settings

from hornbeam.engine import Options

# xdist's workers already fill the cores. torch and numba read these when they are first imported,
# here and in every process that a test starts.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", NUMBA_NUM_THREADS="1")
# Triton reads this once, when it is imported, and transformers imports it.
os.environ["TRITON_INTERPRET"] = "0" if import_module("torch").cuda.is_available() else "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--no-beam-search-kernel",
        action="store_true",
        help="choose candidates in plain torch, in every engine and server that the tests start",
    )


def pytest_configure(config):
    if config.getoption("--no-beam-search-kernel"):
        os.environ["HORNBEAM_ENABLE_BEAM_SEARCH_KERNEL"] = "false"
        Options.__init__.__kwdefaults__["enable_beam_search_kernel"] = False


def pytest_unconfigure():
    gc.unfreeze()  # Triton reports frozen objects as leaks. See `quick_collections`.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("hub") or item.get_closest_marker("triton"):
            item.add_marker("slow")
    # A second device changes torch for good, so its tests run only alone: `-m second_device`.
    if config.option.markexpr != "second_device":
        items[:] = [item for item in items if not item.get_closest_marker("second_device")]


def pytest_generate_tests(metafunc):
    """A test that takes `kernel` runs with the beam-search kernel and without it."""
    if "kernel" in metafunc.fixturenames:
        ways = [False] if metafunc.config.getoption("--no-beam-search-kernel") else [True, False]
        metafunc.parametrize("kernel", ways, ids=lambda on: "kernel" if on else "torch")


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Loading a model collects garbage, which would walk torch's and numba's objects each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def serve_only(tmp_path_factory):
    """The variables under which `python` and `hornbeam` have only what `make serve` installs."""
    from tests.serve_only import make_environment

    commands = make_environment(tmp_path_factory.mktemp("serve-only"))
    return {"PATH": f"{commands}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, **config)` is the folder of a tiny checkpoint. Leave it as it is."""
    from tests.tiny import save_model  # Imports torch, which has to come after the thread limits.

    @cache
    def save(architecture, **config):
        return save_model(tmp_path_factory.mktemp(architecture), architecture, **config)

    return lambda architecture="llama", **config: save(architecture, **config)

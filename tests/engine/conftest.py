from functools import partial
from unittest.mock import patch

import pytest

from tests.engine.rig import Rig
from tests.tiny import TERSE

pytest.register_assert_rewrite("tests.engine.oracles")


@pytest.fixture(scope="session")
def rig(tiny):
    """`rig(**options)` is a fresh engine on the tiny Llama, in float64."""
    return partial(Rig, tiny())


@pytest.fixture(scope="session")
def terse(tiny):
    """A tiny Llama whose outputs often end by themselves."""
    return tiny("llama", **TERSE["llama"])


@pytest.fixture(scope="session", autouse=True)
def tiny_work_goes_to_all_threads():
    """Otherwise no test model would be large enough for a second one."""
    with patch("hornbeam.engine.kernels.cpu.threads.LEAST_WORK", 1):
        yield

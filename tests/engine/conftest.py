from functools import partial

import pytest

from tests.engine.rig import Rig


@pytest.fixture(scope="session")
def rig(tiny):
    """`rig(**options)` is a fresh engine on the tiny Llama, in float64."""
    return partial(Rig, tiny())

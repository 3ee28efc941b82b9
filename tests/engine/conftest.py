from functools import partial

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

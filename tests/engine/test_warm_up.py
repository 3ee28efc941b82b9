import sys

from numba.core.dispatcher import Dispatcher

from tests.engine.rig import Rig
from tests.engine.strategies import CONSTRAINTS
from tests.engine.test_invariants import MIXED


def test_no_request_waits_for_the_step_to_compile(tiny):
    """Each compiled function has the one signature that it got as the engine loaded."""
    edited = {"logit_bias": {50: 1.0}, "repetition_penalty": 1.1, "max_tokens": 4, "trace": True}
    batch = [*MIXED, ([9], edited), ([9], {"beam_width": 4, "max_tokens": 99, "ignore_eos": True})]
    batch += [([9], {"beam_width": 2, "logits_processors": [each]}) for each in CONSTRAINTS]
    engines = [Rig(tiny(name), cache_tokens=60, speculate="lookup") for name in ("llama", "t5")]
    functions = {
        value
        for name, module in list(sys.modules.items())
        if name.startswith("hornbeam.engine.") and ".kernels." not in name
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper")
    }
    assert functions
    for engine in engines:
        assert any(result.warning for result in engine.generate_all(batch))
    assert [f.__name__ for f in functions if len(f.signatures) != 1] == []

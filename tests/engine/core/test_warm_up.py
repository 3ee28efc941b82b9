import sys

from numba.core.dispatcher import Dispatcher

from tests.engine.rig import Rig
from tests.engine.strategies import CONSTRAINTS
from tests.engine.test_invariants import MIXED

STEP = ("cache.", "drafts.", "pack", "rank.", "search.")


def signatures():
    """How often each of the step's compiled functions has been compiled."""
    return {
        f"{value.__module__}.{value.__name__}": len(value.signatures)
        for name, module in list(sys.modules.items())
        if name.removeprefix("hornbeam.engine.").startswith(STEP)
        for value in vars(module).values()
        if isinstance(value, Dispatcher) and not value.targetoptions.get("no_cpython_wrapper")
    }


def test_the_engines_thread_never_waits_for_the_compiler(tiny):
    edited = {"logit_bias": {50: 1.0}, "repetition_penalty": 1.1, "max_tokens": 4, "trace": True}
    batch = [*MIXED, ([9], edited), ([9], {"beam_width": 4, "max_tokens": 99, "ignore_eos": True})]
    batch += [([9], {"beam_width": 2, "logits_processors": [each]}) for each in CONSTRAINTS]
    for architecture in "llama", "t5":
        rig = Rig(tiny(architecture), cache_tokens=60, speculate="lookup")
        ranked = rig.add_rank([9], candidates=["a", "b c"], end="boundary")
        assert set(signatures().values()) == {1}
        assert any(result.warning for result in rig.generate_all(batch))
        assert ranked().proven == 2
        assert set(signatures().values()) == {1}

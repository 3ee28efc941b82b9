import math

import pytest
import torch

from hornbeam.engine import HornbeamError
from hornbeam.engine.errors import NoLegalOutput, Unavailable
from tests.engine.oracles import assert_same_answer

PROMPT = list(range(100, 120))
PARAMS = {"beam_width": 3, "max_tokens": 6}


def fail_one_step(rig, monkeypatch, method, error):
    def failing(*_):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(rig.core.model, method, failing)
        return dict(rig.step())


@pytest.mark.parametrize("method", ["forward", "project"])
@pytest.mark.parametrize(
    ("error", "kind"),
    [(torch.OutOfMemoryError(), Unavailable), (RuntimeError("a secret"), HornbeamError)],
)
def test_a_failed_pass_fails_its_requests_and_no_later_one(rig, monkeypatch, method, error, kind):
    expected, rig = rig().generate(PROMPT, **PARAMS), rig()
    generating = rig.add([9, 8, 7], **PARAMS)
    rig.step(2)
    new = rig.add(PROMPT, **PARAMS)
    updates = fail_one_step(rig, monkeypatch, method, error)
    assert [type(updates[request]) for request in (generating, new)] == [kind, kind]
    assert "secret" not in updates[new].message
    assert rig.core.scheduler.idle
    # The prompt was offered to the prefix cache before the pass that should have computed it.
    assert_same_answer(rig.generate(PROMPT, **PARAMS), expected)


def test_a_request_that_sat_out_a_failed_pass_goes_on(rig, monkeypatch):
    wide = {"beam_width": 8, "max_tokens": 6}
    expected, rig = rig().generate(PROMPT, **wide), rig(max_batch_tokens=8)
    requests = [rig.add(PROMPT, **wide) for _ in range(2)]
    while not all(request.search.length > 1 for request in requests):
        rig.step()
    (failed,) = fail_one_step(rig, monkeypatch, "forward", RuntimeError())
    rig.run()
    requests.remove(failed)
    assert_same_answer(rig.result(requests[0]), expected)


@pytest.mark.parametrize("params", [{}, {"temperature": 1.0}, PARAMS, PARAMS | {"top_k": 3}])
def test_a_model_that_overflows_gives_an_error_and_no_output(rig, monkeypatch, params):
    rig = rig()
    project = rig.core.model.project
    monkeypatch.setattr(rig.core.model, "project", lambda *given: project(*given).fill_(math.nan))
    with pytest.raises(NoLegalOutput, match="--dtype float32"):
        rig.generate(PROMPT, **params)

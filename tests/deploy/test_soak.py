import signal

import pytest

from tests.soak import KINDS, soak

pytestmark = pytest.mark.slow


def test_answers_under_mixed_load_equal_solo_runs_and_no_slot_leaks(tmp_path):
    report = soak(tmp_path, requests=250, restarts=[signal.SIGKILL])
    # The run proves something only if the load did strain the server.
    assert set(report.kinds) == set(KINDS)
    assert all(report.strain.values()), report.strain

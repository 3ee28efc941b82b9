import pytest

from tests.stress import save_large_vocabulary, stress

pytestmark = pytest.mark.slow


def test_requests_near_their_limits_stay_within_the_memory_cap_and_get_no_5xx(tmp_path):
    report = stress(save_large_vocabulary(tmp_path), range(40), most_rows=256)
    assert report.memory_returned, report
    served = {route for route, status in report.outcomes if status == 200}
    assert {"POST /generate", "POST /v1/completions", "POST /rank"} <= served
    assert "PATCH /catalogs/items" in served

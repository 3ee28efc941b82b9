import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_a_killed_server_loses_no_answered_change_and_shows_none_in_part():
    command = [sys.executable, "-m", "tests.kills", "--kills", "8"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    assert "8 kills lost nothing" in printed and "answered changes" in printed

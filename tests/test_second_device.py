import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_tests_on_a_second_device_pass_in_a_process_of_their_own():
    folder = Path(__file__).with_name("second_device")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "second_device", folder]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

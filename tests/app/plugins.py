"""Plugins with which a test makes a server's engine fail, or wait for it."""

import time
from pathlib import Path


def fail_at(input_ids, scores, length: int = 0):
    if input_ids.shape[1] >= length:
        raise RuntimeError("failing as asked")
    return scores


def slow(input_ids, scores):
    time.sleep(0.02)
    return scores


def hold(input_ids, scores, until: str):
    """Keeps the step from ending until a file exists."""
    Path(until + ".held").touch()
    while not Path(until).exists():
        time.sleep(0.01)
    return scores

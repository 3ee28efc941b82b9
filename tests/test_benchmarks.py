import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.method import Load, Run, Timing


def test_a_section_runs_against_a_real_server(tiny, tmp_path):
    results = tmp_path / "results.json"
    command = [sys.executable, "-m", "benchmarks", "prefix", "--model", tiny(), "--json", results]
    printed = subprocess.check_output(
        [*command, "--rounds=1", "--shrink=8"], cwd=Path(__file__).parents[1], text=True
    )
    [table] = json.loads(results.read_text())["sections"]["prefix"]
    [row] = table["rows"]
    assert row["Times sooner"] == pytest.approx(row["First time, ms"] / row["Repeated, ms"])
    assert f"| {' | '.join(row)} |" in printed


def test_a_race_drops_its_warm_up_and_never_repeats_a_slow_peer(monkeypatch):
    monkeypatch.setattr("benchmarks.method._PAUSE", 0)
    entrants = {"quick": Timing, "slow": lambda seconds: Timing(seconds, is_final=True)}
    timings = Run("model", rounds=3).race(iter([100, 1, 9, 2]).__next__, entrants)
    assert (timings["quick"].seconds, timings["slow"].seconds) == (2, 100)


@pytest.mark.parametrize("beams", [[[1, 2]], [[1, 2], [3]]])
def test_a_time_does_not_count_unless_every_beam_is_whole(beams):
    with pytest.raises(RuntimeError, match="beams of 2 tokens"):
        Load([[0]], width=2, tokens=2).check(beams)

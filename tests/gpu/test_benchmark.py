import json
import re

import pytest

from benchmarks import gpu

pytestmark = pytest.mark.slow

WORKLOADS = ["1 x 20 x 8 x 3", "3 x 30 x 4 x 4 as /rank", "1 x 20, exact top 4 of 2 tokens"]


@pytest.fixture
def run(device, tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.models.ROOT", tmp_path)
    return lambda *flags: gpu.main(["--device", device, "--tiny", "--rounds", "1", *flags])


def printed_rows(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if re.match(r"\| \d", line)]
    return [line.strip("| ").split(" | ") for line in lines]


def test_the_benchmark_prints_every_workload_and_writes_a_profile(run, tmp_path, capsys):
    run("--profile", str(trace := tmp_path / "trace.json"))
    rows = printed_rows(capsys)
    assert [row[0] for row in rows] == [*WORKLOADS, WORKLOADS[0]]
    assert all(float(cell.replace(",", "")) > 0 for row in rows for cell in row[1:])
    assert any(
        event["name"].endswith("step") for event in json.loads(trace.read_text())["traceEvents"]
    )


def test_a_failure_in_transformers_loses_none_of_hornbeams_figures(run, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "transformers_ms", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run()
    assert [row[0] for row in printed_rows(capsys)] == WORKLOADS

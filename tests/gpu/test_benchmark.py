import json
import subprocess
import sys
from pathlib import Path

from benchmarks import gpu


def test_the_benchmark_prints_every_workload_and_writes_a_profile(device, tmp_path, capsys):
    trace = tmp_path / "trace.json"
    gpu.main(["--device", device, "--tiny", "--rounds", "1", "--profile", str(trace)])
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]
    assert [row[0] for row in rows] == ["1 x 20 x 8 x 3", "3 x 30 x 2 x 2"]
    assert all(float(row[1]) > 0 and float(row[4]) > 0 for row in rows)
    assert any(
        event["name"].endswith("step") for event in json.loads(trace.read_text())["traceEvents"]
    )


def test_the_benchmark_and_the_engine_import_on_a_bare_host():
    absent = ("fastapi", "starlette", "uvicorn", "pydantic", "llguidance", "cachetools", "pyarrow")
    script = f"import sys; sys.modules |= dict.fromkeys({absent}); import benchmarks.gpu"
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

"""A GPU host has torch, transformers and numba, but none of the packages that the server needs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
ABSENT = [
    "pydantic",
    "pydantic_core",
    "llguidance",
    "cachetools",
    "fastapi",
    "starlette",
    "uvicorn",
]


def run_without(packages, folder, *command):
    (folder / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({packages})"
    )
    # Some of the pytest plugins here need the absent packages, and would not be there either.
    env = {"PYTHONPATH": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_gpu_tests_are_collected(tmp_path):
    python = f"GPU_PYTHON={sys.executable}"
    printed = run_without(ABSENT, tmp_path, "make", "test-gpu", python, "ARGS=--collect-only -q")
    for name in "test_invariants", "test_benchmark", "test_triton", "test_triton_engine":
        assert f"/{name}.py::" in printed


def test_the_benchmark_and_the_engine_import(tmp_path):
    script = "import benchmarks.gpu as gpu; print(gpu.Engine.__name__)"
    assert run_without([*ABSENT, "pyarrow"], tmp_path, sys.executable, "-c", script) == "Engine\n"

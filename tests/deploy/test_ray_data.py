"""examples/ray_data.py on a local Ray cluster. `make test-ray`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.app.commands import hornbeam
from tests.app.packing.layouts import COUNT, FORMAT_1
from tests.deploy.local_ray import local_ray

pytest.importorskip("ray.data")

EXAMPLE = Path(__file__).parents[2] / "examples/ray_data.py"


def test_two_workers_give_what_a_batch_does(tmp_path):
    random, folder = np.random.default_rng(0), FORMAT_1 / "folder"
    source, rows = tmp_path / "bought.parquet", 3000
    columns = {
        "user": random.integers(600, size=rows),
        "item": random.integers(COUNT + 2, size=rows),
    }
    bought = pd.DataFrame(columns | {"time": random.permutation(rows)})
    bought.loc[rows] = 600, 99, 0  # a customer with no known item
    bought.to_parquet(source)
    command = [
        sys.executable,
        EXAMPLE,
        folder,
        source,
        tmp_path / "top",
        "--n",
        "3",
        "--workers",
        "2",
    ]
    env = os.environ | local_ray(tmp_path) | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 4}'}
    subprocess.run(command, env=env, check=True, timeout=500)

    flags = "--n", 3, "--exclude-history", "--skip-unknown"
    assert hornbeam("batch", folder, source, tmp_path / "top.parquet", *flags).status == 0
    found, expected = (
        pd.read_parquet(tmp_path / name).sort_values(["id", "rank"], ignore_index=True)
        for name in ("top", "top.parquet")
    )
    assert set(found["id"]) == set(bought["user"])
    assert found["error"].notna().any()
    pd.testing.assert_frame_equal(found, expected[found.columns], atol=1e-4)

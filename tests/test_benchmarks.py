import json
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from benchmarks.method import Load, Run, Timing
from benchmarks.models import save_random_model
from benchmarks.peers import floor
from benchmarks.sections import exact, host, recommenders, rules, training

pytestmark = pytest.mark.slow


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


def test_the_floor_counts_an_encoder_decoders_multiplies(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.models.ROOT", tmp_path)
    products = []

    def multiplier(weights):
        return lambda rows: products.append(rows * sum(map(torch.numel, weights)))

    monkeypatch.setattr(floor, "_multiplier", multiplier)
    search = floor.load(save_random_model("tiger", recommenders.MODELS["tiger"]), "float32")
    search(Load([[5] * 80] * 3, width=20, tokens=4, batch_size=2))
    square, feed_forward = 128 * 384, 2 * 128 * 1024
    source = 4 * (4 * square + feed_forward) + 4 * 2 * square
    target = 4 * (6 * square + feed_forward) + 128 * 1028
    assert sum(products) == 3 * (80 * source + (1 + 3 * 20) * target)


def test_the_hosts_clock_leaves_out_nested_device_calls_once(monkeypatch):
    monkeypatch.setattr(host.time, "thread_time", count().__next__)
    monkeypatch.setattr(host.time, "clock_gettime", lambda clock: 0)
    clock = host.HostClock()
    inner = clock.excluding(lambda: None)
    clock.excluding(inner)()  # from tick 0 to tick 3
    inner()
    assert clock.read() == -4


def test_the_host_section_hooks_all_of_the_devices_work(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.models.ROOT", tmp_path)
    monkeypatch.setattr("benchmarks.method._PAUSE", 0)
    hooked, excluding = [], host.HostClock.excluding

    def recording(clock, function):
        def call(*args, **kwargs):
            hooked.append(function)
            return function(*args, **kwargs)

        return excluding(clock, call)

    monkeypatch.setattr(host.HostClock, "excluding", recording)
    [table] = host.host(Run("unused", rounds=1, shrink=64, only=["1x1000x256x3"]))
    assert [row["Workload"] for row in table.rows] == ["1 x 15 x 4 x 3"]
    assert len(set(hooked)) == 3  # the forward pass, the head and the selection kernel


@pytest.fixture
def purchases(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.purchases.ROOT", tmp_path)
    monkeypatch.setattr("benchmarks.method._PAUSE", 0)
    index = {item: [f"<a_{item % 30}>", f"<b_{item // 30}>"] for item in range(600)}
    histories = {customer: list(range(customer, 600, 100)) for customer in range(100)}
    files = [tmp_path / "index.json", tmp_path / "inter.json"]
    for file, content in zip(files, [index, histories], strict=True):
        file.write_text(json.dumps(content))
    return files


def test_the_exact_section_finds_every_ranking_exact(purchases):
    table, _ = exact.exact(Run("unused", rounds=1, peers=[], shrink=100, purchases=purchases))
    ranking = table.rows[0]
    assert ranking["Exact lists, %"] == ranking["Proven lists, %"] == 100
    assert 1 < ranking["The least rows"] <= ranking["Rows"] <= 1 + 30


def test_the_rules_section_finds_every_capped_list_exact(tiny, purchases, monkeypatch):
    monkeypatch.setattr("benchmarks.purchases.QWEN_VOCABULARY", 1000)
    softmax, caps, baseline = rules.rules(Run(tiny(), rounds=1, shrink=25, purchases=purchases))
    assert [row["Proven, %"] for row in softmax.rows] == [100] * 3
    assert [row["Exact lists, %"] for row in caps.rows] == [100] * len(caps.rows)
    assert all(1 < row["The least rows"] <= row["Rows"] for row in caps.rows)
    assert len(baseline.rows) == 1


def test_the_training_section_proves_its_lists_and_times_every_way(tiny, purchases, monkeypatch):
    monkeypatch.setattr("benchmarks.purchases.QWEN_VOCABULARY", 1000)
    run = Run(tiny(), rounds=1, shrink=50, purchases=purchases)
    validation, rollouts, updates = training.training(run)
    assert [row["Proven, %"] for row in validation.rows] == [100] * 3  # The trie has 31 rows.
    assert all({"Distinct, ms", "Independent, ms"} < row.keys() for row in rollouts.rows)
    for row in updates.rows:
        assert row["Update, in copies"] == pytest.approx(row["Update, ms"] / row["Copy, ms"])

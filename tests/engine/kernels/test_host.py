import psutil
import pytest

from hornbeam.engine.kernels import host

V2 = "0::/slice/service\n"
V1 = "5:pids:/other\n4:memory:/slice/service\n3:cpu,cpuacct:/slice/service\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """`machine(listing, files)` is the root of a system that lets this process run on 8 cores."""
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(8)))

    def write(listing, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": listing}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return write


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        (V2, {"slice/service/cpu.max": "max 100000"}, 8),
        (V2, {"slice/service/cpu.max": "1600000 100000"}, 8),
        (V2, {"slice/service/cpu.max": "350000 100000"}, 3),
        (V2, {"slice/service/cpu.max": "50000 100000"}, 1),
        (V2, {"slice/service/cpu.max": "400000 100000", "slice/cpu.max": "200000 100000"}, 2),
        (V2, {"slice/neighbour/cpu.max": "100000 100000"}, 8),
        ("0::/\n", {"cpu.max": "200000 100000"}, 2),
        (V1, quota("cpu/slice/service", "-1") | quota("cpu/other", "100000"), 8),
        (V1, quota("cpu/slice/service", "300000"), 3),
        (V1, quota("cpu", "200000"), 2),  # a container that sees only its own cgroup
    ],
)
def test_the_tightest_of_the_affinity_and_the_cgroups_decides(machine, listing, files, cores):
    assert host.usable_cores(machine(listing, files)) == cores


def test_a_system_without_cgroups_has_its_affinity(machine, tmp_path):
    assert host.usable_cores(tmp_path) == 8


@pytest.mark.parametrize(
    ("listing", "name"),
    [(V2, "slice/memory.max"), (V1, "memory/slice/service/memory.limit_in_bytes")],
)
def test_free_memory_is_what_the_limit_leaves(machine, listing, name):
    limit = psutil.Process().memory_info().rss + (64 << 20)
    free = host.free_memory(machine(listing, {name: str(limit)}))
    assert free == pytest.approx(64 << 20, abs=16 << 20)

"""The memory and cores that this process may use, within its container's cgroup limits."""

import ctypes
import math
import platform
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def free_memory(cgroup: Path = CGROUP) -> int:
    free: int = psutil.virtual_memory().available
    limits = _numbers(cgroup, "memory.max", "memory/memory.limit_in_bytes")
    # The cgroup's own count of use includes the page cache, which the kernel gives back.
    return min([free, *(limit - psutil.Process().memory_info().rss for limit in limits)])


def cpu_quota(cgroup: Path = CGROUP) -> int | None:
    """How many cores can be kept busy without being throttled, if that is limited."""
    match _numbers(cgroup, "cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period]:
            return max(1, math.floor(quota / period))
    return None


def give_back_memory() -> None:
    """Returns freed heap memory to the operating system.

    glibc keeps what is freed, and loading a model or a catalog frees about its own size.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """Returns the numbers in these cgroup files. "max" and -1 mean no limit, and are skipped."""
    files = [cgroup / name for name in names if (cgroup / name).exists()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]

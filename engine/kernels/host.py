"""The memory and cores that this process may use, under its affinity and its cgroups' limits."""

import ctypes
import os
import platform
from pathlib import Path

import psutil

_ROOT = Path("/")
_M_ARENA_MAX = -8  # from malloc.h


def free_memory(root: Path = _ROOT) -> int:
    free: int = psutil.virtual_memory().available
    folders = _cgroups(root, "memory")
    limits = [n for f in folders for n in _numbers(f, "memory.max", "memory.limit_in_bytes")]
    # The cgroup's own count of use includes the page cache, which the kernel gives back.
    return min([free, *(limit - psutil.Process().memory_info().rss for limit in limits)])


def allowed_cores() -> int:
    """Returns how many cores this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def usable_cores(root: Path = _ROOT) -> int:
    """Returns how many of those it can keep busy without being throttled."""
    cores = allowed_cores()
    for folder in _cgroups(root, "cpu"):
        match _numbers(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, max(1, quota // period))
    return cores


def give_back_memory() -> None:
    """Returns freed heap memory to the operating system.

    glibc keeps what is freed, and loading a model or a catalog frees about its own size.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def limit_heaps() -> None:
    """Keeps freed memory where `give_back_memory` reaches it. Call it before threads start.

    glibc makes up to eight heaps for each core, and all but the first keep up to 64 MiB at their
    ends for good. With fewer than one for each core, the tokenizer's threads wait for each other.
    """
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Its own has a heap per thread.
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(2, usable_cores()))


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Returns the folders of this process's cgroup and of those above it, whose limits all hold.

    A container may have its own cgroup mounted at the top. The other folders are then missing.
    """
    listing, folders = root / "proc/self/cgroup", list[Path]()
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)  # Version 2 names no controllers.
        if not controllers or controller in controllers.split(","):
            top, own = root / "sys/fs/cgroup" / (controllers and controller), Path(path.lstrip("/"))
            folders += [top / each for each in (own, *own.parents)]
    return folders


def _numbers(cgroup: Path, *names: str) -> list[int]:
    """Returns the numbers in these cgroup files. "max" and -1 mean no limit, and are skipped."""
    files = [cgroup / name for name in names if (cgroup / name).exists()]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]

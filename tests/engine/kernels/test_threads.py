import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import psutil
import pytest
import torch

from hornbeam.engine import Engine, Options, Params
from hornbeam.engine.errors import LoadError
from hornbeam.engine.jit.decorators import jit_helper
from hornbeam.engine.kernels.cpu import threads
from hornbeam.engine.kernels.cpu.threads import on_threads
from tests.engine.model.modules import load
from tests.server import wait_for


@pytest.fixture
def cores(monkeypatch):
    """torch counts 16 cores. The process may run on 8, and its quota is worth 4."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(numba.config, "NUMBA_NUM_THREADS", 16)
    monkeypatch.setattr(threads, "allowed_cores", lambda: 8)
    monkeypatch.setattr(threads, "usable_cores", lambda: 4)


def test_the_default_keeps_to_the_quota_and_a_flag_to_the_affinity(cores):
    assert list(map(threads.choose_threads, [None, 1, 8])) == [4, 1, 8]
    with pytest.raises(LoadError, match="--threads must be at most 8"):
        threads.choose_threads(9)


def test_the_flag_sets_torch_and_the_kernels_but_not_the_caller(tiny):
    seen, before = set(), torch.get_num_threads()

    def look(input_ids, scores):
        seen.add((torch.get_num_threads(), numba.get_num_threads(), threads.thread_count()))
        return scores

    with Engine(tiny(), Options(threads=1, cache_tokens=64, plugins={"look": look})) as engine:
        engine.generate_sync([5, 6], Params(max_tokens=2, logits_processors=["look"]))
    assert (seen, torch.get_num_threads()) == ({(1, 1, 1)}, before)
    with ThreadPoolExecutor() as new:
        assert new.submit(torch.get_num_threads).result() == before


@pytest.mark.skipif(sys.platform != "linux", reason="It counts the threads of GNU's OpenMP.")
def test_an_idle_engine_beside_a_trainer_ends_its_team_and_starts_it_again(tiny):
    count, seen = threads.choose_threads(None), []
    if count == 1:
        pytest.skip("A team of one has no helpers. `make test-checked` has two threads.")

    def look(input_ids, scores):
        seen.append((torch.get_num_threads(), psutil.Process().num_threads()))
        return scores

    with Engine(load(tiny()), Options(device="cpu", plugins={"look": look})) as engine:
        for _ in range(2):
            engine.generate_sync([5] * 99, Params(max_tokens=1, logits_processors=["look"]))
            wait_for(lambda: psutil.Process().num_threads() <= seen[-1][1] - (count - 1))
    assert [own for own, _ in seen] == [count] * 2


def test_each_thread_gets_a_least_share_of_work(monkeypatch):
    monkeypatch.setattr(threads, "LEAST_WORK", 100)
    assert [threads.threads_for(work, 8) for work in (0, 199, 300, 10_000)] == [1, 1, 3, 8]


@jit_helper
def _count(thread, counts, failing):
    if thread == failing:
        raise ValueError("a thread failed")
    counts[thread] += 1


@numba.njit
def _count_all(counts, failing):
    on_threads(_count, len(counts), (counts, failing))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_each_number_runs_once_and_an_error_reaches_the_caller(count):
    threads.thread_count()
    _count_all(counts := np.zeros(count), -1)
    assert counts.tolist() == [1] * count
    with pytest.raises(ValueError, match="a thread failed"):
        _count_all(counts, count - 1)

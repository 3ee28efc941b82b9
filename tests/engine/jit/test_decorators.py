import importlib
import runpy
import sys

import numba
import numpy as np
import pytest

from hornbeam.engine.jit import decorators
from hornbeam.engine.kernels.cpu.simd import store
from hornbeam.engine.kernels.cpu.threads import thread_count

checked_run = pytest.mark.skipif(not numba.config.BOUNDSCHECK, reason="`make test-checked` runs it")


def test_cached_code_is_compiled_again_when_a_file_that_it_imports_changes(tmp_path, monkeypatch):
    imports = "from hornbeam.engine.jit.decorators import compiled, jit_helper\n"
    package = tmp_path / "sample"
    package.mkdir()
    (package / "top.py").write_text(
        f"{imports}from . import middle\n@compiled\ndef answer():\n    return middle.helper()"
    )
    (package / "middle.py").write_text(
        f"{imports}from .bottom import VALUE\n@jit_helper\ndef helper():\n    return VALUE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for value, comes_from_disk in (1, False), (1, True), (2, False):
        (package / "bottom.py").write_text(f"VALUE = {value}")
        decorators._imports.cache_clear()
        decorators._source.cache_clear()
        for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
            monkeypatch.delitem(sys.modules, name)
        answer = importlib.import_module("sample.top").answer
        assert (answer(), bool(answer.stats.cache_hits)) == (value, comes_from_disk)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_cache_file_that_is_empty_or_cut_short_is_written_again(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    source = tmp_path / "sample.py"
    source.write_text("def double(x):\n    return 2 * x")

    def start():
        double = decorators.compiled(runpy.run_path(str(source), run_name=__name__)["double"])
        assert double(21) == 42
        return "loaded" if double.stats.cache_hits else "compiled"

    start()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    for size in 0, 5, file.stat().st_size // 2, -1:
        file.write_bytes(file.read_bytes()[:size])
        assert [start(), start()] == ["compiled", "loaded"]


@checked_run
def test_the_checked_run_has_two_threads():
    assert thread_count() == 2


@checked_run
def test_the_checked_run_catches_a_vector_that_leaves_its_row():
    @numba.njit
    def write(array, column, count):
        store(array, (0, column), 1.0, count)

    array = np.zeros((2, 20), np.float32)
    write(array, 5, 15)
    with pytest.raises(IndexError):
        write(array, 5, 16)
    assert array.sum() == 15

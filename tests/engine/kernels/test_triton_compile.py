"""The kernels compile for real cards, with no GPU at hand.

Triton either interprets or compiles for the life of a process, so this file runs itself as a
script. There the engine's own launch code runs, against a driver that only names a target.
"""

import json
import os
import subprocess
import sys
from dataclasses import astuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton", reason="Triton runs on Linux only")
pytestmark = pytest.mark.triton

# What a block may have: on the least of the Ampere and Ada cards, and as one of two on an H100.
SHARED_MEMORY = {"80": 99 << 10, "90": 113 << 10}
KERNELS = {
    *("_attend_shared", "_attend_private", "_rotate_and_store", "_rms_norm", "_swiglu"),
    *("_head_columns", "_score_rows", "_keep_best", "_place"),
}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Target to case to the kernels that were compiled for it, and not before."""
    cache = tmp_path_factory.mktemp("triton")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    done = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", ["80", "90"])
def test_every_kernel_compiles_within_any_cards_shared_memory(compiled, target):
    assert {kernel["name"] for kernel in compiled[target]["qwen"]} == KERNELS
    for case in ("qwen", "gemma", "t5", "float32"):
        most = max(kernel["shared"] for kernel in compiled[target][case])
        assert 0 < most <= SHARED_MEMORY[target]


@pytest.mark.parametrize(("target", "instruction"), [("80", "mma.sync"), ("90", "wgmma.mma_async")])
def test_the_shared_part_runs_on_tensor_cores(compiled, target, instruction):
    (kernel,) = [each for each in compiled[target]["qwen"] if each["name"] == "_attend_shared"]
    assert instruction in kernel["multiplies"]


@pytest.mark.parametrize("target", ["80", "90"])
def test_no_batch_size_compiles_a_kernel_again(compiled, target):
    assert compiled[target]["other sizes"] == []


def launch_attention(dtype, heads, kv_heads, dim, tokens=7, **scoring):
    from hornbeam.engine.kernels.cuda.layers import TritonKernels
    from hornbeam.engine.kernels.interface import AttentionMetadata, Scoring
    from hornbeam.engine.kernels.transfer import upload
    from hornbeam.engine.model.encoder_decoder import all_visible

    bounds = np.arange(tokens + 1, dtype=np.int32)
    host = all_visible(bounds, np.tile(bounds[:-1], tokens), bounds * tokens)
    metadata = AttentionMetadata(
        *(array.clone() for array in upload(astuple(host), torch.device("cpu")))
    )
    kernels, cache = TritonKernels(dtype, 132), torch.empty(2, kv_heads, tokens, dim, dtype=dtype)
    query = torch.empty(tokens, heads, dim, dtype=dtype)
    kernels.attention(host, metadata)(query, cache, Scoring(0.1, window=tokens, **scoring))
    return kernels, metadata, cache


def launch_qwen(tokens):
    from hornbeam.engine.kernels.cuda.select import select
    from hornbeam.engine.kernels.interface import Norm, Rotary, SelectionTable, Weights

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    kernels, metadata, cache = launch_attention(torch.bfloat16, 16, 8, 128, tokens)
    rotary = Rotary(torch.empty(9, 128), Norm(empty(128), 1e-6), Norm(empty(128), 1e-6))
    kernels.rotate_and_store(
        empty(tokens, 32, 128), metadata.positions, metadata.shared, cache, rotary
    )
    weights = Weights(empty(32, 2048), norm=Norm(empty(2048), 1e-6), activation="swiglu")
    kernels.projection(weights)(empty(tokens, 2048))
    head = kernels.projection(Weights(empty(48, 2048))).head
    head(empty(tokens, 2048), torch.empty(tokens, 48), np.arange(tokens))
    rows, masks = np.arange(tokens), np.zeros((tokens - 1, 4748), np.uint32)
    bounds, counts = np.arange(tokens + 1), np.full(tokens, tokens)
    lists = np.full(tokens, -1), np.full(tokens, -1), np.empty(0, np.int32)
    sums = rows.astype(np.float32)
    table = SelectionTable(rows, sums, rows, rows, masks, *lists, bounds, counts)
    select(torch.empty(tokens, 151_936), table)


CASES = {
    "qwen": lambda: launch_qwen(7),
    "other sizes": lambda: [launch_qwen(tokens) for tokens in (1, 16, 33)],
    "gemma": lambda: launch_attention(torch.bfloat16, 8, 4, 256, softcap=50.0),
    "t5": lambda: launch_attention(torch.float16, 8, 8, 128, bias=torch.empty(8, 257)),
    "float32": lambda: launch_attention(torch.float32, 8, 4, 256),
}


def compile_all():
    from triton.backends.compiler import GPUTarget

    run, seen, fresh = triton.JITFunction.run, set(), []

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            ptx = kernel.asm["ptx"]
            multiplies = [name for name in ("mma.sync", "wgmma.mma_async") if name in ptx]
            shared = kernel.metadata.shared
            fresh.append({"name": kernel.name, "shared": shared, "multiplies": multiplies})

    triton.JITFunction.run = compile_only
    report = {}
    for capability in (80, 90):
        driver = SimpleNamespace(
            get_current_target=lambda c=capability: GPUTarget("cuda", c, 32),
            get_current_device=lambda c=capability: c,
            get_current_stream=lambda _: 0,
        )
        triton.runtime.driver.set_active(driver)
        for name, launch in CASES.items():
            launch()
            report.setdefault(capability, {})[name] = fresh.copy()
            fresh.clear()
    return report


if __name__ == "__main__":
    print(json.dumps(compile_all()))

"""The GPU workloads, on the engine alone: `python -m benchmarks.gpu`. Needs no network.

Weights are random. A time runs from token ids to finished results, under a catalog.
"""

import argparse
import asyncio
import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoModelForCausalLM, PretrainedConfig, Qwen3Config

from hornbeam.engine import Engine, HornbeamError, Options, Params, RankParams

from .models import CODES, random_ids, save_random_model
from .sections import recommenders
from .sections.constraints import processor
from .table import Row, Table


@dataclass(frozen=True)
class Workload:
    requests: int  # sent at once
    prompt: int
    width: int
    tokens: int
    # "beams", or a ranking. Random weights leave that nothing to prune, so it gets either the
    # "rows" that the width would spend, or ids of sharp codes, and then runs until it is "exact".
    search: Literal["beams", "rows", "exact"] = "beams"

    def __str__(self) -> str:
        if self.search == "exact":
            return (
                f"{self.requests} x {self.prompt}, exact top {self.width} of {self.tokens} tokens"
            )
        sizes = f"{self.requests} x {self.prompt} x {self.width} x {self.tokens}"
        return sizes + " as /rank" * (self.search == "rows")

    @property
    def catalog(self) -> str:
        return f"{'sharp' if self.search == 'exact' else 'levels'}-{self.tokens}"


@dataclass(frozen=True)
class Suite:
    config: PretrainedConfig
    entries: int
    first_code: int
    workloads: Sequence[Workload]

    def save(self, name: str) -> str:
        is_sharp = any(workload.search == "exact" for workload in self.workloads)
        return save_random_model(name, self.config, self.first_code if is_sharp else None)


_QWEN3_1_7B = Qwen3Config(
    vocab_size=151_936,
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    max_position_embeddings=40_960,
    tie_word_embeddings=True,
    eos_token_id=0,
    pad_token_id=0,
    dtype="bfloat16",
)
_HEADLINE, _CUSTOMER = Workload(1, 1000, 256, 3), Workload(1, 80, 20, 4)
_LARGE = [_HEADLINE, Workload(1, 100, 10, 3, "exact"), replace(_HEADLINE, search="rows")]
_LARGE += [
    replace(_HEADLINE, prompt=5000),
    replace(_HEADLINE, requests=64),
    Workload(32, 2465, 50, 5),
]
_SMALL = [_CUSTOMER, Workload(1024, 80, 20, 4), Workload(1024, 80, 100, 4)]
_SMALL += [Workload(1024, 80, 20, 4, "rows")]
SUITES = {"qwen3-1.7b": Suite(_QWEN3_1_7B, 1_000_000, 150_000, _LARGE)}
SUITES |= {name: Suite(config, 12_000, 4, _SMALL) for name, config in recommenders.MODELS.items()}
_TRIAL = [Workload(1, 20, 8, 3), Workload(3, 30, 4, 4, "rows"), Workload(1, 20, 4, 2, "exact")]
TRIAL = {"tiny": replace(SUITES["tiny"], entries=500, workloads=_TRIAL)}
SWITCHES = ("enable_cuda_graphs", "enable_model_kernels", "enable_beam_search_kernel")

_random = np.random.default_rng(0)


def prompts(workload: Workload, vocab: int) -> list[list[int]]:
    """New ones at every call, so that no cache helps."""
    return _random.integers(1, vocab, (workload.requests, workload.prompt)).tolist()


def median_ms(run: Callable[[], float], rounds: int) -> float:
    """`run` returns its seconds. The first one warms up."""
    return 1000 * statistics.median([run() for _ in range(1 + rounds)][1:])


def time_engine(engine: Engine, loop: asyncio.Runner, workload: Workload) -> float:
    catalog, given = workload.catalog, prompts(workload, engine.info.vocab_size)
    if is_ranking := workload.search != "beams":
        rows = 1 + workload.width * (workload.tokens - 1) if workload.search == "rows" else None
        count = min(10, workload.width)
        params = RankParams(catalog=catalog, n=count, max_rows=rows, end="none")
        ask = partial(engine.rank, params=params)
    else:
        count, fields = workload.width, processor("catalog", name=catalog, end="none")
        ask = partial(engine.generate, params=Params(beam_width=count, **fields))

    async def ask_all() -> float:
        start = time.perf_counter()
        results = await asyncio.gather(*map(ask, given))
        seconds = time.perf_counter() - start
        found = {len(r.results if is_ranking else r.outputs) for r in results}
        if found != {count}:
            raise RuntimeError(f"{workload} asked for {count} results, and got {found}.")
        if workload.search == "exact" and any(result.proven < count for result in results):
            raise RuntimeError(f"{workload} did not prove its list.")
        return seconds

    return loop.run(ask_all())


def hornbeam_rows(name: str, folder: str, suite: Suite, args: argparse.Namespace) -> list[Row]:
    switches = {switch: getattr(args, switch) for switch in SWITCHES}
    options, rows = Options(device=args.device, dtype="bfloat16", **switches), []
    with Engine(folder, options) as engine, asyncio.Runner() as loop:
        for catalog, workload in {each.catalog: each for each in suite.workloads}.items():
            ids = random_ids(suite.entries, workload.tokens, suite.first_code)
            if workload.search == "exact":  # Every level has the first one's codes.
                ids = suite.first_code + (ids - suite.first_code) % CODES
            engine.catalogs.put(catalog, ids.tolist())
        for workload in suite.workloads:
            passes: list[int] = []  # the rows of each
            engine.on_step, runs = passes.append, 1 + args.rounds
            ms = median_ms(partial(time_engine, engine, loop, workload), args.rounds)
            row = {"Workload": str(workload), "ms": ms, "Requests/s": 1000 * workload.requests / ms}
            rows.append(row | {"Rows": sum(passes) / runs, "Passes": len(passes) / runs})
        if args.profile and name == args.models[0]:
            with torch.profiler.profile(with_stack=True) as profile:
                time_engine(engine, loop, suite.workloads[0])
            profile.export_chrome_trace(args.profile)
    return rows


def time_on(device: torch.device, work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def floor_ms(network: Any, workload: Workload, rounds: int) -> float:
    """The multiplies alone: each prompt token once, each beam once a step, and the head."""
    weights = []
    for layer in network.model.layers:
        a, mlp = layer.self_attn, layer.mlp
        groups = [a.q_proj, a.k_proj, a.v_proj], [a.o_proj], [mlp.gate_proj, mlp.up_proj]
        weights += [torch.cat([p.weight for p in group]) for group in (*groups, [mlp.down_proj])]
    head, beams = network.lm_head.weight, workload.requests * workload.width
    products = [(workload.requests * workload.prompt, weight) for weight in weights]
    products += [(workload.requests, head)]
    products += [(beams, weight) for weight in (*weights, head)] * (workload.tokens - 1)
    shapes = {(rows, weight.shape[1]) for rows, weight in products}
    inputs = {shape: head.new_empty(shape).normal_() for shape in shapes}
    pairs = [(inputs[rows, weight.shape[1]], weight.T) for rows, weight in products]

    def multiply() -> None:
        for x, weight in pairs:
            torch.mm(x, weight)

    return median_ms(partial(time_on, network.device, multiply), rounds)


def transformers_ms(network: Any, workload: Workload, rounds: int) -> float:
    """With no catalog, and one request's time for each, since every beam copies the prompt."""

    def generate() -> None:
        ids = torch.tensor(prompts(workload, network.config.vocab_size)[:1], device=network.device)
        network.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            num_beams=workload.width,
            num_return_sequences=workload.width,
            min_new_tokens=workload.tokens,
            max_new_tokens=workload.tokens,
        )

    return workload.requests * median_ms(partial(time_on, network.device, generate), min(rounds, 3))


@torch.no_grad()
def peer_rows(folder: str, suite: Suite, args: argparse.Namespace) -> list[Row]:
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(args.device)
    rows = []
    for workload in (each for each in suite.workloads if each.search == "beams"):
        rows.append(row := {"Workload": str(workload)})
        for column, measure in ("Floor, ms", floor_ms), ("transformers, ms", transformers_ms):
            try:
                row[column] = measure(network, workload, args.rounds)
            except torch.OutOfMemoryError:
                row[column] = "out of memory"
    return rows


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--models", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try this program")
    parser.add_argument("--profile", metavar="FILE", help="write a trace of the first workload")
    for switch in SWITCHES:
        flag = "--" + switch.replace("_", "-")
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --device cpu --tiny tries the program without")
    if args.tiny:
        args.models = list(TRIAL)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    suites = {name: (TRIAL if args.tiny else SUITES)[name] for name in args.models}
    card = "CPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    print(f"{card}, torch {torch.__version__}, bfloat16, median of {args.rounds}")
    folders = {name: suite.save(name) for name, suite in suites.items()}
    # All of Hornbeam's figures are printed first, so that no failure of a peer can lose them.
    for name, suite in suites.items():
        method = f"Requests x prompt x width x new tokens, among {suite.entries:,} ids."
        rows = hornbeam_rows(name, folders[name], suite, args)
        print(Table(f"Hornbeam: {name}", method, rows).markdown(), flush=True)
        gc.collect()  # The next engine measures the card's free memory.
    for name, suite in suites.items():
        if not suite.config.is_encoder_decoder:
            rows = peer_rows(folders[name], suite, args)
            print(Table(f"Peers: {name}", "With no catalog.", rows).markdown(), flush=True)


if __name__ == "__main__":
    try:
        main()
    except HornbeamError as error:
        raise SystemExit(error.message) from None

"""The GPU workloads, on the engine alone: `python -m benchmarks.gpu`. Needs no network.

Weights are random, in the shape of Qwen3-1.7B. A time runs from token ids to finished results.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from hornbeam.engine import HornbeamError, Options, Params
from hornbeam.engine.catalog.store import Catalogs
from hornbeam.engine.core import Core
from hornbeam.engine.intake import Intake
from hornbeam.engine.kernels.devices import choose_device
from hornbeam.engine.model.decoder import weights_of
from hornbeam.engine.model.loading import prepare_model
from hornbeam.engine.processors.registry import Registry
from hornbeam.engine.report import Report

from .models import make_tokenizer


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt: int
    width: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.requests} x {self.prompt} x {self.width} x {self.tokens}"


WORKLOADS = [Workload(1, 1000, 256, 3), Workload(1, 5000, 256, 3), Workload(32, 2465, 50, 5)]
QWEN3_1_7B = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "tie_word_embeddings": True,
}
TINY_WORKLOADS = [Workload(1, 20, 8, 3), Workload(3, 30, 2, 2)]
TINY = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SWITCHES = ("enable_cuda_graphs", "enable_model_kernels", "enable_beam_search_kernel")

_random = np.random.default_rng(0)


def prompts(workload: Workload, vocab: int) -> list[list[int]]:
    """New ones at every call, so that no cache helps."""
    return _random.integers(1, vocab, (workload.requests, workload.prompt)).tolist()


def median_ms(run: Callable[[], object], device: torch.device, rounds: int) -> float:
    times = []
    for _ in range(1 + rounds):  # The first warms up.
        start = time.perf_counter()
        run()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def floor_ms(network: Any, workload: Workload, rounds: int) -> float:
    """The multiplies alone: each prompt token once, each beam once a step, and the head."""
    weights = []
    for layer in network.model.layers:
        a, mlp = layer.self_attn, layer.mlp
        groups = [a.q_proj, a.k_proj, a.v_proj], [a.o_proj], [mlp.gate_proj, mlp.up_proj]
        weights += [weights_of(*group).weight for group in (*groups, [mlp.down_proj])]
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

    return median_ms(multiply, network.device, rounds)


def transformers_ms(network: Any, workload: Workload) -> float | None:
    """One request's time for each, since every beam copies the prompt. None is out of memory."""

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

    try:
        return workload.requests * median_ms(generate, network.device, rounds=3)
    except torch.OutOfMemoryError:
        return None


def serve(core: Core, intake: Intake, workload: Workload) -> None:
    params = Params(
        beam_width=workload.width, min_tokens=workload.tokens, max_tokens=workload.tokens
    )
    requests = [intake.prepare(p, params) for p in prompts(workload, core.model.info.vocab_size)]
    for request in requests:
        core.scheduler.add(request)
    while not core.scheduler.idle:
        core.step()
    for request in requests:
        if request.error:
            raise request.error
        assert len(Report(request, core.model.vocabulary).result().outputs) == workload.width


def start_engine(network: Any, options: Options) -> Callable[[Workload], None]:
    network.set_attn_implementation("eager")
    model = prepare_model("random", network, make_tokenizer(network.config.vocab_size), options)
    core, catalogs = Core(model, options), Catalogs(model.vocabulary, options.max_catalog_bytes)
    return partial(serve, core, Intake(model, core.slots, None, Registry({}), catalogs, options))


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to try this program")
    parser.add_argument("--profile", metavar="FILE", help="write a trace of the first workload")
    for switch in SWITCHES:
        flag = "--" + switch.replace("_", "-")
        parser.add_argument(flag, action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(argv)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    return args


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    device, workloads = choose_device(args.device), TINY_WORKLOADS if args.tiny else WORKLOADS
    config = Qwen3Config(**QWEN3_1_7B | (TINY if args.tiny else {}), eos_token_id=0, pad_token_id=0)
    torch.manual_seed(0)
    with device:
        network = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # The engine comes last, because it takes the network apart and the card's memory for itself.
    floors = [floor_ms(network, workload, args.rounds) for workload in workloads]
    peers = [transformers_ms(network, workload) for workload in workloads]
    run = start_engine(network, Options(**{switch: getattr(args, switch) for switch in SWITCHES}))

    card = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{card}, torch {torch.__version__}, bfloat16, median of {args.rounds}\n")
    print("| Workload | Hornbeam, ms | Requests/s | Floor, ms | transformers, ms |")
    print("|---|---|---|---|---|")
    for workload, floor, peer in zip(workloads, floors, peers, strict=True):
        ours = median_ms(partial(run, workload), device, args.rounds)
        rate, theirs = 1000 * workload.requests / ours, f"{peer:.0f}" if peer else "out of memory"
        print(f"| {workload} | {ours:.1f} | {rate:.1f} | {floor:.1f} | {theirs} |", flush=True)
    if args.profile:
        with torch.profiler.profile(with_stack=True) as profile:
            run(workloads[0])
        profile.export_chrome_trace(args.profile)


if __name__ == "__main__":
    try:
        main()
    except HornbeamError as error:
        raise SystemExit(error.message) from None

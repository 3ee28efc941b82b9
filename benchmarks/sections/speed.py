"""Whole workloads, beside the floor and the peers."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import islice
from statistics import mean

import torch

from ..method import Load, Run, Timing
from ..peers.process import Peer, start
from ..server import DTYPE, Server, serve
from ..table import Row, Table
from ..text import Prompts, sentences

# Requests, prompt tokens, width, new tokens.
WORKLOADS = {
    "single": (1, 32, 4, 32),
    "batch": (16, 64, 4, 32),
    "long": (1, 1024, 16, 32),
    "wide": (2, 256, 128, 4),
}
T5 = "google-t5/t5-small"

_OURS = f"Hornbeam, {DTYPE}"
_FASTEST_DTYPES = {
    "transformers": [DTYPE],
    "ctranslate2": ["float32", "int8"],
    "openvino": [DTYPE],
}
_TOP = 10


def workloads(run: Run) -> Iterator[Table]:
    prompts, times, rows = Prompts(run.model), {}, []
    with ExitStack() as stack:
        floor = stack.enter_context(start("floor", run.model, DTYPE))
        peers = _start_peers(stack, run, run.model, _FASTEST_DTYPES)
        for name in run.chosen(WORKLOADS):
            requests, length, width, tokens = shape = [run.sized(size) for size in WORKLOADS[name]]
            with serve(run.model) as server:  # a new one, for peaks of this workload alone
                server.forget_peak()
                entrants = {_OURS: server.time} | {p.label: p.time for p in (floor, *peers)}
                timings = times[name] = run.race(partial(prompts.load, *shape), entrants)
                ours = timings[_OURS].seconds
                row: Row = {"Workload": f"{name}: {' x '.join(map(str, shape))}"}
                row |= {"Over the floor": ours / timings[floor.label].seconds, "At most": 1.5}
                if peers:
                    row["Lead on the best peer"] = (
                        min(timings[p.label].seconds for p in peers) / ours
                    )
                    row["At least"] = 2 if name in ("batch", "wide") else 1
                row["Peak cache, tokens"] = server.metric("cache_tokens_peak")
                row["Its bound"] = requests * (length + width * tokens)
                rows.append(row | {"Peak memory, MB": server.megabytes(peak=True)})
    yield Table(
        "Workloads",
        "The floor is the model's matrix multiplies alone." + _timed_once(times),
        [{"Seconds": who} | {name: times[name][who].seconds for name in times} for who in entrants],
    )
    yield Table(
        "Workloads against their targets",
        "Requests x prompt x width x new tokens. The cache's bound is prompt + width x new tokens "
        "for each request. The peak of memory is that after loading.",
        rows,
    )


def int8(run: Run) -> Iterator[Table]:
    prompts = Prompts(run.model)
    # The floor to beat is the lowest that this CPU has instructions for.
    floor_dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else DTYPE
    with (
        serve(run.model, "--quantize=int8") as small,
        serve(run.model, dtype="bfloat16") as plain,
        serve(run.model, dtype="float32") as exact,
        start("floor", run.model, floor_dtype) as floor,
    ):
        servers = {"int8": small, "bfloat16": plain, "float32": exact}
        draw = partial(prompts.load, *map(run.sized, WORKLOADS["single"]))
        timings = run.race(draw, {n: s.time for n, s in servers.items()} | {"floor": floor.time})
        texts = [prompts.cut(run.sized(64)) for _ in range(run.sized(32))]
        choices = {name: _choices(server, texts) for name, server in servers.items()}
    rows: list[Row] = [
        {
            "Weights": name,
            "Seconds": timings[name].seconds,
            "Over the floor": timings[name].seconds / timings["floor"].seconds,
            "Target": "below 1" if name == "int8" else "",
            f"Top {_TOP} tokens shared, %": _overlap(tokens, choices["float32"][0]),
            f"Top {_TOP} beams shared, %": _overlap(beams, choices["float32"][1]),
        }
        for name, (tokens, beams) in choices.items()
    ]
    method = (
        f"The workload `single`. Shared means with float32: the next tokens at every position of "
        f"{len(texts)} prompts, and the beams of 4 tokens that follow each prompt."
    )
    yield Table("int8 weights", method, rows)


def t5(run: Run) -> Iterator[Table]:
    encode, source = Prompts(T5).tokenizer.encode, sentences()
    count, tokens = run.sized(16), run.sized(32)
    targets = {"transformers": "at least 2", "CTranslate2": "at least 1"}

    def draw() -> Load:
        prompts = [encode(f"translate English to German: {s}") for s in islice(source, count)]
        return Load(prompts, 5, tokens)

    with serve(T5, dtype="float32") as server, ExitStack() as stack:
        peers = _start_peers(stack, run, T5, {name.lower(): ["float32"] for name in targets})
        ours = "Hornbeam, float32"
        timings = run.race(draw, {ours: server.time} | {p.label: p.time for p in peers})
    rows: list[Row] = [
        {
            "Engine": name,
            "Seconds": timing.seconds,
            "Over Hornbeam": timing.seconds / timings[ours].seconds,
            "Target": targets.get(name.split()[0], ""),
        }
        for name, timing in timings.items()
    ]
    method = f"{count} sentences into German by t5-small, at width 5, {tokens} tokens each."
    yield Table("An encoder-decoder", method + _timed_once({"t5": timings}), rows)


def _start_peers(
    stack: ExitStack, run: Run, model: str, dtypes: Mapping[str, list[str]]
) -> list[Peer]:
    return [
        stack.enter_context(start(name, model, dtype, run.patience))
        for name in run.peers
        for dtype in dtypes.get(name, [])
    ]


def _timed_once(times: Mapping[str, Mapping[str, Timing]]) -> str:
    slow = [f"{who} on {name}" for name in times for who, t in times[name].items() if t.is_final]
    return f" Timed by one round alone: {'; '.join(slow)}." if slow else ""


def _choices(server: Server, prompts: list[list[int]]) -> tuple[list[set], list[set]]:
    """The best next tokens at each position of each prompt, and the best beams after it."""
    fields = {"beam_width": _TOP, "min_tokens": 4, "max_tokens": 4, "prompt_logprobs": _TOP}
    _, responses = server.generate(*({"prompt": prompt} | fields for prompt in prompts))
    positions = (position for response in responses for position in response["prompt_logprobs"])
    return (
        [{token["id"] for token in position["top"]} for position in positions],
        [{tuple(output["token_ids"]) for output in r["outputs"]} for r in responses],
    )


def _overlap(found: list[set], wanted: list[set]) -> float:
    return 100 * mean(len(a & b) / len(b) for a, b in zip(found, wanted, strict=True))

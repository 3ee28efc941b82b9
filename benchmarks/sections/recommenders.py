"""Models of the size that recommenders use, where the host's work is not hidden by the model's."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

import numpy as np
from transformers import LlamaConfig, T5Config

from hornbeam.engine.model.deep_t5 import DeepT5Config

from ..library import Library, load_library
from ..method import Load, Run, Timing
from ..models import CODES, TINY, random_ids, save_random_model
from ..peers.process import Peer, start
from ..server import Json, Server, serve
from ..table import Row, Table
from .constraints import processor

_REQUESTS, _ITEMS, _HISTORY, _LEVELS, _OUTPUTS = 256, 12_000, 20, 4, 10
_FIRST_CODE = 4
_PEER_BATCH = 16  # requests that the floor and CTranslate2 take at a time
_ALONE = 15  # requests that are timed one by one
_TOKENS = {"vocab_size": _FIRST_CODE + _LEVELS * CODES, "eos_token_id": 0, "pad_token_id": 0}
_T5 = {"d_model": 128, "num_layers": 4, "num_heads": 6, "d_kv": 64, "d_ff": 1024}
_SEPARATOR = 2  # GRID's follows every item
MODELS = {
    "tiger": T5Config(decoder_start_token_id=0, **_T5, **_TOKENS),
    "grid": DeepT5Config(decoder_start_token_id=0, feed_forward_layers=3, **_T5, **_TOKENS),
    "tiny": LlamaConfig(**TINY, **_TOKENS),
}
_MOST_OVER_FLOOR = {"tiger": 1.3, "grid": 1.5, "tiny": 1.6}
CASES = {f"{name}-{width}": (name, width) for name in MODELS for width in (20, 100)}

_random = np.random.default_rng(0)


@dataclass(frozen=True)
class _Customers:
    """The same work twice: as Hornbeam's requests, and as a peer takes it, with no catalog."""

    requests: list[Json]
    load: Load


def recommenders(run: Run) -> Iterator[Table]:
    items, rates, latencies = random_ids(_ITEMS, _LEVELS, _FIRST_CODE), [], []
    entries = [{"id": number, "token_ids": tokens} for number, tokens in enumerate(items.tolist())]
    for name, config in MODELS.items():
        widths = {case: CASES[case][1] for case in run.chosen(CASES) if CASES[case][0] == name}
        if not widths:
            continue
        model = save_random_model(name, config)
        with ExitStack() as stack:
            peers = {"Floor": stack.enter_context(start("floor", model, "float32"))}
            # Given a decoder, CTranslate2 computes the prompt again for every beam. It has
            # no deeper feed-forward block.
            if name == "tiger" and "ctranslate2" in run.peers:
                peer = stack.enter_context(start("ctranslate2", model, "float32", run.patience))
                peers["CTranslate2"] = peer
            library = stack.enter_context(load_library(model))
            library.engine.catalogs.put("items", entries)
            server = stack.enter_context(serve(model, dtype="float32"))
            server.send("PUT", "/catalogs/items", [json.dumps({"entries": entries}).encode()])

            ours = {
                "Hornbeam": partial(_time_library, library),
                "Hornbeam over HTTP": partial(_time_server, server),
            }
            theirs = {who: partial(_time_peer, peer) for who, peer in peers.items()}
            count = run.sized(_REQUESTS)
            for case, width in widths.items():
                timings = run.race(partial(_draw, name, items, count, width), ours | theirs)
                rates.append({"Requests a second": case} | _rates(timings, count, name))
                alone = [_draw(name, items, 1, width) for _ in range(_ALONE)]
                times = {who: median(time(c).seconds for c in alone) for who, time in ours.items()}
                latencies.append({"ms": case} | {who: 1000 * s for who, s in times.items()})
    method = (
        f"{count} requests at once, each with a history of {_HISTORY} items of {_LEVELS} "
        f"tokens, for the best {_OUTPUTS} of the other items among {_ITEMS:,}. A row's name "
        f"ends in its width. The floor and CTranslate2 take {_PEER_BATCH} requests at a time, "
        "and have no catalog. All run in float32."
    )
    yield Table("Recommenders", method, rates)
    yield Table("One recommendation alone", f"The median of {_ALONE} requests.", latencies)


def _draw(model: str, items: np.ndarray, count: int, width: int) -> _Customers:
    histories = [_random.choice(len(items), _HISTORY, replace=False) for _ in range(count)]
    rule = "level" if model == "grid" else "vocabulary"
    if model == "grid":
        items = np.pad(items, [(0, 0), (0, 1)], constant_values=_SEPARATOR)
    prompts = [items[history].ravel().tolist() for history in histories]
    requests = [
        {"prompt": prompt, "beam_width": width, "n": _OUTPUTS}
        | processor(
            "catalog", name="items", end="none", softmax_over=rule, exclude=history.tolist()
        )
        for prompt, history in zip(prompts, histories, strict=True)
    ]
    return _Customers(requests, Load(prompts, width, _LEVELS, _OUTPUTS, _PEER_BATCH))


def _time_library(library: Library, customers: _Customers) -> Timing:
    seconds, results = library.generate(customers.requests)
    customers.load.check([output.token_ids for result in results for output in result.outputs])
    return Timing(seconds)


def _time_server(server: Server, customers: _Customers) -> Timing:
    timing, responses = server.generate(*customers.requests)
    customers.load.check([output["token_ids"] for r in responses for output in r["outputs"]])
    return timing


def _time_peer(peer: Peer, customers: _Customers) -> Timing:
    return peer.time(customers.load)


def _rates(timings: dict[str, Timing], count: int, model: str) -> Row:
    row: Row = {who: count / timing.seconds for who, timing in timings.items()}
    row["Time over the floor"] = timings["Hornbeam"].seconds / timings["Floor"].seconds
    return row | {"At most": _MOST_OVER_FLOOR[model]}

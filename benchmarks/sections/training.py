"""Validation, rollouts and updates, in a process that also holds the trainer's module."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import peft
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel

from hornbeam.engine import Engine, Options, Params, evaluate, to_tensors

from ..method import Load, Run, Timing
from ..peers.process import Peer, start
from ..purchases import QWEN_VOCABULARY, Purchases
from ..table import Row, Table
from .constraints import processor
from .exact import STEPS

_CUSTOMERS, _TOP, _WIDTH, _PEER_BATCH = 1000, 10, 20, 32
_PROMPTS, _ROLLOUTS = 64, 16
_CATALOG = processor("catalog", name="items")
_DRAWS = {
    "Distinct": Params(beam_width=_ROLLOUTS, stochastic_beams=True, **_CATALOG),
    "Independent": Params(n=_ROLLOUTS, temperature=1, **_CATALOG),
}
_PEER, _CPU = "transformers", Options(device="cpu")


def training(run: Run) -> Iterator[Table]:
    purchases = Purchases.read(*run.purchases) if run.purchases else Purchases.invent()
    folder = purchases.recommender(run.sized(STEPS))
    t5 = AutoModelForSeq2SeqLM.from_pretrained(folder)
    yield _validation(run, purchases, folder, t5)

    with_words = purchases.language_model(run.sized(STEPS))
    llama = AutoModelForCausalLM.from_pretrained(with_words)
    rows = [
        {"Model": "The T5"} | _rollouts(run, purchases, folder, t5),
        {"Model": f"`tiny`, with {QWEN_VOCABULARY:,} tokens"}
        | _rollouts(run, purchases, with_words, llama),
    ]
    method = (
        f"{_ROLLOUTS} items are drawn for each of {run.sized(_PROMPTS)} prompts. Hornbeam's time "
        "includes `update_weights` and `to_tensors`. transformers draws independent samples under "
        "a trie, in one batch. The target is 4 times as fast."
    )
    yield Table("Rollouts", method, rows)

    own = partial(AutoModelForCausalLM.from_pretrained, run.model)
    lora = peft.LoraConfig(r=16, target_modules="all-linear")
    modules = {
        "The T5": lambda: t5,
        f"{run.model} in float32": partial(own, dtype=torch.float32),
        "In bfloat16": partial(own, dtype=torch.bfloat16),
        "In float32, with LoRA on every layer": lambda: peft.get_peft_model(own().float(), lora),
    }
    rows = [{"Module": name} | _updates(run, load()) for name, load in modules.items()]
    method = (
        "The copy is `copy_` from the module's state dict into tensors that exist already. The "
        "target is at most 3 copies. Sleep is an empty `asleep()` block."
    )
    yield Table("Updates and sleep", method, rows)


def _timed(work: Callable[..., object]) -> Callable[[object], Timing]:
    def entrant(given: object) -> Timing:
        began = time.perf_counter()
        work(given)
        return Timing(time.perf_counter() - began)

    return entrant


def _engine(module: PreTrainedModel, purchases: Purchases) -> Engine:
    engine = Engine(module, _CPU)
    engine.catalogs.put("items", dict(enumerate(purchases.ids)))
    return engine


def _peer(run: Run, folder: Path, stack: ExitStack) -> Peer | None:
    """It has a process of its own, so that the engine's threads cost it nothing."""
    if _PEER not in run.peers:
        return None
    return stack.enter_context(start(_PEER, str(folder), "float32", run.patience))


def _validation(run: Run, purchases: Purchases, folder: Path, trained: PreTrainedModel) -> Table:
    torch.manual_seed(0)
    flat = type(trained)(trained.config)
    flat.shared.weight.data *= 0.02  # T5's own start is too random to be flat.
    count, reports = run.sized(_CUSTOMERS), {}

    def validate(name: str, module: PreTrainedModel, fields: dict, cases: list[dict]) -> None:
        engine.update_weights(module)
        reports[name] = evaluate(engine, cases, k=[5, _TOP], **fields)

    def generate(cases: list[dict]) -> Timing:
        prompts, levels = [case["prompt"] for case in cases], len(purchases.ids[0])
        return peer.time(Load(prompts, _WIDTH, levels, _TOP, _PEER_BATCH, str(folder / "ids.json")))

    ways = {
        "Trained": (trained, {}),
        "Flat": (flat, {}),
        "Flat, with the budget of `rank`": (flat, {"max_rows": 4096 + _TOP * 5}),
    }
    with _engine(trained, purchases) as engine, ExitStack() as stack:
        entrants = {name: _timed(partial(validate, name, *way)) for name, way in ways.items()}
        if peer := _peer(run, folder, stack):
            entrants[f"{peer.label}, width {_WIDTH} with a trie"] = generate
        timings = run.race(partial(purchases.draw_cases, count), entrants)
    rows: list[Row] = []
    for name, timing in timings.items():
        rows.append(row := {"Model": name, "Seconds": timing.seconds})
        if peer:
            row["Times as fast"] = list(timings.values())[-1].seconds / timing.seconds
        if report := reports.get(name):
            row |= {"Rows": report.rows, "Proven, %": 100 * report.proven[_TOP]}
    method = (
        f"The T5 of `exact`: `update_weights`, then `evaluate` on {count:,} customers at k of 5 "
        f"and {_TOP}. transformers only generates, {_PEER_BATCH} customers at a time. The target "
        "is 5 times as fast."
    )
    return Table("Validation", method, rows)


def _rollouts(run: Run, purchases: Purchases, folder: Path, module: PreTrainedModel) -> Row:
    def draw(params: Params, prompts: list[list[int]]) -> None:
        engine.update_weights(module)
        assert to_tensors(engine.generate_many(prompts, params)).mask.all()

    def generate(prompts: list[list[int]]) -> Timing:
        catalog = str(folder / "ids.json")
        return peer.time(
            Load(prompts, _ROLLOUTS, len(purchases.ids[0]), catalog=catalog, samples=True)
        )

    with _engine(module, purchases) as engine, ExitStack() as stack:
        entrants = {name: _timed(partial(draw, params)) for name, params in _DRAWS.items()}
        if peer := _peer(run, folder, stack):
            entrants[_PEER] = generate
        timings = run.race(partial(purchases.draw_prompts, run.sized(_PROMPTS)), entrants)
    row: Row = {f"{name}, ms": 1000 * timing.seconds for name, timing in timings.items()}
    for name in _DRAWS if peer else ():
        row[f"{name}, times as fast"] = timings[_PEER].seconds / timings[name].seconds
    return row


def _updates(run: Run, module: torch.nn.Module) -> Row:
    copies = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    process, freed = psutil.Process(), []

    def copy(_: object) -> None:
        for name, tensor in module.state_dict().items():
            copies[name].copy_(tensor)

    def sleep(_: object) -> None:
        awake = process.memory_info().rss
        with engine.asleep():
            freed.append(awake - process.memory_info().rss)

    with Engine(module, _CPU) as engine, torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, module.parameters()):
            weight += 1e-4 * torch.randn_like(weight)  # as a step of training would
        ways = {"Copy": copy, "Update": lambda _: engine.update_weights(module), "Sleep": sleep}
        timings = run.race(lambda: None, {name: _timed(way) for name, way in ways.items()})
    row: Row = {f"{name}, ms": 1000 * timing.seconds for name, timing in timings.items()}
    size = sum(weight.nbytes for weight in module.parameters()) / 2**20
    row["Update, in copies"] = timings["Update"].seconds / timings["Copy"].seconds
    return row | {"Weights, MiB": size, "Freed asleep, MiB": freed[-1] / 2**20}

"""How a step's time and the server's memory grow with the width."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ..method import Run
from ..server import DTYPE, NO_REUSE, serve
from ..table import Row, Table
from ..text import Prompts

_WIDTHS = (32, 128, 512, 1024, 2048, 4096)
_PROMPT, _STEPS = 64, 4
_SPARE_MEGABYTES = 500


def widths(run: Run) -> Iterator[Table]:
    prompts, (weights, slot, logit_row) = Prompts(run.model), _megabytes(run.model)
    rows: list[Row] = []
    per_beam = []
    slots = _PROMPT + (1 + _STEPS) * run.sized(_WIDTHS[-1])
    with serve(run.model, NO_REUSE, f"--cache-tokens={slots}") as server:
        loading = server.megabytes(peak=True)
        server.forget_peak()  # From here on widths rise, so each peak is the latest one's.
        entrants = {
            "first": lambda load: server.time(replace(load, tokens=1)),
            "all": server.time,
        }
        for width in map(run.sized, _WIDTHS):
            timings = run.race(partial(prompts.load, 1, _PROMPT, width, 1 + _STEPS), entrants)
            step = (timings["all"].seconds - timings["first"].seconds) / _STEPS
            per_beam.append(step / width)
            rows.append(
                {
                    "Width": width,
                    "Step, ms": 1000 * step,
                    "Per beam, over the narrowest": per_beam[-1] / per_beam[0],
                    "At most": 1,
                    "Peak memory, MB": server.megabytes(peak=True),
                    "Its bound": weights + slots * slot + width * logit_row + _SPARE_MEGABYTES,
                }
            )
    method = (
        f"One prompt of {_PROMPT} tokens. A step is the time for {1 + _STEPS} new tokens less the "
        f"time for 1, over {_STEPS}. The memory's bound is weights + cache + one step's logits + "
        f"{_SPARE_MEGABYTES} MB, with a cache of {slots:,} tokens, which the widest request needs. "
        f"While it loaded, the server's memory peaked at {loading:,.0f} MB."
    )
    yield Table("Widths", method, rows)


def _megabytes(model: str) -> tuple[float, float, float]:
    """Of the weights and of one cache slot, and of one row of float32 logits."""
    config = AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    slot = 2 * config.num_hidden_layers * getattr(config, "num_key_value_heads", heads) * head_dim
    size = getattr(torch, DTYPE).itemsize
    return size * parameters / 1e6, size * slot / 1e6, 4 * config.vocab_size / 1e6

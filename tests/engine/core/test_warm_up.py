"""Once an engine has loaded, nothing that it is asked compiles anything.

Each case has a process of its own, in which no other test has compiled a function first.
"""

import gc
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
import torch
from numba.core.dispatcher import Dispatcher

from hornbeam.engine import Engine, Options, Params, RankParams
from hornbeam.engine.errors import NoLegalOutput
from tests.engine.model.modules import load
from tests.engine.rig import processor
from tests.engine.strategies import CONSTRAINTS, PLUGINS, THOUGHT

SEARCHES = [
    {},
    {"beam_width": 4, "logprobs": 2, "trace": True, "stop": "~~"},
    {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 1.0},
    {"beam_width": 3, "stochastic_beams": True, "temperature": 1.0},
    {"beam_width": 3, "renormalize": True},
    {"n": 3, "temperature": 1.0, "top_p": 0.9, "logit_bias": {50: 1.0}, "repetition_penalty": 1.1},
    {"beam_width": 2, **THOUGHT},
]
QUERIES = [
    {},
    {"end": "boundary", "exclude": [3, [40, 41, 42]], "length_penalty": 1.0},
    {"end": "eos", "include": [1, 2], "max_rows": 2},
    {"filter": {"price": {"$lt": 50}}, "exclude": [1]},
    {"boost": [{"attribute": "price", "by": 0.1}, {"filter": {"price": 1}, "by": 1}]},
    {"boost": [{"entries": [5], "by": 1}]},
    {"softmax_over": "level", "max_per": {"price": 1}, "filter": {"price": {"$lt": 50}}},
    {"softmax_over": "catalog", "baseline": [[7], "It is"]},
]


def compilations():
    """Counts each function's machine code, whether it was compiled or read from the disk."""
    found = (each for each in gc.get_objects() if type(each).__name__.endswith("Dispatcher"))
    return {
        f"{each.__module__}.{each.__name__}": len(each.signatures)
        for each in found
        if isinstance(each, Dispatcher) and each.signatures
    }


def items(ids):
    return [
        {"id": n % 250, "token_ids": [40 + n % 7, 41 + n % 11, 42 + n], "attributes": {"price": n}}
        for n in ids
    ]


def ask_about_catalog(engine):
    for query in QUERIES:
        engine.rank_sync([9, 10], RankParams(catalog="items", **query))
    for search in SEARCHES:
        catalog = processor("catalog", name="items", exclude=[1], filter={"price": {"$gt": 0}})
        engine.generate_sync("It is", Params(logits_processors=[catalog], **search))
    engine.catalogs.entries("items", [1, "absent"])


def first_life(engine):
    engine.catalogs.put("items", items(range(270)))
    engine.catalogs.put("texts", pd.DataFrame({"id": ["a", "b"], "text": ["Paris", "日本"]}))
    engine.rank_sync("The Par", RankParams(candidates=["is", "ty"], prefix=""))
    engine.rank_many([[9] * length for length in range(1, 60)], RankParams(catalog="texts"))
    for search in SEARCHES:
        for each in [*CONSTRAINTS, "contrary", processor("no_repeat_ngram", size=2)]:
            with suppress(NoLegalOutput):  # Some pairs rule each other out, once they have run.
                engine.generate_sync(
                    [9, 9], Params(max_tokens=14, logits_processors=[each], **search)
                )
    outgrown = engine.generate_sync([9], Params(beam_width=64, max_tokens=400, ignore_eos=True))
    assert "outgrew" in outgrown.warning
    for dtype in torch.bfloat16, torch.float32:
        engine.update_weights(load(engine.info.name, dtype))
    with engine.asleep():
        pass
    second_life(engine)


def second_life(engine):
    """Here the catalogs' arrays have been read from a file."""
    ask_about_catalog(engine)
    engine.catalogs.patch("items", items(range(7, 9)), [20])
    engine.catalogs.patch("items", [{"id": 2, "attributes": {"price": 1}}])
    engine.catalogs.patch("texts", {"c": "New York"})
    ask_about_catalog(engine)
    engine.catalogs.versions.merge("items")
    engine.catalogs.patch("items", items([20, 275]))
    ask_about_catalog(engine)


def serve(model, options):
    options = Options(cache_tokens=300, speculate="lookup", plugins=PLUGINS, **options)
    ready = None
    for life in first_life, second_life:
        with Engine(model, options) as engine:
            ready = ready or compilations()
            life(engine)
    print(json.dumps([ready, compilations()]))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {}),
        pytest.param("t5", {}, marks=pytest.mark.slow),
        pytest.param("gpt2", {"dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("bart", {"quantize": "int8"}, marks=pytest.mark.slow),
    ],
)
def test_no_request_upload_patch_or_update_compiles_anything(tiny, tmp_path, architecture, options):
    options = options | {"device": "cpu", "catalog_dir": str(tmp_path)}
    code = f"from {__name__} import serve; serve({tiny(architecture)!r}, {options})"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[3])
    ready, later = json.loads(printed)
    assert ready["hornbeam.engine.search.rank.step.advance_rankings"] == 1
    assert later == ready

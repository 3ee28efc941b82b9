"""What catalogs and grammars cost."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from statistics import median

import numpy as np

from ..method import Load, Run, Timing
from ..models import CODES, random_ids
from ..server import NO_DRAFTS, NO_REUSE, Json, Server, serve
from ..table import Row, Table
from ..text import Prompts

_LEVELS, _FIRST_CODE = 4, 1000
_TERM = {
    "type": "object",
    "properties": {"term": {"type": "string"}, "uses": {"type": "integer"}},
    "required": ["term", "uses"],
    "additionalProperties": False,
}
_TERMS = {"type": "array", "items": _TERM, "minItems": 20}  # too long for any beam to finish


def processor(name: str, /, **args: object) -> Json:
    return {"logits_processors": [{"name": name, "args": args}]}


def catalog(run: Run) -> Iterator[Table]:
    prompts, width = Prompts(run.model), run.sized(256)
    items = processor("catalog", name="items", end="none")
    builds, searches = [], []
    for millions in 1, 10:
        size = run.sized(millions * 1_000_000)
        with serve(run.model, NO_REUSE, f"--max-upload-bytes={1 << 30}") as server:
            builds.append(_build(server, size, run.rounds, millions))
            entrants = {
                "unconstrained": server.time,
                "catalog": partial(server.time, **items),
                "catalog, renormalize (sparse head)": partial(
                    server.time, renormalize=True, **items
                ),
            }
            timings = run.race(partial(prompts.load, 1, 64, width, _LEVELS), entrants)
        searches += [{"Entries": size} | row for row in _costs(timings, {"catalog": 1.1})]
    method = (
        f"Random ids of {_LEVELS} tokens, each from a codebook of {CODES}. The time is that of "
        "`PUT /catalogs/{name}`, upload and JSON included. Held is what the server reports; growth "
        "is that of its resident memory over the first upload."
    )
    yield Table("Building a catalog", method, builds)
    yield Table("Searching a catalog", f"One prompt of 64 tokens, at width {width}.", searches)


def schema(run: Run) -> Iterator[Table]:
    prompts, tokens = Prompts(run.model), run.sized(64)
    terms = processor("json_schema", schema=_TERMS)
    with serve(run.model, NO_REUSE, NO_DRAFTS) as stepwise, serve(run.model) as drafting:
        entrants = {
            "unconstrained": stepwise.time,
            "schema, drafts off": partial(_time_steps, stepwise, terms),
            "schema": partial(_time_steps, drafting, terms),
        }
        timings = run.race(partial(prompts.load, 1, 64, 8, tokens), entrants)
    method = f"One prompt of 64 tokens, at width 8, for {tokens} steps of a long JSON array."
    yield Table("A JSON schema", method, _costs(timings, dict.fromkeys(list(entrants)[1:], 1.25)))


def _time_steps(server: Server, fields: Json, load: Load) -> Timing:
    """Beams that spell the same text merge, so fewer than the width may come back."""
    [prompt] = load.prompts
    request = {"prompt": prompt, "beam_width": load.width, "max_tokens": load.tokens}
    timing, [response] = server.generate(request | fields)
    Load([prompt], 1, load.tokens).check([response["outputs"][0]["token_ids"]])
    return timing


def _build(server: Server, size: int, rounds: int, millions: int) -> Row:
    ids = random_ids(size, _LEVELS, _FIRST_CODE)
    parts = (json.dumps(part.tolist())[1:-1] for part in np.array_split(ids, min(size, 100)))
    body = f'{{"entries": [{",".join(parts)}]}}'.encode()
    before = server.megabytes()
    first, [answer] = server.send("PUT", "/catalogs/items", [body])
    growth = server.megabytes() - before
    more = [server.send("PUT", "/catalogs/items", [body])[0] for _ in range(min(rounds, 3) - 1)]
    return {
        "Entries": size,
        "Seconds": median([first, *more]),
        "Target, s": 5 * millions,
        "Held, MB": json.loads(answer)["bytes"] / 1e6,
        "Growth, MB": growth,
        "Target, MB": 150 * millions,
    }


def _costs(timings: Mapping[str, Timing], targets: Mapping[str, float]) -> list[Row]:
    return [
        {
            "Request": name,
            "Passes": timing.passes,
            "Seconds": timing.seconds,
            "Over unconstrained": timing.seconds / timings["unconstrained"].seconds,
            "At most": targets.get(name, ""),
        }
        for name, timing in timings.items()
    ]

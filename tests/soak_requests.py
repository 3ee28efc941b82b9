"""The requests of the soak, drawn from a seed."""

import random
from dataclasses import dataclass, field

WORDS = ["the", "old", "oak", "grows", "by", "a", "river", "and", "café", "near", "York", "42"]
CATALOGS = [
    {"a": "New York", "b": "New York City", "c": "Paris", "d": "Oslo", "e": "Lima"},
    {"a": "Newark", "c": "Paris", "f": "Parma", "g": "Osaka", "h": "Lagos", "i": "Lisbon"},
]
FROM_CATALOG = {"name": "catalog", "args": {"name": "cities"}}
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "maxItems": 3}
PROCESSORS = [
    {"name": "no_repeat_ngram", "args": {"size": 2}},
    {"name": "regex", "args": {"pattern": r"[a-f]{2,4}-\d\d"}},
    {"name": "json_schema", "args": {"schema": SCHEMA}},
    {"name": "force_prefix", "args": {"text": " oak"}},
    {"name": "fail_at", "args": {"length": 10_000}},  # a plugin that does not fail
    FROM_CATALOG,
]
BAD_BODIES = [
    b'{"prompt": "a", ',
    b'{"prompt": "a", "temperature": NaN}',
    b'{"prompt": "\\ud800"}',
    b'{"prompt": ' + b"[" * 5000,
    b'{"prompt": "a", "beam_width": 1000000000}',
    b'{"prompt": "a", "beam_widht": 2}',
    b'{"prompt": [-1]}',
    b'{"prompt": "a", "logits_processors": [{"name": "regex", "args": {"pattern": "("}}]}',
]


@dataclass
class Question:
    path: str
    body: dict
    # Its outputs when alone, by `model_version`: a list for each of `CATALOGS`, if it reads one.
    solos: dict[str, list[list[dict]]] = field(default_factory=dict)

    @property
    def reads_cities(self) -> bool:
        return "cities" in str(self.body)


def draw_recommendation(rng: random.Random) -> Question:
    prompt = rng.choices(range(5, 12), k=rng.randint(1, 6))
    if rng.random() < 0.9:
        catalog = rng.choice(["cities", "items"])
        return Question("/rank", {"prompt": prompt, "catalog": catalog, "n": rng.randint(1, 2)})
    body = {"prompt": prompt, "beam_width": 2, "logits_processors": [FROM_CATALOG]}
    return Question("/generate", body)


def draw_ranking(rng: random.Random) -> dict:
    body = {"prompt": " ".join(rng.choices(WORDS, k=rng.randint(1, 12))), "n": rng.randint(1, 6)}
    if rng.random() < 0.25:
        return body | {"catalog": "items", "filter": rng.choice([{}, {"marked": True}])}
    if rng.random() < 0.6:
        return body | {"catalog": "cities", "exclude": rng.choice([[], ["c"]])}
    candidates = {" ".join(rng.sample(WORDS, 2)) for _ in range(rng.randint(2, 20))}
    return body | {"candidates": sorted(candidates), "end": rng.choice(["eos", "boundary"])}


def draw_body(rng: random.Random) -> dict:
    opening = rng.choice(["", "the old oak grows by the river and ", "near a café in York "])
    prompt = opening + " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    width, seed = rng.randint(2, 8), rng.randrange(2**32)
    searches = [
        {},
        {"prediction": prompt},
        {"temperature": 1, "top_p": 0.9, "n": rng.randint(1, 4), "seed": seed},
        {"beam_width": width},
        {"beam_width": width, "length_penalty": 0, "repetition_penalty": 1.3},
        {"beam_width": [2, width], "stop": "e"},
        {"beam_width": 4, "beam_groups": 2, "diversity_penalty": 0.5},
    ]
    body = {"prompt": prompt, "max_tokens": rng.randint(8, 20), **rng.choice(searches)}
    if "stop" not in body and rng.random() < 0.6:
        body["logits_processors"] = [rng.choice(PROCESSORS)]
    return body

"""What speculative decoding saves, and what it costs where it fails."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

from ..method import Load, Run, Timing
from ..server import NO_DRAFTS, NO_REUSE, Json, Server, serve
from ..table import Row, Table
from ..text import Prompts, sentences
from .constraints import processor

LARGE, SMALL = "openai-community/gpt2", "distilbert/distilgpt2"

_EDIT = "Draft:\n{}\n\nThe same draft, with its spelling corrected:\n{}"
_BEGUN = 3  # Words of the answer that are given: without them, a small model seldom edits at all.
_PROPERTIES = {
    "mentions_a_built_in_function_by_name": {"type": "boolean"},
    "number_of_exceptions_that_are_described": {"type": "integer", "minimum": 0, "maximum": 9},
    "level_of_experience_expected_of_the_reader": {"enum": ["beginner", "expert"]},
    "would_be_clearer_with_a_worked_example": {"type": "boolean"},
}
_SCHEMA = {
    "type": "object",
    "properties": _PROPERTIES,
    "required": list(_PROPERTIES),
    "additionalProperties": False,
}
_NAMES = [
    f"{body} {subject}"
    for body, subject in product(
        (
            "International Society for the Advancement of",
            "Northern Regional Institute for Applied Research in",
            "Standing Committee on Standards and Good Practice in",
            "Working Group on the History and Future of",
        ),
        (
            "Programming Language Design and Implementation",
            "Numerical Analysis and Scientific Computing",
            "Distributed Systems and Computer Networks",
            "Technical Writing and Software Documentation",
        ),
    )
]


@dataclass(frozen=True)
class Edit:
    load: Load
    original: str


def drafts(run: Run) -> Iterator[Table]:
    prompts, tokens = Prompts(run.model), run.sized(128)
    edits = _edits(prompts, tokens)
    with (
        serve(run.model, NO_REUSE, NO_DRAFTS) as none,
        serve(run.model, NO_REUSE) as default,
        serve(run.model, "--speculate=lookup") as lookup,
        serve(run.model, "--speculate=lookahead") as lookahead,
    ):
        servers = {"none": none, "lookup": lookup, "lookahead": lookahead}
        entrants = {n: lambda edit, s=server: s.time(edit.load) for n, server in servers.items()}
        entrants["prediction"] = lambda edit: default.time(edit.load, prediction=edit.original)
        timings = run.race(partial(next, edits), entrants)
        rows = _gains("copy-editing", timings, {"lookup": 1.8, "prediction": 1.8})

        entrants = {n: partial(s.time, temperature=1.0, seed=0) for n, s in servers.items()}
        timings = run.race(partial(prompts.load, 1, 128, 1, tokens), entrants)
        rows += _gains("sampling, where drafts fail", timings, {"lookup": 1 / 1.05})
        forced = list(_forced_runs(run, prompts, none, default))

    with serve(LARGE) as none, serve(LARGE, "--speculate=draft", f"--draft-model={SMALL}") as draft:
        draw = partial(Prompts(LARGE).load, 1, 128, 1, tokens)
        timings = run.race(draw, {"none": none.time, "draft": draft.time})
    rows += _gains("greedy gpt2, drafted by distilgpt2", timings, {})
    yield Table("Drafts at width 1", f"{tokens} new tokens; the time includes the prompt.", rows)
    yield Table("Constraints as drafts", "Whole outputs at width 4.", forced)


def _edits(prompts: Prompts, tokens: int) -> Iterator[Edit]:
    """Texts no shorter than the output, in which one long word in ten has two letters swapped."""
    source, chance, encode = sentences(), random.Random(0), prompts.tokenizer.encode
    while True:
        words: list[str] = []
        while len(encode(" ".join(words[_BEGUN:]))) < tokens:
            words += next(source).split()
        words = [
            w[:2] + w[3] + w[2] + w[4:] if len(w) > 5 and chance.random() < 0.1 else w
            for w in words
        ]
        prompt = _EDIT.format(" ".join(words), " ".join(words[:_BEGUN]))
        yield Edit(Load([encode(prompt)], 1, tokens), " " + " ".join(words[_BEGUN:]))


def _gains(task: str, timings: Mapping[str, Timing], targets: Mapping[str, float]) -> list[Row]:
    return [
        {
            "Task": task,
            "Drafts": name,
            "Passes": timing.passes,
            "Seconds": timing.seconds,
            "Speed-up": timings["none"].seconds / timing.seconds,
            "At least": targets.get(name, ""),
        }
        for name, timing in timings.items()
    ]


def _forced_runs(run: Run, prompts: Prompts, none: Server, default: Server) -> Iterator[Row]:
    def time(server: Server, fields: Json, prompt: list[int]) -> Timing:
        return server.generate({"prompt": prompt, "beam_width": 4, "max_tokens": 128} | fields)[0]

    constraints = {
        "JSON schema with long keys": processor("json_schema", schema=_SCHEMA),
        "catalog of long names": processor("catalog", entries=_NAMES),
    }
    for name, fields in constraints.items():
        entrants = {"off": partial(time, none, fields), "on": partial(time, default, fields)}
        off, on = run.race(partial(prompts.cut, 32), entrants).values()
        yield {
            "Constraint": name,
            "Passes without drafts": off.passes,
            "With": on.passes,
            "Share, %": 100 * on.passes / off.passes,
            "At most": 60,
            "Speed-up": off.seconds / on.seconds,
        }

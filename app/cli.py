"""The `hornbeam` command. Heavy imports wait until a command needs them."""

import asyncio
import json
import os
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic_core import to_jsonable_python
from rich.console import Console

from ..engine import limits
from ..engine.errors import HornbeamError
from ..engine.frontend.blocking import CONCURRENCY
from .batch import BatchRun, generate_one
from .defaults import Defaults, prompt_fields, with_baseline_texts
from .evaluation.cases import calibrate_cases, check_for_beams, check_for_comparing, read_cases
from .evaluation.plot import check_plot, draw
from .evaluation.rules import other_rules, read_softmax_rules
from .evaluation.searches import evaluate, read_widths
from .flags import flag_of, flags_of, read_settings, request_fields
from .loading import load_in_terminal
from .settings import DEFAULT_MODEL, EngineSettings, Settings
from .terminal import note, printable
from .terminal_tables import comparison_table, evaluation_table, outputs_table, ranking_table
from .wire.generate import GenerateRequest, response_json
from .wire.messages import ChatFields
from .wire.rank import RankRequest, ranking_json

cli = typer.Typer(
    help="Exact ranking of catalogs, and beam search under constraints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's table cuts long flags short.
)
_MODEL_HELP = "A Hub name or a local folder."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
Prompt = Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")]
AsChat = Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")]
Template = Annotated[
    str | None, typer.Option(help="Each prompt, with {} for its text or {column}.", metavar="TEXT")
]
Rank = Annotated[
    str | None, typer.Option(help="The catalog of each line that names none.", metavar="NAME")
]
Calibrate = Annotated[
    bool, typer.Option("--calibrate", help="Use a sample of the file's prompts as the baseline.")
]
Concurrency = Annotated[int, typer.Option(min=1, max=1 << 16, help="Requests open at once.")]
_NOT_FLAGS = ["prompt", "stream", *ChatFields.model_fields]


@cli.command()
@flags_of(Settings)
def serve(
    model: Annotated[
        str | None,
        typer.Argument(help=f"{_MODEL_HELP} [default: {DEFAULT_MODEL}]", metavar="MODEL"),
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model. Each flag is also a variable: --max-queue is HORNBEAM_MAX_QUEUE."""
    from . import process

    process.serve(read_settings(Settings, model=model, **flags))


@cli.command()
@flags_of(EngineSettings)
@flags_of(GenerateRequest, without=_NOT_FLAGS)
def generate(
    model: Model,
    prompt: Prompt,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /generate's JSON.")] = False,
    **flags: Any,
) -> None:
    """Run one request without a server, and print the ranked outputs."""
    fields = request_fields(GenerateRequest, flags)
    request, params = GenerateRequest.read(fields | prompt_fields(prompt, chat)).translate()
    for name in ("logprobs", "prompt_logprobs", "trace"):
        if name in fields and not as_json:
            raise HornbeamError(f"{flag_of(name)} needs --json: the table lacks it.")
    with load_in_terminal(read_settings(EngineSettings, model=model, **flags)) as engine:
        params, result = asyncio.run(generate_one(engine, request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(response_json(model, params, result))))
    else:
        Console().print(outputs_table(result))


@cli.command()
@flags_of(EngineSettings)
@flags_of(RankRequest, without=_NOT_FLAGS)
def rank(
    model: Model,
    prompt: Prompt,
    catalog: Annotated[
        str | None, typer.Option(help="The catalog to rank.", metavar="NAME=FILE")
    ] = None,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /rank's JSON.")] = False,
    **flags: Any,
) -> None:
    """Rank candidates or a catalog without a server, and print the best entries."""
    fields = request_fields(RankRequest, flags)
    if (catalog is None) == ("candidates" not in fields):
        raise HornbeamError("Give either --catalog NAME=FILE, or --candidates for each entry.")
    if catalog is not None:
        fields["catalog"], flags["catalog"] = catalog.partition("=")[0], [catalog]
    fields = with_baseline_texts(fields, None, chat) | prompt_fields(prompt, chat)
    request, params = RankRequest.read(fields).translate()
    with load_in_terminal(read_settings(EngineSettings, model=model, **flags)) as engine:
        result = asyncio.run(engine.rank(request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(ranking_json(model, result))))
    else:
        Console().print(ranking_table(result))


@cli.command()
@flags_of(EngineSettings)
@flags_of(RankRequest, without=["catalog", *_NOT_FLAGS])
@flags_of(GenerateRequest, without=_NOT_FLAGS)
def batch(
    model: Model,
    source: Annotated[
        Path, typer.Argument(help="JSON Lines of requests, a table, or plain text.", metavar="IN")
    ],
    target: Annotated[
        Path, typer.Argument(help="Where the answers go. Its name gives the format.", metavar="OUT")
    ],
    template: Template = None,
    chat: AsChat = False,
    rank: Rank = None,
    calibrate: Calibrate = False,
    resume: Annotated[bool, typer.Option("--resume", help="Go on after an interruption.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit 1 if any line fails.")] = False,
    concurrency: Concurrency = CONCURRENCY,
    **flags: Any,
) -> None:
    """Answer a file line for line. The flags of a request are defaults for every line."""
    fields = request_fields(GenerateRequest, flags) | request_fields(RankRequest, flags)
    defaults = Defaults(fields | _ranking(rank), template, chat)
    _check_calibration(calibrate, fields)
    settings = read_settings(EngineSettings, model=model, **flags)
    tally = BatchRun(settings, source, target, defaults, calibrate).run(concurrency, resume)
    if tally.failed and (strict or not tally.answered):
        raise typer.Exit(1)


@cli.command("eval")
@flags_of(EngineSettings)
@flags_of(RankRequest, without=["catalog", "n", *_NOT_FLAGS])
def evaluate_cases(
    model: Model,
    source: Annotated[
        Path,
        typer.Argument(
            help="/rank requests with `expected`: JSON Lines, or a table.", metavar="CASES"
        ),
    ],
    widths: Annotated[
        list[str] | None, typer.Option(help="Beam widths to compare, as 10,20,50.", metavar="LIST")
    ] = None,
    k: Annotated[
        int, typer.Option("--k", min=1, max=limits.RANK_RESULTS, help="The length of each list.")
    ] = 10,
    template: Template = None,
    chat: AsChat = False,
    rank: Rank = None,
    softmax_over: Annotated[
        list[str] | None,
        typer.Option(
            help="vocabulary, level or catalog. Several are compared with the first.",
            metavar="LIST",
        ),
    ] = None,
    calibrate: Calibrate = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not a table.")] = False,
    plot: Annotated[
        Path | None, typer.Option(help="Also draw a .png, .svg or .pdf.", metavar="FILE")
    ] = None,
    strict: Annotated[
        bool, typer.Option("--strict", help="Exit 1 if any case has a problem.")
    ] = False,
    concurrency: Concurrency = CONCURRENCY,
    **flags: Any,
) -> None:
    """Measure recall, NDCG and MRR at k, for the exact search and for each beam width."""
    settings = read_settings(EngineSettings, model=model, **flags)
    softmax_rules = read_softmax_rules(softmax_over or [])
    fields = request_fields(RankRequest, flags | {"softmax_over": next(iter(softmax_rules), None)})
    defaults = Defaults(fields | _ranking(rank), template, chat)
    beam_widths = read_widths(widths or [], settings.max_beam_width)
    _check_calibration(calibrate, fields | {"widths": beam_widths})
    cases = read_cases(source, defaults.ranking_only_catalog(settings), settings.model, k)
    if beam_widths:
        check_for_beams(source, cases)
    if len(softmax_rules) > 1:
        check_for_comparing(source, cases, softmax_rules[0])
    if plot:
        check_plot(plot)
    with load_in_terminal(settings) as engine:
        if calibrate:
            asyncio.run(calibrate_cases(engine, cases))
        rules = other_rules(cases, softmax_rules)
        evaluation = asyncio.run(evaluate(engine, cases, beam_widths, rules, k, concurrency))
    for problem in evaluation.problems:
        note(f"{source}, line {problem.line}: {problem.message}")
    if as_json:
        print(json.dumps(to_jsonable_python(evaluation)))
    else:
        Console().print(evaluation_table(evaluation))
        if evaluation.comparisons:
            Console().print("", comparison_table(evaluation))
    if plot:
        draw(evaluation, plot)
    if not any(case.is_scored for case in cases) or (strict and evaluation.problems):
        raise typer.Exit(1)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # The terminal's encoding may lack some characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        cli()
    except HornbeamError as error:
        sys.exit(f"hornbeam: {printable(error.message)}")


def _check_calibration(calibrate: bool, fields: dict[str, Any]) -> None:
    for name in "baseline", "length_penalty", "widths":
        if calibrate and fields.get(name):
            raise HornbeamError(f"--calibrate cannot be used with {flag_of(name)}.")


def _ranking(catalog: str | None) -> dict[str, str]:
    return {} if catalog is None else {"catalog": catalog}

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
from ..engine.errors import HornbeamError, quote
from ..engine.frontend.blocking import CONCURRENCY
from ..engine.recommender import is_recommender_folder
from .batch import BatchRun, generate_one
from .defaults import Defaults, prompt_fields, with_baseline_texts
from .evaluation.command import EvalRun, read_numbers
from .evaluation.plot import check_plot, draw
from .evaluation.rules import read_softmax_rules
from .flags import flag_of, flags_of, read_settings, request_fields
from .imports import import_engine
from .loading import load_in_terminal
from .request_files import RequestFile
from .settings import DEFAULT_MODEL, EngineSettings, Settings
from .terminal import printable
from .terminal_tables import evaluation_tables, outputs_table, ranking_table
from .wire.body import Json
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
_MODEL_HELP = "A Hub name, a local folder or a recommender folder."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
Prompt = Annotated[
    str | None,
    typer.Argument(help="The text to continue, unless --history is given.", metavar="PROMPT"),
]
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
    prompt: Prompt = None,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /generate's JSON.")] = False,
    **flags: Any,
) -> None:
    """Run one request without a server, and print the ranked outputs."""
    fields = request_fields(GenerateRequest, flags)
    request, params = GenerateRequest.read(fields | _prompt(prompt, chat, fields)).translate()
    for name in ("logprobs", "prompt_logprobs", "trace"):
        if name in fields and not as_json:
            raise HornbeamError(f"{flag_of(name)} needs --json: the table lacks it.")
    with load_in_terminal(read_settings(EngineSettings, model=model, **flags)) as loaded:
        params, result = asyncio.run(generate_one(loaded.engine, request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(response_json(model, loaded.version, params, result))))
    else:
        Console().print(outputs_table(result))


@cli.command()
@flags_of(EngineSettings)
@flags_of(RankRequest, without=_NOT_FLAGS)
def rank(
    model: Model,
    prompt: Prompt = None,
    catalog: Annotated[
        str | None, typer.Option(help="The catalog to rank.", metavar="NAME=FILE")
    ] = None,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /rank's JSON.")] = False,
    **flags: Any,
) -> None:
    """Rank candidates or a catalog without a server, and print the best entries."""
    fields = request_fields(RankRequest, flags)
    sources = (catalog is not None) + ("candidates" in fields)
    if sources > 1 or not (sources or is_recommender_folder(model)):
        raise HornbeamError("Give either --catalog NAME=FILE, or --candidates for each entry.")
    if catalog is not None:
        fields["catalog"], flags["catalog"] = catalog.partition("=")[0], [catalog]
    fields = with_baseline_texts(fields, None, chat) | _prompt(prompt, chat, fields)
    request, params = RankRequest.read(fields).translate()
    with load_in_terminal(read_settings(EngineSettings, model=model, **flags)) as loaded:
        result = asyncio.run(loaded.engine.rank(request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(ranking_json(model, loaded.version, result))))
    else:
        Console().print(ranking_table(result))


@cli.command()
@flags_of(EngineSettings)
@flags_of(RankRequest, without=["catalog", "history", *_NOT_FLAGS])
@flags_of(GenerateRequest, without=["history", *_NOT_FLAGS])
def batch(
    model: Model,
    source: Annotated[
        Path, typer.Argument(help="Requests, a table, plain text or interactions.", metavar="IN")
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
    defaults = Defaults(fields | _ranking(rank), template, chat, is_recommender_folder(model))
    _check_calibration(calibrate, fields)
    settings = read_settings(EngineSettings, model=model, **flags)
    tally = BatchRun(settings, source, target, defaults, calibrate).run(concurrency, resume)
    if tally.failed and (strict or not tally.answered):
        raise typer.Exit(1)


@cli.command("eval")
@flags_of(EngineSettings)
@flags_of(RankRequest, without=["catalog", "history", "n", *_NOT_FLAGS])
def evaluate_cases(
    model: Model,
    source: Annotated[
        Path,
        typer.Argument(help="Interactions, or /rank requests with `expected`.", metavar="CASES"),
    ],
    widths: Annotated[
        list[str] | None, typer.Option(help="Beam widths to compare, as 10,20,50.", metavar="LIST")
    ] = None,
    k: Annotated[
        list[str] | None,
        typer.Option("--k", help="The length of each list. Repeatable. [default: 10]", metavar="N"),
    ] = None,
    against: Annotated[
        str | None, typer.Option(help="Another model, to compare case by case.", metavar="MODEL")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="Write each case's result: .jsonl or a table.", metavar="FILE"),
    ] = None,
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
    defaults = Defaults(fields | _ranking(rank), template, chat, is_recommender_folder(model))
    run = EvalRun(
        settings=settings,
        ks=read_numbers(k or [], "--k", limits.RANK_RESULTS) or [10],
        widths=read_numbers(
            widths or [], "--widths", settings.max_beam_width, "the --max-beam-width of "
        ),
        softmax_rules=softmax_rules,
        against=against,
        calibrate=calibrate,
        concurrency=concurrency,
        out=out,
    )
    _check_calibration(calibrate, fields | {"widths": run.widths})
    file = RequestFile(source, defaults.ranking_only_catalog(settings), own="expected")
    if plot:
        check_plot(plot, source)
    evaluation, has_scored = run.run(file)
    if as_json:
        print(json.dumps(to_jsonable_python(evaluation)))
    else:
        for number, table in enumerate(evaluation_tables(evaluation)):
            Console().print(*[""] * bool(number), table)
    if plot:
        draw(evaluation, plot)
    if not has_scored or (strict and evaluation.problems):
        raise typer.Exit(1)


@cli.command(context_settings={"allow_extra_args": True})
def pack(
    context: typer.Context,
    checkpoint: Annotated[
        str,
        typer.Argument(help="A Hub name, a folder, or a T5's state dict.", metavar="CHECKPOINT"),
    ],
    out: Annotated[Path, typer.Argument(help="The new recommender folder.", metavar="OUT")],
    ids: Annotated[Path, typer.Option(help="Each item's tokens or codes.", metavar="FILE")],
    history_items: Annotated[
        int | None,
        typer.Option(help="Keep the newest N items; by default all that fit.", metavar="N"),
    ] = None,
    template: Annotated[
        str | None, typer.Option(help="The prompt, with {} for the history.", metavar="TEXT")
    ] = None,
    separator: Annotated[
        str | None, typer.Option(help="Text between a history's items.", metavar="TEXT")
    ] = None,
    softmax_over: Annotated[
        str | None, typer.Option(help="vocabulary, level or catalog.", metavar="RULE")
    ] = None,
    level_tokens: Annotated[
        list[str] | None,
        typer.Option(help='The name of a code, as "<a_{}>". One for each level.', metavar="TEXT"),
    ] = None,
    first_code_token: Annotated[
        int | None, typer.Option(min=0, help="The token of level 0's code 0.", metavar="N")
    ] = None,
    codebook_size: Annotated[
        int | None, typer.Option(min=1, help="The codes that each level has.", metavar="N")
    ] = None,
    first_id: Annotated[
        int | None, typer.Option(help="The id of an array's first row. [default: 0]", metavar="N")
    ] = None,
) -> None:
    """Make a recommender folder from a checkpoint and its item ids."""
    if context.args and len(level_tokens or ()) != 1:  # Several may follow a single flag.
        raise HornbeamError(f"pack has no use for the argument {quote(context.args[0])}.")
    import_engine()
    from .packing import folder
    from .packing.codebooks import CodeFlags

    patterns = [*(level_tokens or ()), *context.args]
    codes = CodeFlags(patterns, first_code_token, codebook_size)
    asked = {
        "history_items": history_items,
        "template": template,
        "separator": separator,
        "softmax_over": softmax_over,
    }
    given = {name: value for name, value in asked.items() if value is not None}
    for topic, notes in folder.pack(
        folder.Sources(checkpoint, ids, first_id, codes), given, out
    ).items():
        for number, text in enumerate(notes):
            print(f"{'' if number else topic:8}{printable(text)}")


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


def _prompt(text: str | None, as_chat: bool, fields: Json) -> Json:
    if (text is None) == ("history" not in fields) or (text is None and as_chat):
        raise HornbeamError("Give either PROMPT, which --chat may wrap, or --history.")
    return {} if text is None else prompt_fields(text, as_chat)


def _ranking(catalog: str | None) -> dict[str, str]:
    return {} if catalog is None else {"catalog": catalog}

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
from rich.table import Column, Table
from rich.text import Text

from ..engine.errors import HornbeamError
from ..engine.results import Result
from .batch import run_batch
from .flags import flags_of, given, read_settings
from .loading import load_engine
from .settings import DEFAULT_MODEL, EngineSettings, Settings
from .wire.body import parse_json
from .wire.generate import GenerateRequest, response_json
from .wire.messages import ChatFields

cli = typer.Typer(
    help="Beam search under constraints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's table cuts long flags short.
)
_MODEL_HELP = "A Hub name or a local folder."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]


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
@flags_of(GenerateRequest, without=["stream", *ChatFields.model_fields])
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    chat: Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /generate's JSON.")] = False,
    **flags: Any,
) -> None:
    """Run one request without a server, and print the ranked outputs."""
    fields = {name: _field(name, value) for name, value in given(GenerateRequest, flags).items()}
    fields |= {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
    request, params = GenerateRequest.read(fields).translate()
    for name in ("logprobs", "prompt_logprobs", "trace"):
        if name in fields and not as_json:
            raise HornbeamError(f"--{name.replace('_', '-')} needs --json: the table lacks it.")
    with load_engine(read_settings(EngineSettings, model=model, **flags)) as engine:
        result = asyncio.run(engine.generate(request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(response_json(model, params, result))))
    else:
        Console().print(_table(result))


@cli.command()
@flags_of(EngineSettings)
def batch(
    model: Model,
    source: Annotated[Path, typer.Argument(help="JSON Lines of requests.", metavar="IN")],
    target: Annotated[Path, typer.Argument(help="Where the responses go.", metavar="OUT")],
    concurrency: Annotated[int, typer.Option(min=1, help="Requests open at once.")] = 256,
    **flags: Any,
) -> None:
    """Answer a file of /generate requests, line for line. A bad one gets an error line."""
    run_batch(read_settings(EngineSettings, model=model, **flags), source, target, concurrency)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # A model can say more than a terminal can spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        cli()
    except HornbeamError as error:
        sys.exit(f"hornbeam: {_printable(' '.join(error.message.split()))}")


def _field(name: str, value: object) -> object:
    """A flag's value is JSON, unless it is free text or a bare word."""
    if name in ("stop", "prediction", "cache_salt") or isinstance(value, bool):
        return value
    if isinstance(value, list):
        return [_field(name, item) for item in value]
    text = str(value)
    is_word = text[:1].isalpha() and text not in ("true", "false")
    return text if is_word else parse_json(text, f"--{name.replace('_', '-')}")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _table(result: Result) -> Table:
    has_entries = result.outputs[0].entries is not None
    numbers = (Column(header, justify="right") for header in ("#", "score", "logprob"))
    texts = (Column(header, overflow="fold") for header in ("text", "entry")[: 1 + has_entries])
    notes = [] if result.proven is None else [f"{result.proven} proven best."]
    caption = Text(" ".join([*notes, result.warning or ""]))
    table = Table(*numbers, "end", *texts, caption=caption, caption_justify="left", box=None)
    for rank, output in enumerate(result.outputs, 1):
        cells = [str(rank), f"{output.score:.4f}", f"{output.cumulative_logprob:.4f}"]
        cells += [output.finish_reason, repr(output.text)]
        cells += [", ".join(map(repr, output.entries or ()))] * has_entries
        table.add_row(*map(Text, cells))  # `Text` is never read as markup.
    return table

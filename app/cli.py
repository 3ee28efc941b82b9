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

from ..engine.errors import HornbeamError
from .batch import run_batch
from .flags import flags_of, given, read_settings
from .loading import load_engine
from .settings import DEFAULT_MODEL, EngineSettings, Settings
from .terminal import outputs_table, ranking_table
from .wire.body import Json, parse_json
from .wire.generate import GenerateRequest, response_json
from .wire.messages import ChatFields
from .wire.rank import RankRequest, ranking_json

cli = typer.Typer(
    help="Beam search under constraints.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's table cuts long flags short.
)
_MODEL_HELP = "A Hub name or a local folder."
Model = Annotated[str, typer.Argument(help=_MODEL_HELP, metavar="MODEL")]
Prompt = Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")]
AsChat = Annotated[bool, typer.Option("--chat", help="Send PROMPT as a user's message.")]
_ENTRIES_HELP = "Repeat it for each, or give all as one JSON list."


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
    prompt: Prompt,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /generate's JSON.")] = False,
    **flags: Any,
) -> None:
    """Run one request without a server, and print the ranked outputs."""
    fields = {name: _field(name, value) for name, value in given(GenerateRequest, flags).items()}
    request, params = GenerateRequest.read(fields | _prompt(prompt, chat)).translate()
    for name in ("logprobs", "prompt_logprobs", "trace"):
        if name in fields and not as_json:
            raise HornbeamError(f"--{name.replace('_', '-')} needs --json: the table lacks it.")
    with load_engine(read_settings(EngineSettings, model=model, **flags)) as engine:
        result = asyncio.run(engine.generate(request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(response_json(model, params, result))))
    else:
        Console().print(outputs_table(result))


@cli.command()
@flags_of(EngineSettings)
@flags_of(RankRequest, without=ChatFields.model_fields)
def rank(
    model: Model,
    prompt: Prompt,
    candidates: Annotated[
        list[str] | None, typer.Option(help=f"An entry to rank. {_ENTRIES_HELP}", metavar="TEXT")
    ] = None,
    catalog: Annotated[
        str | None, typer.Option(help="The catalog to rank.", metavar="NAME=FILE")
    ] = None,
    include: Annotated[
        list[str] | None, typer.Option(help=f"An id to keep. {_ENTRIES_HELP}", metavar="ID")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(help=f"An id to leave out. {_ENTRIES_HELP}", metavar="ID")
    ] = None,
    chat: AsChat = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print /rank's JSON.")] = False,
    **flags: Any,
) -> None:
    """Rank candidates or a catalog without a server, and print the best entries."""
    if (catalog is None) == (not candidates):
        raise HornbeamError("Give either --catalog NAME=FILE, or --candidates for each entry.")
    fields = {name: _field(name, value) for name, value in given(RankRequest, flags).items()}
    lists = {"candidates": candidates, "include": include, "exclude": exclude}
    fields |= {name: _entries(name, values) for name, values in lists.items() if values}
    if catalog is not None:
        fields["catalog"], flags["catalog"] = catalog.partition("=")[0], [catalog]
    request, params = RankRequest.read(fields | _prompt(prompt, chat)).translate()
    with load_engine(read_settings(EngineSettings, model=model, **flags)) as engine:
        result = asyncio.run(engine.rank(request, params))
    if as_json:
        print(json.dumps(to_jsonable_python(ranking_json(model, result))))
    else:
        Console().print(ranking_table(result))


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


def _prompt(text: str, as_chat: bool) -> Json:
    return {"messages": [{"role": "user", "content": text}]} if as_chat else {"prompt": text}


def _entries(name: str, values: list[str]) -> object:
    """Each value is text, such as 007 or true, unless a single one holds them all as JSON."""
    is_json = len(values) == 1 and values[0].startswith(("[", "{"))
    return parse_json(values[0], f"--{name}") if is_json else values


def _field(name: str, value: object) -> object:
    """A flag's value is JSON, unless it is free text or a bare word."""
    if name in ("stop", "prediction", "prefix", "cache_salt") or isinstance(value, bool):
        return value
    if isinstance(value, list):
        return [_field(name, item) for item in value]
    text = str(value)
    is_word = text[:1].isalpha() and text not in ("true", "false")
    return text if is_word else parse_json(text, f"--{name.replace('_', '-')}")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

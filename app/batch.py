"""`hornbeam batch`: a file of requests to a file of responses, in order."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from pydantic_core import to_json
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ..engine.errors import HornbeamError, InvalidRequest, LoadError, quote
from .errors import UnknownModel, error_json
from .files import read_rows
from .loading import load_engine
from .settings import EngineSettings
from .wire.body import parse_line
from .wire.generate import GenerateRequest, response_json

if TYPE_CHECKING:
    from ..engine.worker import Engine

Answer = tuple[bytes, bool]  # a line of the output, and whether it is an error


def run_batch(settings: EngineSettings, source: Path, target: Path, concurrency: int) -> None:
    # All that can fail early does so before the model loads, and before OUT is emptied.
    rows = list(read_rows(source))
    if target.exists() and target.samefile(source):
        raise LoadError(f"{target} is the input. Write the responses to another file.")
    console = Console(stderr=True)
    try:
        target.open("ab").close()
        with load_engine(settings) as engine, target.open("wb") as file:
            answers = _answer_all(engine, settings.model, rows, concurrency)
            errors = asyncio.run(_write(answers, len(rows), file, console))
    except OSError as error:
        raise LoadError(f"Cannot write {target}: {error.strerror}.") from error
    console.print(f"{len(rows) - errors} answered, {errors} failed.")


async def _write(
    answers: AsyncIterator[Answer], total: int, file: BinaryIO, console: Console
) -> int:
    errors = 0
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as bar:
        task = bar.add_task("Generating", total=total)
        async for line, failed in answers:
            file.write(line + b"\n")
            file.flush()  # An interrupted batch keeps what it finished.
            errors += failed
            bar.advance(task)
    return errors


async def _answer_all(
    engine: "Engine", model: str, rows: Iterable[tuple[int, str]], concurrency: int
) -> AsyncIterator[Answer]:
    """Finished answers queue behind a slow one, so that the engine stays full meanwhile."""
    room = asyncio.Semaphore(concurrency)
    tasks: deque[asyncio.Task[Answer]] = deque()
    for number, row in rows:
        await room.acquire()
        tasks.append(asyncio.create_task(_answer(engine, model, number, row)))
        tasks[-1].add_done_callback(lambda _: room.release())
        while tasks[0].done():
            yield tasks.popleft().result()
    while tasks:
        yield await tasks.popleft()


async def _answer(engine: "Engine", model: str, number: int, row: str) -> Answer:
    try:
        request = GenerateRequest.read(parse_line(row))
        if request.stream:
            raise InvalidRequest("stream has no meaning in a batch. Leave it out.", "stream")
        if request.model not in (None, model):
            raise UnknownModel(f"This batch runs {model}, not {quote(request.model)}.", "model")
        prompt, params = request.translate()
        return to_json(response_json(model, params, await engine.generate(prompt, params))), False
    except HornbeamError as error:
        return to_json(error_json(error) | {"line": number}), True

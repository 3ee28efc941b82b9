"""The OpenAI routes."""

import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastapi import APIRouter, Request, Response

from ...engine.errors import InvalidRequest
from ...engine.params import Prompt
from ...engine.results import Result, TokenLogprob
from ...engine.tokenizer.tools import ToolSupport
from ..wire.body import ERROR_EVENT, Json, event
from ..wire.choices import ChatChoices, Choices, CompletionChoices, Echo
from ..wire.generate import progress_size
from ..wire.openai import ChatRequest, CompletionRequest, Translation
from ..wire.response_writer import ResponseWriter
from ..wire.responses import ResponsesRequest
from .jobs import Jobs
from .tokens import run_tokenizer
from .transport import DONE, CurrentService, JsonRoute, as_events, event_response, json_response

if TYPE_CHECKING:
    from ...engine.engine import Engine

router = APIRouter(prefix="/v1", route_class=JsonRoute, tags=["OpenAI"])
_STARTED = int(time.time())
_BYTES_OF_A_VALUE = 16


@router.post("/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    """OpenAI's completions, with the fields of /generate as extras."""
    jobs = Jobs(request)
    model, asked = jobs.service.model_name(body.model), body.translate()
    if body.echo:
        jobs.engine.vocabulary.require_tokenizer("echo")
    await _submit(jobs, asked)
    echoes = []
    if body.echo:
        # A prompt that may have been cut is echoed as the model read it.
        read = jobs.prompt_ids
        shown = body.prompts if body.truncate_prompt_tokens is None else read
        echoes = await run_tokenizer(partial(_echoes, jobs.engine, shown, read), jobs.prompt_tokens)
    choices = CompletionChoices(model, body, asked, body.logprobs is not None, echoes)
    return await _answer(jobs, asked.prompts, choices)


@router.post("/chat/completions")
async def chat(body: ChatRequest, request: Request) -> Response:
    """OpenAI's chat completions, with the fields of /generate as extras."""
    jobs = Jobs(request)
    model, asked = jobs.service.model_name(body.model), await _submit_turn(jobs, body, request)
    choices = ChatChoices(model, body, asked, body.logprobs)
    return await _answer(jobs, asked.prompts, choices)


@router.post("/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    """OpenAI's responses, without stored state, and with the fields of /generate as extras."""
    jobs = Jobs(request)
    model = jobs.service.model_name(body.model)
    with body.own_names():
        asked = await _submit_turn(jobs, body, request)
    writer = ResponseWriter(model, body, asked, jobs.engine.vocabulary)
    echo_size = len(await request.body()) // _BYTES_OF_A_VALUE  # for echoed tools and instructions
    if body.stream:
        request.scope[ERROR_EVENT] = writer.error
        return event_response(_response_events(jobs, writer, echo_size))
    [result] = await jobs.results()
    size = jobs.size_of([result]) + echo_size
    return await json_response(partial(writer.response, result), size)


@router.get("/models")
async def models(service: CurrentService) -> Json:
    """The model, under each of its served names."""
    names = service.settings.model_names
    return {"object": "list", "data": [await model(name, service) for name in names]}


@router.get("/models/{name:path}")
async def model(name: str, service: CurrentService) -> Json:
    service.model_name(name)
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "hornbeam",
        "max_model_len": service.engine.info.context,
    }


async def _submit(jobs: Jobs, asked: Translation) -> None:
    try:
        await jobs.submit(asked.prompts, asked.params)
    except InvalidRequest as error:
        raise asked.restate(error) from None


async def _submit_turn(
    jobs: Jobs, body: ChatRequest | ResponsesRequest, request: Request
) -> Translation:
    if body.tools:  # Probing the chat template and rewriting each schema can be slow.
        vocabulary, size = jobs.engine.vocabulary, len(await request.body())
        asked = await run_tokenizer(lambda: body.translate(vocabulary.tool_support), size)
    else:
        asked = body.translate(ToolSupport())
    await _submit(jobs, asked)
    return asked


def _echoes(
    engine: "Engine", prompts: Sequence[str | list[int]], read: list[list[int]]
) -> list[Echo]:
    vocabulary, echoes = engine.vocabulary, []
    for prompt, ids in zip(prompts, read, strict=True):
        text = prompt if isinstance(prompt, str) else vocabulary.decode_prompt(prompt)
        # An encoder's tokens get no log-probabilities, and may be of another vocabulary.
        first = 0 if vocabulary.has_encoder else ids[0]
        token = TokenLogprob(first, vocabulary.label(first), vocabulary.bytes_of(first), 0.0)
        echoes.append(Echo(text, token))
    return echoes


async def _answer(jobs: Jobs, prompts: Sequence[Prompt], choices: Choices) -> Response:
    if choices.request.return_token_ids:
        choices.prompt_ids = jobs.prompt_ids
        choices.echo_size += choices.request.n * jobs.prompt_tokens
    if choices.request.prompt_logprobs is not None:
        choices.echo_size += 4 * choices.request.n * jobs.prompt_tokens
    if not choices.request.stream:
        results = await jobs.results()
        size = jobs.size_of(results) + choices.echo_size
        return await json_response(lambda: choices.response(results), size)
    if choices.request.counts_as_it_streams:
        choices.prompt_tokens = jobs.prompt_tokens
    return event_response(_events(jobs, choices, several=len(prompts) > 1))


async def _events(jobs: Jobs, choices: Choices, several: bool) -> AsyncIterator[bytes]:
    usages, params = [], choices.params
    async for prompt, update in jobs.events():
        if isinstance(update, Result):
            usages.append(update.usage)
            chunks, size = choices.endings(prompt, update, several), jobs.size_of([update])
        else:
            chunks = filter(None, map(partial(choices.progress, prompt), update))
            size = progress_size(params, update)
        async for piece in as_events(chunks, size + choices.echo_size):
            yield piece
    yield (
        event(choices.usage(usages)) + DONE
        if choices.request.stream_options.include_usage
        else DONE
    )


async def _response_events(
    jobs: Jobs, writer: ResponseWriter, echo_size: int
) -> AsyncIterator[bytes]:
    async for piece in as_events(writer.opening(), echo_size):
        yield piece
    async for _, update in jobs.events():
        if isinstance(update, Result):
            events, size = writer.ending(update), jobs.size_of([update]) + echo_size
        else:
            events, size = writer.progress(update), progress_size(writer.params, update)
        async for piece in as_events(events, size):
            yield piece

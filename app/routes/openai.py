"""The OpenAI routes."""

import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from fastapi import APIRouter, Response

from ...engine.params import Prompt
from ...engine.results import Result, TokenLogprob
from ..wire.body import Json, event
from ..wire.choices import ChatChoices, Choices, CompletionChoices, Echo
from ..wire.generate import progress_size, response_size
from ..wire.openai import ChatRequest, CompletionRequest
from .jobs import CurrentJobs, Jobs
from .tokens import run_tokenizer
from .transport import DONE, CurrentService, JsonRoute, as_events, event_response, json_response

if TYPE_CHECKING:
    from ...engine.worker import Engine

router = APIRouter(prefix="/v1", route_class=JsonRoute, tags=["OpenAI"])
_STARTED = int(time.time())


@router.post("/completions")
async def completions(
    body: CompletionRequest, service: CurrentService, jobs: CurrentJobs
) -> Response:
    """OpenAI's completions, with the fields of /generate as extras."""
    model, params = service.model_name(body.model), body.params()
    if body.echo:
        jobs.engine.vocabulary.require_tokenizer("echo")
    await jobs.submit(body.prompts, params)
    echoes = []
    if body.echo:
        size = sum(map(len, body.prompts))
        echoes = await run_tokenizer(partial(_echoes, jobs.engine, body.prompts), size)
    choices = CompletionChoices(model, body, params, body.logprobs is not None, echoes)
    return await _answer(jobs, body.prompts, choices)


@router.post("/chat/completions")
async def chat(body: ChatRequest, service: CurrentService, jobs: CurrentJobs) -> Response:
    """OpenAI's chat completions, with the fields of /generate as extras."""
    model = service.model_name(body.model)
    prompt, params, call = body.translate()
    await jobs.submit([prompt], params)
    return await _answer(jobs, [prompt], ChatChoices(model, body, params, body.logprobs, call))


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


def _echoes(engine: "Engine", prompts: Sequence[str | list[int]]) -> list[Echo]:
    vocabulary, echoes = engine.vocabulary, []
    for prompt in prompts:
        text = prompt if isinstance(prompt, str) else vocabulary.decode_prompt(prompt)
        # An encoder's tokens get no log-probabilities, and may be of another vocabulary.
        first = 0 if vocabulary.has_encoder else vocabulary.encode_prompt(prompt)[0]
        token = TokenLogprob(first, vocabulary.label(first), vocabulary.bytes_of(first), 0.0)
        echoes.append(Echo(text, token))
    return echoes


async def _answer(jobs: Jobs, prompts: Sequence[Prompt], choices: Choices) -> Response:
    if not choices.request.stream:
        results = await jobs.results()
        size = response_size(choices.params, results) + choices.echo_size
        return await json_response(lambda: choices.response(results), size)
    if choices.request.counts_as_it_streams:
        choices.prompt_tokens = jobs.prompt_tokens
    return event_response(_events(jobs, choices, several=len(prompts) > 1))


async def _events(jobs: Jobs, choices: Choices, several: bool) -> AsyncIterator[bytes]:
    usages, params = [], choices.params
    async for prompt, update in jobs.events():
        if isinstance(update, Result):
            usages.append(update.usage)
            chunks, size = choices.endings(prompt, update, several), response_size(params, [update])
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

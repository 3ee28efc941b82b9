"""Hornbeam's own generation routes: `/generate` and `/processors`."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import asdict
from functools import partial

from fastapi import APIRouter, Request, Response

from ...engine.params import Params
from ...engine.results import Result
from ..wire.body import Json
from ..wire.generate import (
    GenerateRequest,
    GenerateResponse,
    progress_json,
    progress_size,
    response_json,
)
from .jobs import Jobs
from .transport import DONE, CurrentService, JsonRoute, as_events, event_response, json_response

router = APIRouter(route_class=JsonRoute, tags=["Generate"])


@router.post("/generate", response_model=GenerateResponse)
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Beam search, greedy search or sampling, under any logits processors."""
    jobs = Jobs(request)
    model = jobs.service.model_name(body.model)
    prompt, params = body.translate()
    await jobs.submit([prompt], params)
    params = jobs.params
    if body.stream:
        return event_response(_events(jobs, model, params))
    [result] = await jobs.results()
    response = partial(response_json, model, jobs.model_version, params, result)
    return await json_response(response, jobs.size_of([result]))


@router.get("/processors")
async def processors(service: CurrentService) -> Json:
    """Each processor's name, description, and JSON Schema of arguments."""
    return {"processors": [asdict(info) for info in service.engine.processors.describe()]}


async def _events(jobs: Jobs, model: str, params: Params) -> AsyncIterator[bytes]:
    async for _, update in jobs.events():
        if isinstance(update, Result):
            values: Iterable[object] = [response_json(model, jobs.model_version, params, update)]
            size = jobs.size_of([update])
        else:
            values = map(partial(progress_json, params), update)
            size = progress_size(params, update)
        async for piece in as_events(values, size):
            yield piece
    yield DONE

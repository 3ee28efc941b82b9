"""The most probable entries of a catalog, exactly."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ..wire.rank import RankRequest, RankResponse, ranking_json, ranking_size
from .jobs import Jobs
from .transport import JsonRoute, json_response

router = APIRouter(route_class=JsonRoute, tags=["Rank"])


@router.post("/rank", response_model=RankResponse)
async def rank(body: RankRequest, request: Request) -> Response:
    """The true best entries of a catalog or a list, with probabilities and no width to choose."""
    jobs = Jobs(request)
    model = jobs.service.model_name(body.model)
    result = await jobs.rank(*body.translate())
    response = partial(ranking_json, model, jobs.model_version, result)
    return await json_response(response, ranking_size(result) + jobs.entry_values)

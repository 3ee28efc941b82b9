"""The routes for health probes and Prometheus."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...engine.errors import Unavailable
from ..wire.body import Json
from .transport import CurrentService

router = APIRouter(tags=["Operations"])


@router.head("/health", include_in_schema=False)
@router.get("/health")
async def health(service: CurrentService) -> Json:
    """Passes while the model loads and while the server drains. Fails if the engine is lost."""
    if failure := service.failure():
        raise Unavailable(failure)
    return {"status": "ok"}


@router.head("/ready", include_in_schema=False)
@router.get("/ready")
async def ready(service: CurrentService) -> Json:
    """Passes when new requests are served."""
    info = service.engine.info
    return await health(service) | {"device": info.device, "dtype": info.dtype}


@router.get("/metrics", response_class=Response)
async def metrics(service: CurrentService) -> Response:
    """Prometheus text."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

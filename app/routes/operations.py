"""The routes for health probes, Prometheus and reloads."""

from dataclasses import asdict

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ...engine.errors import InvalidRequest, Unavailable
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


@router.post("/reload")
async def reload(request: Request, service: CurrentService) -> Json:
    """Reads the model and the files of the flags again. It answers once the new release serves."""
    if (await request.body()).strip() not in (b"", b"{}"):
        raise InvalidRequest("/reload takes no body. It reads what the server's flags name.")
    release = await run_in_threadpool(service.reload)
    catalogs = list(map(asdict, release.engine.catalogs.list()))
    return {"model_version": release.version, "catalogs": catalogs}


@router.get("/metrics", response_class=Response)
async def metrics(service: CurrentService) -> Response:
    """Prometheus text."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

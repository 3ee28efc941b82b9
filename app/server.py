"""Assembles the ASGI application, for uvicorn and for a Ray Serve replica alike."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from ..engine.errors import InvalidRequest, quote
from .errors import UnknownRoute, WrongMethod
from .middleware.connection import Connection
from .middleware.keys import Keys
from .middleware.reporting import Reporting
from .routes import catalogs, generate, openai, operations, rank, tokens
from .service import Service
from .wire.body import ErrorResponse

_STATIC = Path(__file__).parent / "static"


def create_app(service: Service) -> FastAPI:
    """Builds the app. The caller loads the service, before or after the app starts to answer."""
    settings = service.settings
    middleware = [  # outermost first
        Middleware(Reporting, service),
        Middleware(Keys, settings),
        Middleware(Connection, service),
    ]
    if origins := settings.allow_origin:
        rules: Any = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        middleware.insert(0, Middleware(CORSMiddleware, origins, **rules))
    app = FastAPIOffline(  # /docs then needs no CDN.
        title="Hornbeam",
        summary="A model's best k legal answers",
        version=version("hornbeam"),
        redoc_url=None,
        static_url="/static/docs",
        middleware=middleware,
        lifespan=_watch_engine,
        exception_handlers={HTTPException: _no_route},
        # `Keys` does the checking; this only puts a field for the key on /docs.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if settings.api_key else [],
        responses={"4XX": {"model": ErrorResponse}, "5XX": {"model": ErrorResponse}},
    )
    app.state.service = service
    for module in (rank, generate, openai, catalogs, tokens, operations):
        app.include_router(module.router)
    app.add_route("/", _playground, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC))
    return app


@asynccontextmanager
async def _watch_engine(app: FastAPI) -> AsyncIterator[None]:
    """Notices a hung step even when nobody probes, so that waiting requests get an error."""

    async def watch() -> None:
        while not app.state.service.failure():
            await asyncio.sleep(1)

    task = asyncio.create_task(watch())
    yield
    task.cancel()


async def _playground(request: Request) -> FileResponse:
    return FileResponse(_STATIC / "index.html")


async def _no_route(request: Request, error: HTTPException) -> NoReturn:
    """Re-raises Starlette's error as a Hornbeam error, which `Reporting` turns into a response."""
    path = quote(request.scope["path"])
    if error.status_code == 404:
        raise UnknownRoute(f"There is no route {path}. /docs lists them.")
    if error.status_code == 405:
        raise WrongMethod(f"{path} does not take {request.method}. /docs lists the routes.")
    raise InvalidRequest(error.detail)

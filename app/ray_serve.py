"""Hornbeam on Ray Serve: an engine in each replica, behind the routes of `hornbeam serve`.

Replicas share only their catalogs, through `catalog_dir` or else through the ledger. Any of them
may make a change, and then has the others read it.
"""

import asyncio
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayActorError
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.errors import LoadError, Unavailable, nearest, quote
from .flags import read_settings
from .ledger import Ledger, LedgerStorage
from .logs import log_as_json
from .server import create_app
from .service import Service
from .settings import Settings

if TYPE_CHECKING:  # The ledger's process should not import torch.
    from ..engine.catalog.store import CatalogInfo

log = logging.getLogger(__name__)

_SCRAPE_TIMEOUT = 5  # seconds
_QUIET = {"enable_access_log": False}  # Hornbeam logs each request itself.


def build(args: Mapping[str, Any]) -> Any:
    """Builds the application for `serve run`. `args` are the flags of `hornbeam serve`."""
    for name in args:
        if name in ("host", "port"):
            raise LoadError(f"Ray's proxy does the listening: set {name} in its http_options.")
        if name not in Settings.model_fields:
            raise LoadError(f"{quote(name)} is no setting. {nearest(name, Settings.model_fields)}")
    settings = read_settings(Settings, **args)
    settings.options()  # Contradictory settings fail here, not in every replica.
    ledger = serve.deployment(Ledger, ray_actor_options={"num_cpus": 0}, logging_config=_QUIET)
    replica = serve.deployment(
        serve.ingress()(Replica),
        # Ray's default of 5 would cap the batch. With this, the engine's queue fills first.
        max_ongoing_requests=2 * (settings.max_queue + (settings.max_batch_tokens or 8192)),
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=_QUIET,
    )
    given = settings.model_dump(exclude_unset=True)
    return replica.bind(given, None if settings.catalog_dir else ledger.bind())


class ReplicatedService(Service):
    """Answers a change to a catalog only once every running replica has it."""

    def __init__(self, settings: Settings, ledger: Any | None, replicas: Any) -> None:
        # An engine would claim the folder as its only writer, so `load` opens it as shared instead.
        self._folder = None if settings.catalog_dir_read_only else settings.catalog_dir
        super().__init__(
            settings.model_copy(update={"catalog_dir": None}) if self._folder else settings
        )
        # A node's environment variables may name a folder that `build` did not know of.
        self._ledger, self._replicas = None if settings.catalog_dir else ledger, replicas

    def load(self) -> None:
        super().load()
        if self._folder:
            self.engine.catalogs.versions.open_folder(self._folder, "partner")
        elif self._ledger:
            self.engine.catalogs.versions.open(LedgerStorage(self._ledger), "partner")

    def put_catalog(self, *args: Any, **kwargs: Any) -> "CatalogInfo":
        with self._everywhere():
            return super().put_catalog(*args, **kwargs)

    def patch_catalog(self, *args: Any, **kwargs: Any) -> "CatalogInfo":
        with self._everywhere():
            return super().patch_catalog(*args, **kwargs)

    def delete_catalog(self, name: str) -> None:
        with self._everywhere():
            super().delete_catalog(name)

    @contextmanager
    def _everywhere(self) -> Iterator[None]:
        if self._ledger:  # A ledger that has just restarted first needs the replicas' copies.
            self._refresh_all("Nothing has changed: a replica cannot reach the ledger.")
        self.engine.catalogs.versions.refresh()
        yield
        self._refresh_all("The change has not reached every replica.")

    def _refresh_all(self, failure: str) -> None:
        try:
            for outcome in self._replicas.broadcast("refresh").results(return_exceptions=True):
                if outcome and not isinstance(outcome, RayActorError):  # Skip dead replicas.
                    raise outcome
        except Exception as error:
            log.exception("A replica could not refresh its catalogs")
            raise Unavailable(f"{failure} Send it again.") from error


class Replica:
    """One replica. Ray sends it no request until `__init__` has loaded the model and catalogs."""

    async def __init__(self, given: dict[str, Any], ledger: Any) -> None:  # type: ignore[misc]
        # Environment variables fill in the rest. The proxy's address is not known here, so
        # it counts as public.
        given["host"] = "0.0.0.0"
        settings = Settings(**given)
        settings.require_key_if_public("Ray's proxy")
        log_as_json(settings.log_level)
        sys.setswitchinterval(0.0002)  # as in `process.serve`
        context = serve.get_replica_context()
        self._id: str = context.replica_id.unique_id
        self._replicas = serve.get_deployment_handle(context.deployment, context.app_name)
        self._service = ReplicatedService(settings, ledger, self._replicas)
        await asyncio.to_thread(self._service.load)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service)
        app.router.routes.insert(0, Route("/metrics", self._all_metrics))
        return _WithoutRequestId(app)

    async def check_health(self) -> None:
        if failure := self._service.failure():
            raise Unavailable(failure)

    async def refresh(self) -> None:
        await asyncio.to_thread(self._service.engine.catalogs.versions.refresh)

    async def collect(self) -> list[Metric]:
        metrics = list(self._service.metrics.registry.collect())
        for metric in metrics:
            metric.samples = [
                sample._replace(labels={**sample.labels, "replica": self._id})
                for sample in metric.samples
            ]
        return metrics

    async def _all_metrics(self, request: Request) -> Response:
        """Reports the metrics of all replicas, since a scrape reaches only one of them."""
        reports = await self._replicas.broadcast("collect").results_async(
            timeout_s=_SCRAPE_TIMEOUT, return_exceptions=True
        )
        merged = _Merged([report for report in reports if isinstance(report, list)])
        return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)


@dataclass
class _Merged(Collector):
    reports: list[list[Metric]]

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for metric in (metric for report in self.reports for metric in report):
            family = Metric(metric.name, metric.documentation, metric.type)
            merged.setdefault(metric.name, family).samples += metric.samples
        return merged.values()


@dataclass
class _WithoutRequestId:
    """Removes `X-Request-ID` from responses: Ray's proxy adds the same header again."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
            await send(message)

        await self.app(scope, receive, send_without)

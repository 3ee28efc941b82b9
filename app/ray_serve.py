"""Hornbeam on Ray Serve: an engine in each replica, behind the routes of `hornbeam serve`.

Replicas share only their catalogs, through `catalog_dir` or else through the ledger. Any of them
may make a change, and then has the others read it.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import ray
from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayActorError
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.catalog.storage.base import OtherRelease
from ..engine.errors import HornbeamError, LoadError, StorageError, Unavailable, nearest, quote
from ..engine.options import Options
from .errors import ReloadFailed
from .flags import read_settings
from .ledger import Ledger, LedgerStorage
from .loading import Loaded
from .process import prepare_process
from .server import create_app
from .service import Service
from .settings import Settings

if TYPE_CHECKING:  # The ledger's process should not import torch.
    from ..engine.catalog.store import Catalogs

log = logging.getLogger(__name__)

T = TypeVar("T")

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
    """Answers a change to a catalog, or a reload, only once every running replica has it."""

    def __init__(self, settings: Settings, ledger: Any | None, replicas: Any) -> None:
        super().__init__(settings)
        # A node's environment variables may name a folder that `build` did not know of.
        self._ledger, self._replicas = None if settings.catalog_dir else ledger, replicas
        self._staged: Loaded | None = None
        self._staging = threading.Lock()

    def load(self) -> None:
        def open_catalogs(catalogs: "Catalogs", options: Options) -> None:
            if self._ledger:
                storage = LedgerStorage(self._ledger)
                catalogs.versions.open(storage, "partner", options.reload_at_start)
            else:
                catalogs.open(options, "partner")

        self.releases.load(open_catalogs)

    def reload(self) -> Loaded:
        """No replica swaps until all have loaded the same release."""
        with self.reloading:
            try:
                if len(versions := set(self._broadcast("stage"))) > 1:
                    raise ReloadFailed(
                        f"The replicas read different releases ({', '.join(sorted(versions))}), "
                        "so the old one still serves. Put the same files on every node."
                    )
            except BaseException:
                self._broadcast("unstage")
                raise
            self._broadcast("swap")
            return self.release

    def stage(self) -> str:
        with self._staging:
            self._unstage()
            self._staged = self.releases.stage()
            return self._staged.version

    def unstage(self) -> None:
        with self._staging:
            self._unstage()

    def swap(self) -> None:
        with self._staging:  # A replica that has only just started has nothing staged.
            if staged := self._staged:
                self._staged = None
                self.releases.swap(staged, self.tasks.copy)

    def refresh(self) -> None:
        self._on_either_release(lambda catalogs: catalogs.versions.refresh())

    def change_catalogs(self, change: Callable[["Catalogs"], T]) -> T:
        if self._ledger:  # A ledger that has just restarted first needs the replicas' copies.
            self._refresh_all("Nothing has changed: a replica cannot reach the ledger.")
        self.refresh()
        result = self._on_either_release(change)
        self._refresh_all("The change has not reached every replica.")
        return result

    def _on_either_release(self, work: Callable[["Catalogs"], T]) -> T:
        """If another replica has swapped first, the catalogs are the next release's already."""
        engine = self.engine
        try:
            return super().change_catalogs(work)
        except (OtherRelease, StorageError) as error:
            if not isinstance(error.__cause__ or error, OtherRelease):
                raise
            self.swap()
            if self.engine is engine:
                raise StorageError(error.message) from error
        return super().change_catalogs(work)

    def _unstage(self) -> None:
        if self._staged:
            self._staged.engine.close()
        self._staged = None

    def _refresh_all(self, failure: str) -> None:
        try:
            self._broadcast("refresh")
        except Exception as error:
            log.exception("A replica could not refresh its catalogs")
            raise Unavailable(f"{failure} Send it again.") from error

    def _broadcast(self, method: str) -> list[Any]:
        """Calls a method on every live replica. Raises the first error once all are done."""
        outcomes = self._replicas.broadcast("call", method).results(return_exceptions=True)
        outcomes = [outcome for outcome in outcomes if not isinstance(outcome, RayActorError)]
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


class Replica:
    """One replica. Ray sends it no request until `__init__` has loaded the model and catalogs."""

    async def __init__(self, given: dict[str, Any], ledger: Any) -> None:  # type: ignore[misc]
        # Environment variables fill in the rest. The proxy's address is not known here, so
        # it counts as public.
        given["host"] = "0.0.0.0"
        settings = Settings(**given)
        if settings.device == "auto" and not ray.get_gpu_ids():  # Ray may leave others' visible.
            settings.device = "cpu"
        settings.require_key_if_public("Ray's proxy")
        prepare_process(settings)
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

    async def call(self, method: str) -> object:
        """Returns Hornbeam's errors, which Ray would wrap in its own if they were raised."""
        try:
            return await asyncio.to_thread(getattr(self._service, method))
        except HornbeamError as error:
            return error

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

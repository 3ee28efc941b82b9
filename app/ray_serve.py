"""Hornbeam on Ray Serve: an engine in each replica, behind the routes of `hornbeam serve`.

Replicas share only their catalogs. The ledger and every replica keep the latest change to each,
and `sync` copies it to whichever side lacks it, so any of them may die and come back.
"""

import asyncio
import logging
import pickle
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayActorError
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..engine.errors import HornbeamError, LoadError, Unavailable, UnknownCatalog, nearest, quote
from .flags import read_settings
from .logs import log_as_json
from .server import create_app
from .service import Service
from .settings import Settings

if TYPE_CHECKING:  # The ledger has no use for torch.
    from ..engine.catalog.entries import Entries
    from ..engine.catalog.store import CatalogInfo

log = logging.getLogger(__name__)

_SYNC_PERIOD = 2  # seconds, as are the next two
_LEDGER_TIMEOUT = 60
_SCRAPE_TIMEOUT = 5
_QUIET = {"enable_access_log": False}  # Hornbeam logs each request itself.


def build(args: Mapping[str, Any]) -> Any:
    """The application, for `serve run`. `args` are the flags of `hornbeam serve`."""
    for name in args:
        if name in ("host", "port"):
            raise LoadError(f"Ray's proxy does the listening: set {name} in its http_options.")
        if name not in Settings.model_fields:
            raise LoadError(f"{quote(name)} is no setting. {nearest(name, Settings.model_fields)}")
    settings = read_settings(Settings, **args)
    settings.options()  # Fails here, not in every replica, on a contradiction.
    ledger = serve.deployment(Ledger, ray_actor_options={"num_cpus": 0}, logging_config=_QUIET)
    replica = serve.deployment(
        serve.ingress()(Replica),
        # Ray's default of 5 would cap the batch. With this, the engine's queue fills first.
        max_ongoing_requests=2 * (settings.max_queue + (settings.max_batch_tokens or 8192)),
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=_QUIET,
    )
    return replica.bind(settings.model_dump(exclude_unset=True), ledger.bind())


@dataclass(frozen=True)
class Change:
    name: str
    stamp: int  # Of two changes to one catalog, the one with the greater stamp wins.
    upload: bytes | None = field(repr=False)  # `put_catalog`'s arguments, pickled; None deletes


@dataclass
class Changes:
    """The latest change to each catalog."""

    latest: dict[str, Change] = field(default_factory=dict)

    def stamps(self) -> dict[str, int]:
        return {name: change.stamp for name, change in self.latest.items()}

    def after(self, stamps: Mapping[str, int]) -> list[Change]:
        """Oldest first, so that a deletion makes room before the upload that needed it."""
        newer = (c for name, c in self.latest.items() if c.stamp > stamps.get(name, 0))
        return sorted(newer, key=lambda change: change.stamp)


class Ledger:
    def __init__(self) -> None:
        self._changes = Changes()

    async def compare(self, stamps: Mapping[str, int]) -> tuple[list[Change], dict[str, int]]:
        """What a replica with these stamps lacks, and the ledger's own stamps."""
        return self._changes.after(stamps), self._changes.stamps()

    async def record(self, change: Change) -> None:
        if change.stamp > self._changes.stamps().get(change.name, 0):
            self._changes.latest[change.name] = change


class ReplicatedService(Service):
    """Answers a change to a catalog only once every running replica has it."""

    def __init__(self, settings: Settings, ledger: Any, replicas: Any) -> None:
        super().__init__(settings)
        self._ledger, self._replicas = ledger, replicas
        self._changes = Changes()
        self._changing = threading.Lock()

    def put_catalog(
        self,
        name: str,
        entries: "Entries",
        prefixes: Sequence[str] | None,
        skip_unspellable: bool = False,
    ) -> "CatalogInfo":
        entries = dict(entries) if isinstance(entries, Mapping) else list(entries)
        with self._changing:
            info = super().put_catalog(name, entries, prefixes, skip_unspellable)
            self._note(name, pickle.dumps((entries, prefixes, skip_unspellable)))
        self._publish()
        return info

    def delete_catalog(self, name: str) -> None:
        with self._changing:
            super().delete_catalog(name)
            self._note(name, None)
        self._publish()

    def sync(self) -> None:
        """Blocks."""
        with self._changing:
            answer = self._ledger.compare.remote(self._changes.stamps())
            news, stamps = answer.result(timeout_s=_LEDGER_TIMEOUT)
            for change in news:
                self._apply(change)
            for change in self._changes.after(stamps):
                self._ledger.record.remote(change).result(timeout_s=_LEDGER_TIMEOUT)

    def keep_in_sync(self) -> None:
        """For changes made while this replica was starting, and for a ledger that restarts."""
        while not self.failure():
            try:
                self.sync()
            except Exception as error:
                log.warning("Cannot reach the ledger of catalogs: %s", type(error).__name__)
            time.sleep(_SYNC_PERIOD)

    def _note(self, name: str, upload: bytes | None) -> None:
        # Machines' clocks differ, and a change must still beat those that it has seen.
        stamp = max(time.time_ns(), 1 + max(self._changes.stamps().values(), default=0))
        self._changes.latest[name] = Change(name, stamp, upload)

    def _publish(self) -> None:
        try:
            self.sync()
            for outcome in self._replicas.broadcast("sync").results(return_exceptions=True):
                if outcome and not isinstance(outcome, RayActorError):  # The dead need nothing.
                    raise outcome
        except Exception as error:
            log.exception("A change to a catalog did not reach every replica")
            raise Unavailable("The change has not reached every replica. Send it again.") from error

    def _apply(self, change: Change) -> None:
        if change.upload:
            try:
                super().put_catalog(change.name, *pickle.loads(change.upload))
            except HornbeamError as error:
                # Uploads that raced may not fit together. No catalog beats an outdated one.
                log.error("Dropping the catalog %s: %s", change.name, error.message)
                self._drop(change.name)
        else:
            self._drop(change.name)
        self._changes.latest[change.name] = change

    def _drop(self, name: str) -> None:
        with suppress(UnknownCatalog):
            super().delete_catalog(name)


class Replica:
    """Ray sends it no request until the constructor has loaded the model and the catalogs."""

    async def __init__(self, given: dict[str, Any], ledger: Any) -> None:  # type: ignore[misc]
        # This machine's variables fill in the rest. The proxy's address is not known here, so
        # it counts as public, and changing catalogs takes the admin key.
        given["host"] = "0.0.0.0"
        settings = Settings(**given)
        log_as_json(settings.log_level)
        sys.setswitchinterval(0.0002)  # as in `process.serve`
        context = serve.get_replica_context()
        self._id: str = context.replica_id.unique_id
        self._replicas = serve.get_deployment_handle(context.deployment, context.app_name)
        self._service = ReplicatedService(settings, ledger, self._replicas)
        await asyncio.to_thread(self._service.load)
        await self.sync()
        threading.Thread(target=self._service.keep_in_sync, daemon=True).start()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service)
        app.router.routes.insert(0, Route("/metrics", self._all_metrics))
        return _WithoutRequestId(app)

    async def check_health(self) -> None:
        if failure := self._service.failure():
            raise Unavailable(failure)

    async def sync(self) -> None:
        await asyncio.to_thread(self._service.sync)

    async def collect(self) -> list[Metric]:
        metrics = list(self._service.metrics.registry.collect())
        for metric in metrics:
            metric.samples = [
                sample._replace(labels={**sample.labels, "replica": self._id})
                for sample in metric.samples
            ]
        return metrics

    async def _all_metrics(self, request: Request) -> Response:
        """A scrape lands on any one replica, so each must answer for all."""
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
    """Ray's proxy adds the same `X-Request-ID` to each response, which would then have two."""

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
            await send(message)

        await self.app(scope, receive, send_without)

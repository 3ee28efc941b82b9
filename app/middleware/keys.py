"""Checks API keys. Every route is protected unless it is listed here as open."""

import re
from dataclasses import dataclass
from hmac import compare_digest

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ...engine.errors import quote
from ..errors import BadKey, Forbidden
from ..settings import Settings, is_local

_OPEN = ("/health", "/ready", "/", "/docs", "/openapi.json")
_TENANT = "hornbeam.tenant"


def tenant_of(scope: Scope) -> str:
    """Identifies the request's key by its index (or "admin"), never by the secret itself."""
    return str(scope.get(_TENANT, ""))


def changes_catalog(scope: Scope) -> bool:
    return scope["method"] not in ("GET", "HEAD") and _path(scope).startswith("/catalogs")


@dataclass
class Keys:
    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            self._check(scope)
        await self.app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        settings, path = self.settings, _path(scope)
        if path in _OPEN or path.startswith("/static/"):
            return
        is_admin = _bears(scope, settings.admin_key)
        borne = [str(at) for at, key in enumerate(settings.api_key) if _bears(scope, key)]
        if is_admin or borne:
            scope[_TENANT] = "admin" if is_admin else borne[0]
        elif settings.api_key:
            raise BadKey("Send a valid API key in the header 'Authorization: Bearer KEY'.")
        elif not settings.allow_anonymous and (host := _foreign_host(scope)):
            raise Forbidden(
                f"This server has no key, so it answers only under a local Host, not "
                f"{quote(host)}. Start it with --api-key, or with --allow-anonymous."
            )
        if scope["type"] == "http" and not is_admin:
            if changes_catalog(scope):
                self._check_without_admin_key(scope, "changing a catalog")
            elif path.rstrip("/") == "/reload":
                self._check_without_admin_key(scope, "a reload")
                # It has no body, so a page on any site could send it without the browser asking.
                origin = Headers(scope=scope).get("origin")
                if origin and not is_local(_without_port(origin.partition("://")[2])):
                    raise Forbidden("From a web page, a reload needs --admin-key.")

    def _check_without_admin_key(self, scope: Scope, action: str) -> None:
        if self.settings.admin_key:
            raise Forbidden(f"{action.capitalize()} needs the admin key as the bearer token.")
        if not is_local(self.settings.host) or _foreign_host(scope):
            raise Forbidden(
                f"On a non-loopback address or under a Host that is not local, {action} needs "
                "--admin-key."
            )


def _foreign_host(scope: Scope) -> str | None:
    """Returns the first Host or X-Forwarded-Host that is not local, if there is one.

    A proxy, or a web page that uses DNS rebinding, can bring strangers to a loopback port.
    """
    headers = Headers(scope=scope)
    hosts = headers.getlist("host") + headers.getlist("x-forwarded-host")
    return next((host for host in hosts if not is_local(_without_port(host))), None)


def _without_port(host: str) -> str:
    return re.sub(r":\d*$", "", host).strip("[]")


def _path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", "").rstrip("/"))


def _bears(scope: Scope, key: SecretStr | None) -> bool:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    if key is None or scheme.lower() != "bearer":
        return False
    return compare_digest(token.strip().encode("latin-1"), key.get_secret_value().encode())

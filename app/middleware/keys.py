"""Who may call what. A route is closed unless it is listed here."""

from dataclasses import dataclass
from hmac import compare_digest

from pydantic import SecretStr
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import BadKey, Forbidden
from ..settings import Settings

_OPEN = ("/health", "/ready", "/", "/docs", "/openapi.json")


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
        if settings.api_key and not (is_admin or _bears(scope, settings.api_key)):
            raise BadKey("Send a valid API key in the header 'Authorization: Bearer KEY'.")
        if is_admin or scope["type"] != "http" or not changes_catalog(scope):
            return
        if settings.admin_key:
            raise Forbidden("Changing a catalog needs the admin key as the bearer token.")
        if not settings.is_loopback:
            raise Forbidden("On a non-loopback address, changing catalogs needs --admin-key.")


def _path(scope: Scope) -> str:
    return str(scope["path"]).removeprefix(scope.get("root_path", "").rstrip("/"))


def _bears(scope: Scope, key: SecretStr | None) -> bool:
    scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
    if key is None or scheme.lower() != "bearer":
        return False
    return compare_digest(token.strip().encode("latin-1"), key.get_secret_value().encode())

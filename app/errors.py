"""The server's own errors, and the HTTP status and JSON body of every error."""

from typing import Any

from ..engine.errors import HornbeamError


class BadKey(HornbeamError):
    code = "invalid_api_key"


class Forbidden(HornbeamError):
    code = "forbidden"


class UnknownModel(HornbeamError):
    code = "model_not_found"


class UnknownRoute(HornbeamError):
    code = "route_not_found"


class WrongMethod(HornbeamError):
    code = "method_not_allowed"


class BodyTooLarge(HornbeamError):
    code = "body_too_large"


class ReloadFailed(HornbeamError):
    code = "reload_failed"


class TimedOut(HornbeamError):
    code = "timeout"


STATUS = {
    "invalid_request": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "read_only": 403,
    "catalog_not_found": 404,
    "model_not_found": 404,
    "route_not_found": 404,
    "method_not_allowed": 405,
    "reload_failed": 409,
    "body_too_large": 413,
    "no_legal_output": 422,
    "queue_full": 429,
    "internal_error": 500,
    "plugin_error": 500,
    "unavailable": 503,
    "timeout": 504,
    "storage_error": 507,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def status_of(error: HornbeamError) -> int:
    return STATUS.get(error.code, 500)


def error_json(error: HornbeamError) -> dict[str, Any]:
    status = status_of(error)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    message = error.message.encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "code": error.code, "param": error.param}}

"""Everything that can go wrong, each with the code a client sees."""

from collections.abc import Iterable
from difflib import get_close_matches


class HornbeamError(Exception):
    """The message says what to change; `param` names the request field at fault."""

    code = "internal_error"

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class LoadError(HornbeamError):
    """A model, plugin or option that the engine cannot start with."""

    code = "load_error"


class InvalidRequest(HornbeamError):
    code = "invalid_request"


class InvalidEntry(InvalidRequest):
    """A bad catalog entry. `index` lets the reader of a file name the line instead."""

    def __init__(
        self, index: int, reason: str, key: str | None = None, field: str = "entries"
    ) -> None:
        """`key` names the entry in place of its index, if it came in a mapping."""
        super().__init__(f"{field}[{key or index}] {reason}", field)
        self.index = index
        self.reason = reason


class UnknownCatalog(HornbeamError):
    code = "catalog_not_found"


class ReadOnly(HornbeamError):
    """A change to the catalogs of a server that only follows them."""

    code = "read_only"


class StorageError(HornbeamError):
    """A change that could not be stored, and so was not made."""

    code = "storage_error"


class NoLegalOutput(HornbeamError):
    code = "no_legal_output"


class PluginError(HornbeamError):
    code = "plugin_error"


class QueueFull(HornbeamError):
    code = "queue_full"


class Unavailable(HornbeamError):
    """The engine is not running, or had no memory for this step."""

    code = "unavailable"


def quote(value: object, limit: int = 80) -> str:
    """Formats a user's value for an error message: escaped and truncated."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def nearest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the valid names closest to a wrong one."""
    names = sorted(known)
    if close := get_close_matches(name[:100], names):
        return f"Did you mean {' or '.join(close)}?"
    return f"Valid names: {', '.join(names) or 'none'}."

"""Logs as one JSON object a line, each with the id of the request that it is about."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


class JsonFormatter(logging.Formatter):
    """Adds a record's `extra={"fields": {...}}` to its object."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})


def log_as_json(level: str) -> None:
    """Sets up JSON logs. Libraries stay at WARNING: below it, some log what clients sent."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("hornbeam").setLevel(level.upper())
    logging.captureWarnings(True)


def adopt_library_logs() -> None:
    """Removes the plain-text handlers that these two libraries install when they are imported."""
    for logger in map(logging.getLogger, ("transformers", "huggingface_hub")):
        logger.handlers.clear()
        logger.propagate = True

"""An item of `logits_processors`. These read one safely even before it has been checked."""

from collections.abc import Mapping
from typing import Any

Spec = str | Mapping[str, Any]  # a name, or {"name": ..., "args": {...}}
Arguments = Mapping[str, Any]


def name_of(spec: Spec) -> str:
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    return name if isinstance(name, str) else ""


def arguments_of(spec: Spec) -> Arguments:
    args = spec.get("args") if isinstance(spec, Mapping) else None
    return args if isinstance(args, Mapping) else {}

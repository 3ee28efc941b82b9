"""An item of `logits_processors`. These read one safely even before it has been checked."""

from collections.abc import Mapping
from typing import Any

from ..params import RankParams

Spec = str | Mapping[str, Any]  # a name, or {"name": ..., "args": {...}}
Arguments = Mapping[str, Any]


def name_of(spec: Spec) -> str:
    name = spec.get("name") if isinstance(spec, Mapping) else spec
    return name if isinstance(name, str) else ""


def arguments_of(spec: Spec) -> Arguments:
    args = spec.get("args") if isinstance(spec, Mapping) else None
    return args if isinstance(args, Mapping) else {}


def catalog_spec(params: RankParams) -> dict[str, Any]:
    """Returns the `catalog` processor that allows the entries which a ranking is to rank."""
    args = {
        "name": params.catalog,
        "entries": params.candidates,
        "prefix": params.prefix,
        "end": params.end,
        "include": params.include,
        "exclude": params.exclude,
        "filter": params.filter,
        "softmax_over": params.softmax_over or "vocabulary",
    }
    return {"name": "catalog", "args": args}

"""Named catalogs. Plain `def` routes run in a thread, so a build never holds up the loop."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter

from ..wire.body import Body, Items, Json, expects
from .transport import CurrentService, JsonRoute

router = APIRouter(prefix="/catalogs", route_class=JsonRoute, tags=["Catalogs"])


class CatalogUpload(Body):
    entries: Annotated[
        list[Any] | Json, expects("a list of entries, or a mapping from id to entry")
    ]
    """Each a string, token ids, token names, or {"id", and "text", "token_ids" or "tokens"}."""
    prefixes: Items[str] | None = None
    """The prefixes that requests may ask for; by default, none and one space."""
    skip_unspellable: bool = False
    """Leave out the entries that the vocabulary cannot spell, and report them."""


@router.get("")
def list_catalogs(service: CurrentService) -> Json:
    return {"catalogs": [asdict(info) for info in service.engine.catalogs.list()]}


@router.get("/{name}")
def get_catalog(name: str, service: CurrentService) -> Json:
    return asdict(service.engine.catalogs.describe(name))


@router.put("/{name}")
def put_catalog(name: str, body: CatalogUpload, service: CurrentService) -> Json:
    """Creates or replaces a catalog, atomically. Running requests finish on the old one."""
    return asdict(service.put_catalog(name, body.entries, body.prefixes, body.skip_unspellable))


@router.delete("/{name}")
def delete_catalog(name: str, service: CurrentService) -> Json:
    service.delete_catalog(name)
    return {"name": name, "deleted": True}

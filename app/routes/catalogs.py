"""Named catalogs. Plain `def` routes run in a thread, so a build never holds up the loop."""

from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import Field

from ...engine.errors import InvalidRequest, nearest, quote
from ..wire.body import Body, Items, Json, expects
from .transport import CurrentService, JsonRoute, json_response

router = APIRouter(prefix="/catalogs", route_class=JsonRoute, tags=["Catalogs"])

Entries = Annotated[list[Any] | Json, expects("a list of entries, or a mapping from id to entry")]

_PAGE_PARAMETERS = ("id", "limit", "cursor", "search")


class CatalogUpload(Body):
    entries: Entries
    """Each a string, token ids, token names, or an object with one of "text", "token_ids" and
    "tokens", and maybe "id" and "attributes"."""
    prefixes: Items[str] | None = None
    """The prefixes that requests may ask for; by default, none and one space."""
    skip_unspellable: bool = False
    """Leave out the entries that the vocabulary cannot spell, and report them."""


class CatalogPatch(Body):
    upsert: Entries = Field(default=[])
    """Each replaces every entry of its id. One with only "id" and "attributes" merges those in."""
    delete: list[Any] = Field(default=[])
    """Ids. One that the catalog lacks is passed over."""
    skip_unspellable: bool = False
    """Leave out the upserts that the vocabulary cannot spell, and report them."""
    skip_unknown: bool = False
    """Pass over the attributes of ids that the catalog lacks, and report them."""


@router.get("")
def list_catalogs(service: CurrentService) -> Json:
    return {"catalogs": [asdict(info) for info in service.engine.catalogs.list()]}


@router.get("/{name}")
def get_catalog(name: str, service: CurrentService) -> Json:
    return asdict(service.engine.catalogs.describe(name))


@router.get("/{name}/entries")
async def get_entries(
    name: str,
    request: Request,
    service: CurrentService,
    id: Annotated[list[str] | None, Query(description="Only this id's. Repeatable.")] = None,
    limit: Annotated[str | None, Query(description="Entries in a page; 100 by default.")] = None,
    cursor: Annotated[str | None, Query(description="The `next` of the page before.")] = None,
    search: Annotated[
        str | None, Query(description="Words that an entry's id, text or attributes must hold.")
    ] = None,
) -> Response:
    """Entries as they were given, in the catalog's order."""
    for key in request.query_params:
        if key not in _PAGE_PARAMETERS:
            advice = nearest(key, _PAGE_PARAMETERS)
            raise InvalidRequest(f"{quote(key)} is not a known parameter. {advice}", key[:80])
    if limit is not None and not (limit.isdecimal() and len(limit) < 20):
        raise InvalidRequest(f"limit must be a positive integer, not {quote(limit)}.", "limit")
    read, count = service.engine.catalogs.entries, None if limit is None else int(limit)
    page = await run_in_threadpool(read, name, id, limit=count, cursor=cursor, search=search)
    return await json_response(lambda: vars(page), 32 * len(page.entries))


@router.put("/{name}")
def put_catalog(name: str, body: CatalogUpload, service: CurrentService) -> Json:
    """Creates or replaces a catalog, atomically. Running requests finish on the old one."""
    return asdict(service.change_catalogs(lambda catalogs: catalogs.put(name, **dict(body))))


@router.patch("/{name}")
def patch_catalog(name: str, body: CatalogPatch, service: CurrentService) -> Json:
    """Adds, replaces and deletes entries, all or nothing. Running requests do not see it."""
    return asdict(service.change_catalogs(lambda catalogs: catalogs.patch(name, **dict(body))))


@router.delete("/{name}")
def delete_catalog(name: str, service: CurrentService) -> Json:
    service.change_catalogs(lambda catalogs: catalogs.delete(name))
    return {"name": name, "deleted": True}

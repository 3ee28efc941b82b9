"""Finds columns by name, whatever their case and spacing."""

import re
from collections.abc import Callable, Collection, Sequence

from ..errors import InvalidRequest, quote

ITEM_SYNONYMS = (
    "item",
    "item_id",
    "itemid",
    "product",
    "product_id",
    "pid",
    "movieid",
    "asin",
    "sku",
)


def normalized(name: object) -> str:
    """Returns the name in lower case with underscores: `token_ids` for "Token IDs"."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def may_name_ids(name: object) -> bool:
    """Whether the name suggests a column of ids, such as `id`, "Item ID", `movieId` or `sku`."""
    pattern = r"(?i:(.*[\s_-])?id|(item|product)id|sku|asin)|.*[a-z]I[Dd]"
    return re.fullmatch(pattern, str(name).strip()) is not None


def is_surely_id(name: str) -> bool:
    """Whether the name means ids even if the values repeat, as they do for an item's aliases."""
    return normalized(name) in ("id", "item_id")


def one_of(names: Sequence[str], wanted: Collection[str], role: str) -> str | None:
    """Returns the column named `role`, or else the only one with one of the `wanted` names."""
    if role in names:
        return role
    return _only([name for name in names if normalized(name) in wanted], role)


def id_column(names: Sequence[str], is_key: Callable[[str], bool]) -> str | None:
    """Returns the id column: `id`, or else one such as `movieId` that has no gap and no repeat."""
    return one_of(names, ["id"], "id") or _only(
        [n for n in names if may_name_ids(n) and (is_surely_id(n) or is_key(n))], "id"
    )


def item_column(names: Sequence[str], is_key: Callable[[str], bool]) -> str | None:
    """Like `id_column`, for a table that is known to have a row for each item."""
    named = one_of(names, ["id"], "id") or one_of(names, ITEM_SYNONYMS, "id")
    return named or id_column(names, is_key)


def _only(fitting: list[str], role: str) -> str | None:
    if len(fitting) > 1:
        listed = " and ".join(map(quote, fitting[:5]))
        message = f"The columns {listed} could each be the {role}. Name the right one {role}."
        raise InvalidRequest(message, "entries")
    return fitting[0] if fitting else None

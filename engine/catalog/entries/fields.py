"""Which of a table's columns hold the entries and their ids."""

from collections.abc import Callable, Sequence

from ...errors import InvalidRequest, quote
from ...tables.names import id_column, item_column, may_name_ids, one_of

CONTENT_FIELDS = ("text", "token_ids", "tokens")
FIELDS = ("id", *CONTENT_FIELDS)
TEXT_SYNONYMS = ("label", "labels", "name", "title", "entry", "entity", "class", "category")


def find_fields(
    names: Sequence[str],
    is_key: Callable[[str], bool],
    needs_content: bool = True,
    has_sure_names: bool = True,
) -> dict[str, str]:
    """Maps each field that the table has to its column's name. `is_key` is as for `id_column`.

    `needs_content` is false for a patch, whose rows may have only ids and attributes.
    `has_sure_names` is false for a CSV file, which may lack its header.
    """
    found = {field: one_of(names, [field], field) for field in CONTENT_FIELDS}
    if needs_content and not any(found.values()):
        is_alone = has_sure_names and len(names) == 1 and not may_name_ids(names[0])
        found["text"] = names[0] if is_alone else one_of(names, TEXT_SYNONYMS, "text")
    find_id = id_column if needs_content or any(found.values()) else item_column
    found = {"id": find_id(names, is_key), **found}
    if not any(found[field] for field in (CONTENT_FIELDS if needs_content else FIELDS)):
        wanted = "text, token_ids or tokens" if needs_content else "id"
        message = f"The table has the columns {quote(names, 400)}; it needs {wanted}."
        raise InvalidRequest(message, "entries")
    return {field: name for field, name in found.items() if name is not None}

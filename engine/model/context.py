"""The context length, from the checkpoint's config and --max-context."""

import logging
from typing import Any

from ..errors import LoadError
from .support import T5_FAMILY

log = logging.getLogger(__name__)

_UNSTATED = 4096


def context_length(config: Any, asked: int | None = None) -> int:
    """Returns the context length: `asked` if it is given, and otherwise the checkpoint's.

    `asked` may exceed the checkpoint's length only if positions are relative.
    """
    config = config.get_text_config()
    own: int = (
        getattr(config, "max_position_embeddings", None)
        or getattr(config, "n_positions", None)
        or _UNSTATED
    )
    rope = getattr(config, "rope_parameters", None) or {}
    limit = None if rope or config.model_type in T5_FAMILY else "its table of positions ends"
    for scaling in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # These switch frequencies on a batch's largest position, so one request could change
        # another's result. `dynamic` switches where the stated context ends.
        if (kind := scaling.get("rope_type")) in ("dynamic", "longrope"):
            if kind == "longrope":
                own = min(own, scaling["original_max_position_embeddings"])
            limit = f"{kind} rotary scaling starts"
            if asked is None:
                log.warning("The context is capped at %d tokens, where %s", own, limit)

    if asked is not None and asked > own:
        if limit:
            raise LoadError(f"--max-context {asked} is past {own} tokens, where {limit}")
        if rope:
            log.warning(
                "--max-context %d is past the %d tokens that the checkpoint states. Rotary "
                "positions seldom give good text beyond the length that they were trained on",
                *(asked, own),
            )
    return asked or own

"""What a catalog knows of the release that it belongs to."""

from dataclasses import dataclass, field

from ..entries.rows import Rows


@dataclass(frozen=True)
class Origin:
    """Digests of the checkpoint and of the catalog's two files. None is unknown, or no file."""

    model: str | None = None
    entries: str | None = None
    attributes: str | None = None
    # What those two files held. Beside it, the next release sees what patches have changed.
    rows: Rows | None = field(default=None, compare=False)

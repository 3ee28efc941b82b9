"""Digests that tell one release's files from another's."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .errors import LoadError


def digest_of_file(path: Path) -> str:
    real = path.resolve()
    if real.parent.name == "blobs" and len(real.name) == 64:  # The Hub names it by its SHA-256.
        return real.name
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


def digest_of_files(paths: Iterable[Path]) -> str:
    """Depends on what they hold, and not on where they are."""
    with ThreadPoolExecutor(4) as pool:
        return digest_of(sorted(pool.map(digest_of_file, paths)))


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()

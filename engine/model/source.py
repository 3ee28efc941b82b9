"""Finds files in a folder or a Hub repository, and tells missing ones from unreachable ones.

transformers treats an unreachable file as missing, and goes on without it.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import hf_hub_download, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)

from ..errors import LoadError


@dataclass(frozen=True)
class Source:
    name: str
    revision: str | None = None  # of a Hub repository
    # Each answer costs a round trip to the Hub.
    _found: dict[str, Path | None] = field(default_factory=dict, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_folder(self) -> bool:
        return Path(self.name).is_dir()

    def is_named(self, name: str) -> bool:
        return Path(name).resolve() == Path(self.name).resolve()

    def find(self, *files: str) -> Path | None:
        """Returns the path of the first of `files` that exists, downloading it if necessary."""
        for file in files:
            if file not in self._found:
                self._found[file] = self._fetch(file)
            if path := self._found[file]:
                return path
        return None

    def at_hand(self, file: str) -> Path | None:
        """Like `find`, but asks only the cache of the Hub's files."""
        if self.is_folder:
            return self.find(file)
        cached = try_to_load_from_cache(self.name, file, revision=self.revision)
        return Path(cached) if isinstance(cached, str) else None

    def fetch_all(self, *files: str) -> None:
        """Downloads those of `files` that exist, side by side."""
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.find, files))

    def _fetch(self, file: str) -> Path | None:
        if self.is_folder:
            return path if (path := Path(self.name, file)).is_file() else None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except GatedRepoError as error:
            failure: BaseException = error
        except (HFValidationError, RepositoryNotFoundError, RemoteEntryNotFoundError):
            return None
        except LocalEntryNotFoundError as error:
            failure = error.__cause__ or error
            # A mirror may answer with a bare 404, without the Hub's own error code.
            if isinstance(failure, HfHubHTTPError) and failure.response.status_code == 404:
                return None
        # The cache remembers which files the Hub has reported missing.
        if is_offline_mode() or try_to_load_from_cache(self.name, file, revision=self.revision):
            return None
        raise LoadError(
            f"the Hub did not give {file} of {self}. Try again, or set HF_HUB_OFFLINE=1 if the "
            f"cache holds all its files. The cause: {failure}"
        ) from failure

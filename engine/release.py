"""A release: a checkpoint, and the files of ids and attributes that belong to it."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .catalog.build import check_name
from .catalog.storage.sources import CatalogSource
from .digests import digest_of, digest_of_files
from .errors import InvalidRequest, LoadError, nearest, quote
from .options import Options
from .recommender import DESCRIPTION_FILE, ITEMS, ITEMS_FILE, Recommender


class Release:
    """It is made before any of its files is read, and so can tell if one changed meanwhile."""

    def __init__(
        self,
        model: str,
        options: Options,
        catalogs: Mapping[str, Path] | None = None,
        attributes: Mapping[str, Path] | None = None,
        skip_unspellable: bool = False,
    ) -> None:
        if Path(model).is_symlink() and not Path(model).exists():
            raise LoadError(f"{model} is a link to {Path(model).readlink()}, which does not exist.")
        self.model, self._template = model, options.chat_template
        catalogs, attributes = catalogs or {}, attributes or {}
        folders = filter(None, [model, options.adapter])
        paths = [*catalogs.values(), *attributes.values(), *_files_in(map(Path, folders))]
        self._stamps = {path: _stamp(path) for path in paths}
        self.recommender = Recommender.read(model)
        self.sources = self._find_sources(catalogs, attributes, skip_unspellable)
        self.model_digest: str | None = None
        self._model_files: Sequence[Path] = ()

    def identify(self, checkpoint_files: Sequence[Path]) -> None:
        """Takes the digests, which reads all the files once more."""
        description = [Path(self.model, DESCRIPTION_FILE)] if self.recommender else []
        self._model_files = [*checkpoint_files, *description]
        self.model_digest = digest_of_files(self._model_files)
        self._catalog_digests = {source.name: source.digests for source in self.sources}

    @property
    def version(self) -> str:
        """The `model_version` of responses. It depends on what the files hold, and on no more."""
        return digest_of([self.model_digest, self._catalog_digests, self._template])[:12]

    def check_unchanged(self) -> None:
        """Raises `LoadError` if what was read may be parts of two releases."""
        used = [path for source in self.sources for path in (source.entries, source.attributes)]
        for path in filter(None, [*self._model_files, *used]):
            if path in self._stamps and _stamp(path) != self._stamps[path]:
                raise LoadError(
                    f"{path} changed while it was read. Try again once all is in place."
                )

    def _find_sources(
        self, catalogs: Mapping[str, Path], attributes: Mapping[str, Path], may_skip: bool
    ) -> list[CatalogSource]:
        sources = {}
        if self.recommender:
            sources[ITEMS] = CatalogSource(ITEMS, Path(self.model, ITEMS_FILE), is_packed=True)
        for name, path in catalogs.items():
            try:
                check_name(name)
            except InvalidRequest as error:
                raise LoadError(f"--catalog: {error.message}") from error
            sources[name] = CatalogSource(name, path, skip_unspellable=may_skip)
        for name, path in attributes.items():
            if name not in sources:
                raise LoadError(
                    f"--attributes: There is no catalog {quote(name)} in --catalog or a "
                    f"recommender folder. {nearest(name, sources)}"
                )
            sources[name] = replace(sources[name], attributes=path)
        return list(sources.values())


def _files_in(folders: Iterable[Path]) -> Iterable[Path]:
    for folder in folders:
        with suppress(OSError):  # It is a name on the Hub, whose files never change.
            yield from list(folder.iterdir())


def _stamp(path: Path) -> tuple[int, int, int] | None:
    """It follows links, so it also changes when one of those is pointed elsewhere."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns

"""Builds an engine from settings, and loads the catalog files into it."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from ..engine.catalog.files.catalog_file import CATALOG_SUFFIXES, check_file
from ..engine.errors import HornbeamError, InvalidRequest, LoadError, UnknownCatalog, quote
from ..engine.jit import progress
from ..engine.params import Chat
from ..engine.recommender import Recommender
from ..engine.tables.files import TABLE_SUFFIXES
from .imports import import_engine
from .logs import adopt_library_logs
from .settings import EngineSettings
from .terminal import showing_log

if TYPE_CHECKING:
    from ..engine.catalog.store import CatalogInfo, Catalogs
    from ..engine.engine import Engine

log = logging.getLogger(__name__)


def load_engine(settings: EngineSettings) -> "Engine":
    """Loads the model with its plugins and catalog files. Blocks, and may raise `LoadError`."""
    options = settings.options()
    files, attributes = _paths(settings.catalog), _paths(settings.attributes)
    for path in files.values():
        check_file(path, "a catalog file", CATALOG_SUFFIXES)
    for path in attributes.values():
        check_file(path, "a file of attributes", (".json", ".jsonl", *TABLE_SUFFIXES))

    engine_type = import_engine()  # That takes seconds, so the checks above come first.
    adopt_library_logs()
    if settings.adapter and "model" not in settings.model_fields_set:
        _check_default_base(settings.model, settings.adapter)
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(engine_type(settings.model, options))
        if settings.chat_template:
            _check_template(engine, settings.chat_template)
        catalogs = engine.catalogs
        for info in catalogs.list():
            source = "--catalog-dir" if catalogs.versions.has_stored(info.name) else settings.model
            message = "Catalog %s: %d entries from %s, at version %d"
            log.info(message, info.name, info.entries, source, info.version)
        for name, path in files.items():
            if not _is_superseded(catalogs, name, path):
                _load_catalog(catalogs, name, path, settings.skip_unspellable)
        for name, path in attributes.items():
            if not _is_superseded(catalogs, name, path):
                _join_attributes(catalogs, name, path)
        on_failure.pop_all()
    return engine


def load_in_terminal(settings: EngineSettings) -> "Engine":
    """Like `load_engine`, but shows the progress of a first start."""
    with showing_log(progress.log):
        return load_engine(settings)


def check_model(model: str) -> None:
    """Refuses a model that is sure not to load, without reading its weights."""
    import_engine()
    from ..engine.model.checkpoint import Checkpoint
    from ..engine.model.loading import naming_model

    Recommender.read(model)
    with naming_model(model):
        Checkpoint.find(model, None)


def _check_default_base(model: str, adapter: str) -> None:
    """Checks that the adapter was trained on the default model, which the user did not choose."""
    from ..engine.model.checkpoint import named_base
    from ..engine.model.source import Source

    if (base := named_base(Source(adapter))) and not base.is_named(model):
        raise LoadError(
            f"The adapter {adapter} was trained on {base}, and the default MODEL is {model}. Give "
            "the adapter alone as MODEL, or give its base as MODEL together with --adapter."
        )


def _paths(pairs: list[str]) -> dict[str, Path]:
    return {name: Path(path).expanduser() for name, path in (pair.split("=", 1) for pair in pairs)}


def _is_superseded(catalogs: "Catalogs", name: str, path: Path) -> bool:
    if is_stored := catalogs.versions.has_stored(name):
        message = "Catalog %s: %s is not read, since --catalog-dir has changed or deleted it"
        log.warning(message, name, path)
    return is_stored


def _load_catalog(catalogs: "Catalogs", name: str, path: Path, may_skip: bool) -> None:
    try:
        info = catalogs.preload(name, path, skip_unspellable=may_skip)
    except HornbeamError as error:
        flagged = error.message.replace(". skip_unspellable ", ". --skip-unspellable ")
        raise LoadError(flagged) from error
    _log_catalog(info, path)


def _join_attributes(catalogs: "Catalogs", name: str, path: Path) -> None:
    try:
        unknown = catalogs.preload_attributes(name, path)
    except UnknownCatalog as error:
        raise LoadError(f"--attributes: {error.message}") from error
    log.info("Catalog %s has the attributes %s", name, catalogs.describe(name).attributes)
    if unknown.entries:
        log.warning(
            "Catalog %s: %d rows of %s have unknown ids and were passed over, such as %s",
            *(name, unknown.entries, path, ", ".join(map(quote, unknown.sample))),
        )


def _log_catalog(info: "CatalogInfo", path: Path) -> None:
    """Logs a loaded catalog, with sample tokens to check against the spelling in training."""
    sample = "; ".join(f"{names} after {prefix!r}" for prefix, names in info.sample.items())
    if len({tuple(names) for names in info.sample.values()}) == 1:
        sample = str(next(iter(info.sample.values())))
    log.info(
        "Catalog %s: %d entries from %s. The first has the tokens %s",
        *(info.name, info.entries, path, sample),
    )
    if info.attributes:
        log.info("Catalog %s has the attributes %s", info.name, info.attributes)
    if info.skipped:
        log.warning(
            "Catalog %s: skipped %d of the entries in %s as unspellable, such as %s",
            *(info.name, info.skipped, path, ", ".join(map(quote, info.skipped_sample))),
        )


def _check_template(engine: "Engine", path: Path) -> None:
    """Checks that the chat template is valid Jinja. It is free to reject the sample chat."""
    try:
        engine.vocabulary.encode_prompt(Chat([{"role": "user", "content": "Hello"}]))
    except InvalidRequest as error:
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise LoadError(f"{path}, line {cause.lineno}: {cause.message}") from error

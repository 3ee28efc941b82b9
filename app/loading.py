"""Builds an engine from settings, and loads the catalog files into it."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from ..engine.errors import InvalidRequest, LoadError, quote
from ..engine.jit import progress
from ..engine.params import Chat
from .catalog_files import CatalogFile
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
    pairs = (pair.split("=", 1) for pair in settings.catalog)
    files = {name: CatalogFile(Path(path).expanduser()) for name, path in pairs}

    engine_type = import_engine()  # That takes seconds, so the checks above come first.
    adopt_library_logs()
    if settings.adapter and "model" not in settings.model_fields_set:
        _check_default_base(settings.model, settings.adapter)
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(engine_type(settings.model, options))
        if settings.chat_template:
            _check_template(engine, settings.chat_template)
        for info in engine.catalogs.list():
            message = "Catalog %s: %d entries from --catalog-dir, at version %d"
            log.info(message, info.name, info.entries, info.version)
        for name, file in files.items():
            _load_catalog(engine.catalogs, name, file, settings.skip_unspellable)
        on_failure.pop_all()
    return engine


def load_in_terminal(settings: EngineSettings) -> "Engine":
    """Like `load_engine`, but shows the progress of a first start."""
    with showing_log(progress.log):
        return load_engine(settings)


def _check_default_base(model: str, adapter: str) -> None:
    """Checks that the adapter was trained on the default model, which the user did not choose."""
    from ..engine.model.checkpoint import named_base
    from ..engine.model.source import Source

    if (base := named_base(Source(adapter))) and not base.is_named(model):
        raise LoadError(
            f"The adapter {adapter} was trained on {base}, and the default MODEL is {model}. Give "
            "the adapter alone as MODEL, or give its base as MODEL together with --adapter."
        )


def _load_catalog(catalogs: "Catalogs", name: str, file: CatalogFile, may_skip: bool) -> None:
    if catalogs.versions.has_stored(name):
        message = "Catalog %s: %s is not read, since --catalog-dir has a later change or deletion"
        log.warning(message, name, file.path)
        return
    try:
        info = catalogs.preload(name, file.entries(), skip_unspellable=may_skip)
    except InvalidRequest as error:
        raise file.explain(error) from error
    _log_catalog(info, file.path)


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

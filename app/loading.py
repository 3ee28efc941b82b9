"""Loads the release that the settings name: the model, and its catalogs."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from jinja2 import TemplateSyntaxError

from ..engine.catalog.files.catalog_file import CATALOG_SUFFIXES, check_file
from ..engine.errors import InvalidRequest, LoadError
from ..engine.jit import progress
from ..engine.kernels.host import free_memory
from ..engine.options import Options
from ..engine.params import Chat
from ..engine.recommender import Recommender
from ..engine.tables.files import TABLE_SUFFIXES
from .imports import import_engine
from .logs import adopt_library_logs
from .settings import EngineSettings
from .terminal import showing_log

if TYPE_CHECKING:
    from ..engine.catalog.store import Catalogs
    from ..engine.engine import Engine
    from ..engine.release import Release


@dataclass(frozen=True)
class Loaded:
    """A release that is in memory."""

    engine: "Engine"
    version: str  # the `model_version` of its responses

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()


def load_release(
    settings: EngineSettings,
    open_catalogs: Callable[["Catalogs", Options], None] | None = None,
    beside: "Engine | None" = None,
) -> Loaded:
    """Loads the model with its plugins and catalogs. Blocks, and may raise `LoadError`.

    `beside` is the engine of the last release, which goes on serving meanwhile.
    """
    options = settings.options()
    files, attributes = _paths(settings.catalog), _paths(settings.attributes)
    for path in files.values():
        check_file(path, "a catalog file", CATALOG_SUFFIXES)
    for path in attributes.values():
        check_file(path, "a file of attributes", (".json", ".jsonl", *TABLE_SUFFIXES))

    engine_type = import_engine()  # That takes seconds, so the checks above come first.
    from ..engine.release import Release

    adopt_library_logs()
    release = Release(settings.model, options, files, attributes, settings.skip_unspellable)
    if settings.adapter and "model" not in settings.model_fields_set:
        _check_default_base(settings.model, settings.adapter)
    if beside:
        # The cache keeps its size. What is free while two releases are in memory is no guide.
        options = replace(options, cache_tokens=beside.stats().cache_tokens)
        _check_memory(release, options)
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(engine_type(release, options))
        if settings.chat_template:
            _check_template(engine, settings.chat_template)
        if open_catalogs:
            open_catalogs(engine.catalogs, options)
        else:
            engine.catalogs.open(options)
        on_failure.pop_all()
    return Loaded(engine, release.version)


def load_in_terminal(settings: EngineSettings) -> Loaded:
    """Shows the progress of a first start. The catalogs then stay at one version."""
    with showing_log(progress.log):
        loaded = load_release(settings)
    loaded.engine.catalogs.versions.watcher.stop(wait=True)
    return loaded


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


def _check_memory(release: "Release", options: Options) -> None:
    """Refuses a release in advance, since running out of memory would end the whole process."""
    from ..engine.model.loading import bytes_to_load

    needed = bytes_to_load(release.model, options)
    needed += sum(source.bytes_to_read for source in release.sources)
    if needed > (free := free_memory()):
        raise LoadError(
            f"Loading it takes about {needed >> 20} MiB of memory, and {max(0, free) >> 20} are "
            "free beside the release that serves. Give the server more, or restart it."
        )


def _paths(pairs: list[str]) -> dict[str, Path]:
    return {name: Path(path).expanduser() for name, path in (pair.split("=", 1) for pair in pairs)}


def _check_template(engine: "Engine", path: Path) -> None:
    """Checks that the chat template is valid Jinja. It is free to reject the sample chat."""
    try:
        engine.vocabulary.encode_prompt(Chat([{"role": "user", "content": "Hello"}]))
    except InvalidRequest as error:
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise LoadError(f"{path}, line {cause.lineno}: {cause.message}") from error

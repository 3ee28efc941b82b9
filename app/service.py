"""An engine's life in a server: loading, serving, draining."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from ..engine.errors import InvalidRequest, LoadError, Unavailable, nearest, quote
from ..engine.params import Chat
from .catalog_files import CatalogFile
from .errors import UnknownModel
from .logs import adopt_library_logs
from .metrics import Metrics
from .settings import EngineSettings, Settings

if TYPE_CHECKING:
    from ..engine.processors.catalogs import CatalogInfo
    from ..engine.worker import Engine


def load_engine(settings: EngineSettings) -> "Engine":
    """The model with its plugins and catalog files. Blocks, and raises `LoadError`."""
    options = settings.options()
    pairs = (pair.split("=", 1) for pair in settings.catalog)
    files = {name: CatalogFile(Path(path).expanduser()) for name, path in pairs}

    from ..engine.worker import Engine  # torch takes seconds to import

    adopt_library_logs()
    with ExitStack() as on_failure:
        engine = on_failure.enter_context(Engine(settings.model, options))
        if settings.chat_template:
            _check_template(engine, settings.chat_template)
        for name, file in files.items():
            try:
                engine.catalogs.put(name, file)
            except InvalidRequest as error:
                raise file.explain(error) from error
        on_failure.pop_all()
    return engine


def _check_template(engine: "Engine", path: Path) -> None:
    """A template may refuse this one chat, but must be Jinja."""
    try:
        engine.vocabulary.encode_prompt(Chat([{"role": "user", "content": "Hello"}]))
    except InvalidRequest as error:
        if isinstance(cause := error.__cause__, TemplateSyntaxError):
            raise LoadError(f"{path}, line {cause.lineno}: {cause.message}") from error


class Service:
    """Everything that the routes share."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.draining = False
        self.open_requests = 0
        self._engine: Engine | None = None

    def load(self) -> None:
        """Blocks. Until it returns, `/health` passes and the model's routes answer 503."""
        engine = load_engine(self.settings)
        engine.on_step = self.metrics.batch_rows.observe
        self.metrics.watch(engine.stats)
        self._engine = engine

    def close(self) -> None:
        """Blocks until the engine's current step ends. Open requests get an error."""
        if self._engine:
            self._engine.close()

    @property
    def engine(self) -> "Engine":
        """The engine, for a new request."""
        if self.draining:
            raise Unavailable("The server is shutting down.")
        if self._engine is None:
            raise Unavailable("The model is still loading. Wait for /ready.")
        return self._engine

    def failure(self) -> str | None:
        """Why the engine will never serve again, if so."""
        return self._engine.check_health(self.settings.step_timeout) if self._engine else None

    def model_name(self, asked: str | None) -> str:
        """The name that responses carry, if a request may ask for `asked`."""
        names = self.settings.model_names
        if asked is not None and asked not in names:
            raise UnknownModel(f"Unknown model {quote(asked)}. {nearest(asked, names)}", "model")
        return names[0]

    # Catalogs change only through these two, so that replicas can pass a change on. Both block.

    def put_catalog(
        self, name: str, entries: Iterable[object], prefixes: Sequence[str] | None
    ) -> "CatalogInfo":
        return self.engine.catalogs.put(name, entries, prefixes)

    def delete_catalog(self, name: str) -> None:
        self.engine.catalogs.delete(name)

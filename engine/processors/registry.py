"""Processors by name: the built-ins, and the plugins from options and entry points."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ..errors import InvalidRequest, LoadError, nearest, quote
from . import arguments
from .bans import BadWords, BanTokens, NoRepeatNgram
from .base import Processor, Setting
from .grammar.constraints import GRAMMARS
from .in_catalog import InCatalog
from .plugins import NAMED_SHAPES, Plugin, parameters_of
from .prefix import ForcePrefix
from .require import Require
from .specs import Spec, arguments_of, name_of

_BUILT_INS: dict[str, Callable[..., Processor]] = {
    "bad_words": BadWords,
    "ban_tokens": BanTokens,
    "catalog": InCatalog,
    "force_prefix": ForcePrefix,
    "no_repeat_ngram": NoRepeatNgram,
    "require": Require,
    **GRAMMARS,
}
_PARAM = "logits_processors"


@dataclass(frozen=True)
class ProcessorInfo:
    name: str
    description: str
    arguments: arguments.Schema


class _BuiltIn:
    def __init__(self, make: Callable[..., Processor]) -> None:
        self._make = make
        self.description = inspect.getdoc(make) or ""
        self.arguments = arguments.describe(parameters_of(make)[1:])

    def build(self, setting: Setting, args: Mapping[str, Any]) -> Processor:
        return self._make(setting, **args)


class Registry:
    def __init__(self, plugins: Mapping[str, object]) -> None:
        self._kinds: dict[str, _BuiltIn | Plugin] = {
            name: _BuiltIn(make) for name, make in sorted(_BUILT_INS.items())
        }
        points = entry_points(group="hornbeam.processors")
        installed = [(point.name, _target_of(point)) for point in points]
        for name, target in [*installed, *plugins.items()]:
            if name in self._kinds:
                raise LoadError(f"Cannot load the plugin {name}: that name is taken.")
            self._kinds[name] = Plugin(name, target)

    def describe(self) -> list[ProcessorInfo]:
        kinds = self._kinds.items()
        return [ProcessorInfo(name, kind.description, kind.arguments) for name, kind in kinds]

    def check(self, given: Spec) -> Spec:
        """All that is known before it is built, which may take long.

        Returns `given`, or a copy if some argument had to be made a plain value.
        """
        spec: Mapping[str, Any] = {"name": given} if isinstance(given, str) else given
        name, args = spec.get("name"), {} if spec.get("args") is None else spec["args"]
        if not isinstance(name, str) or not isinstance(args, Mapping) or {*spec} - {"name", "args"}:
            raise InvalidRequest('A processor is a name, or {"name": ..., "args": {...}}.', _PARAM)
        if name not in self._kinds:
            message = f"There is no processor {quote(name)}. {nearest(name, self._kinds)}"
            raise InvalidRequest(message, _PARAM)
        try:
            checked = arguments.check(self._kinds[name].arguments, args)
        except InvalidRequest as error:
            raise InvalidRequest(f"{name}: {error.message}", _PARAM) from error
        return given if checked is args else {"name": name, "args": checked}

    def build(self, spec: Spec, setting: Setting) -> Processor:
        """Of a `spec` that has passed `check`."""
        name = name_of(spec)
        try:
            processor = self._kinds[name].build(setting, arguments_of(spec))
        except InvalidRequest as error:
            raise InvalidRequest(f"{name}: {error.message}", _PARAM) from error
        processor.name = name
        return processor


def is_constraint(spec: Spec) -> bool:
    """Whether it says which whole outputs are legal."""
    return name_of(spec) in ("catalog", "force_prefix", "require", *GRAMMARS)


def _target_of(point: EntryPoint) -> str:
    """An entry point's value cannot hold an @, so it names a shape as an extra: `[numpy]`."""
    # `EntryPoint.extras` would split a name at its hyphen.
    extras = point.value.partition("[")[2].rstrip("] ").replace("_", "-").split(",")
    shapes = [f"@{extra}" for extra in map(str.strip, extras) if extra in NAMED_SHAPES]
    return f"{point.module}:{point.attr}{''.join(shapes)}"

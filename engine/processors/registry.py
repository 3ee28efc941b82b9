"""Processors by name: the built-ins, and the plugins from options and entry points."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from ..errors import InvalidRequest, LoadError, nearest, quote
from . import arguments
from .bans import BadWords, BanTokens, NoRepeatNgram
from .base import Constraint, Processor, Setting
from .grammar.constraints import Grammar, JsonSchema, Regex
from .in_catalog import InCatalog
from .plugins import NAMED_SHAPES, Plugin, parameters_of
from .prefix import ForcePrefix
from .require import Require
from .specs import Arguments, Spec, arguments_of, name_of

_BUILT_INS: dict[str, type[Processor]] = {
    "bad_words": BadWords,
    "ban_tokens": BanTokens,
    "catalog": InCatalog,
    "force_prefix": ForcePrefix,
    "grammar": Grammar,
    "json_schema": JsonSchema,
    "no_repeat_ngram": NoRepeatNgram,
    "regex": Regex,
    "require": Require,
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
        """Checks all that can be checked before it is built, which may take long.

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
        """`spec` must have passed `check`."""
        name = name_of(spec)
        try:
            processor = self._kinds[name].build(setting, arguments_of(spec))
        except InvalidRequest as error:
            raise InvalidRequest(f"{name}: {error.message}", _PARAM) from error
        processor.name = name
        return processor


def kind_of(spec: Spec) -> type[Processor]:
    """Returns the class that says what a processor needs. A plugin has the base class's needs."""
    return _BUILT_INS.get(name_of(spec), Processor)


def constraint_kind(spec: Spec) -> type[Constraint] | None:
    """Returns the processor's class, if it says which whole outputs are legal."""
    return kind if issubclass(kind := kind_of(spec), Constraint) else None


def by_kind(specs: Sequence[Spec]) -> dict[type[Processor], dict[int, Arguments]]:
    """Returns the arguments of each kind's processors, by their index in `specs`."""
    kinds: dict[type[Processor], dict[int, Arguments]] = {}
    for at, spec in enumerate(specs):
        kinds.setdefault(kind_of(spec), {})[at] = arguments_of(spec)
    return kinds


def _target_of(point: EntryPoint) -> str:
    """An entry point's value cannot hold an @, so it names a shape as an extra: `[numpy]`."""
    # `EntryPoint.extras` would split a name at its hyphen.
    extras = point.value.partition("[")[2].rstrip("] ").replace("_", "-").split(",")
    shapes = [f"@{extra}" for extra in map(str.strip, extras) if extra in NAMED_SHAPES]
    return f"{point.module}:{point.attr}{''.join(shapes)}"

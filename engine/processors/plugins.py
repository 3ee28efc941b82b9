"""Loads a plugin, and works out its shape and arguments, once."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import InvalidRequest, LoadError, PluginError, nearest, quote
from . import adapters, arguments
from .base import Processor, Setting

# The shapes that a signature cannot tell from another. A target names one, as in `module:f@numpy`.
NAMED_SHAPES = ("numpy", "tensorrt", "tensorrt-torch")
_Shape = Callable[[str, Any, Setting, bool], adapters.Adapter]


class Plugin:
    def __init__(self, name: str, target: object) -> None:
        self._name = name
        self._target: Any
        try:
            self._target, named = _resolve(target) if isinstance(target, str) else (target, "")
            self._adapter, parameters = _inspect(self._target, named)
        except (Exception, SystemExit) as error:
            kind = "" if isinstance(error, LoadError) else f"{type(error).__name__}: "
            reason = " ".join(f"{kind}{error}".split())
            raise LoadError(f"Cannot load the plugin {name}: {reason}") from error
        self._tokenizer_parameter = next((p for p in parameters if p.name == "tokenizer"), None)
        self.arguments = arguments.describe([p for p in parameters if p.name != "tokenizer"])
        self.description = inspect.cleandoc(self._target.__doc__ or "").split("\n\n")[0]

    def build(self, setting: Setting, args: Mapping[str, Any]) -> Processor:
        if parameter := self._tokenizer_parameter:
            if setting.vocabulary.tokenizer is None and parameter.default is parameter.empty:
                raise InvalidRequest("it needs a tokenizer, and this model has none.")
            args = {**args, "tokenizer": setting.vocabulary.tokenizer}
        plugin = owner = self._target
        if inspect.isclass(plugin):
            try:
                plugin = owner = plugin(**args)
            except (ValueError, TypeError) as error:  # How a constructor refuses its arguments.
                raise InvalidRequest(
                    f"it refused its arguments: {quote(str(error), 300)}"
                ) from error
            except (Exception, SystemExit) as error:
                message = f"The plugin {self._name} raised {quote(error, 300)}."
                raise PluginError(message, "logits_processors") from error
        elif args:
            plugin = partial(plugin, **args)
        lowers = getattr(owner, "only_lowers_scores", False) is True
        return self._adapter(self._name, plugin, setting, lowers)


def parameters_of(target: Any) -> list[inspect.Parameter]:
    try:
        signature = inspect.signature(target, eval_str=True)
    except NameError:  # An annotation names something imported only for type checkers.
        signature = inspect.signature(target)
    return list(signature.parameters.values())


def _resolve(target: str) -> tuple[Any, str]:
    """Imports a target. Returns the function or class, and the shape that it names, if any."""
    source, _, rest = target.rpartition(":")
    attribute, at, named = rest.partition("@")
    if not source:
        raise LoadError(f"{quote(target)} is neither module:attr nor file.py:attr")
    if at and named not in NAMED_SHAPES:
        raise LoadError(f"there is no shape {quote(named)}. {nearest(named, NAMED_SHAPES)}")
    found: Any = (
        _run_file(Path(source).resolve())
        if source.endswith(".py")
        else importlib.import_module(source)
    )
    for part in attribute.split("."):
        found = getattr(found, part)
    return found, named


@cache
def _run_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"hornbeam_plugin_{abs(hash(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _inspect(target: Any, named: str) -> tuple[_Shape, list[inspect.Parameter]]:
    """Returns the plugin's shape, and the parameters that a request may fill."""
    is_class = inspect.isclass(target)
    if all(hasattr(target, method) for method in ("initial", "advance", "apply")) and not named:
        return adapters.NativeShape, parameters_of(target) if is_class else []

    call = parameters_of(target.__call__)[1:] if is_class else parameters_of(target)
    positional = [p for p in call if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = [parameter.name for parameter in positional]
    required = sum(parameter.default is parameter.empty for parameter in positional)
    # Parameter names decide the shape where they can. Their count is not enough, since a function's
    # own arguments follow the shape's.
    if len(names) < 2:
        raise LoadError("its signature is none of the supported shapes; see docs/processors.md")
    shape: _Shape
    takes_client_id = len(names) > 4 and (is_class or "client" in names[4])
    if named == "numpy":
        shape, count = adapters.NumpyShape, 2
    elif named and len(names) < 4:
        raise LoadError(f"@{named} calls it with req_id, logits, token_ids, stream_ptr")
    elif not named and (
        len(names) < 4 or ("req" not in names[0] and ("ids" in names[0] or required < 3))
    ):
        shape, count = adapters.TransformersShape, 2
    else:
        shape = partial(adapters.TensorRtShape, layout=named, takes_client_id=takes_client_id)
        count = 4 + takes_client_id
    if is_class and required > count:
        raise LoadError(f"its __call__ needs {required} arguments, which fits no supported shape")
    return shape, parameters_of(target) if is_class else call[count:]

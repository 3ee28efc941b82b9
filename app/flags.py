"""Makes Typer's options from a pydantic model, so that a field is defined only once."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from ..engine.errors import LoadError
from .wire.body import explain

Command = TypeVar("Command", bound=Callable[..., None])
S = TypeVar("S", bound=BaseSettings)


def flags_of(
    model: type[BaseModel], panel: str, without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Adds an option for each field to a command, which receives them as `**flags`."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*signature.parameters, *without}
        options = [
            _option(name, field, panel)
            for name, field in model.model_fields.items()
            if name not in taken
        ]
        command.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
        return command

    return add


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags for this model that were on the command line, as text."""
    return {k: v for k, v in flags.items() if k in model.model_fields and v not in (None, [])}


def read_settings(kind: type[S], **flags: Any) -> S:
    """A flag wins over its variable, and that over the default."""
    try:
        return kind(**given(kind, flags))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str(error["loc"][0])
        source = f"--{name.replace('_', '-')} (HORNBEAM_{name.upper()})"
        raise LoadError(explain({**error, "loc": [source]}).message) from invalid


def _option(name: str, field: FieldInfo, panel: str) -> inspect.Parameter:
    """Values stay text, for pydantic to convert; a flag that is not given is None."""
    types = list(_types(field.annotation))
    kind: Any = str
    if field.annotation is bool:
        kind = bool
    elif field.default == []:
        kind = list[str]
    choices = [value for t in types if get_origin(t) is Literal for value in get_args(t)]
    metavar = "N" if int in types or float in types else "JSON" if field.default == {} else "TEXT"
    option = typer.Option(
        help=f"{field.description}{' Repeatable.' if field.default == [] else ''}",
        metavar="|".join(choices)
        if choices and bool not in types
        else None
        if kind is bool
        else metavar,
        show_default=False if field.default in (None, [], {}) else str(field.default).lower(),
        rich_help_panel=panel,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _types(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types(argument)

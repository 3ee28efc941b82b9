"""Makes Typer's options from a pydantic model, so that a field is defined only once."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from types import NoneType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from ..engine.errors import LoadError
from .wire.body import Json, explain, parse_json

Command = TypeVar("Command", bound=Callable[..., None])
S = TypeVar("S", bound=BaseSettings)

ENTRY_LISTS = ("candidates", "include", "exclude", "history")
_TEXT_LISTS = (*ENTRY_LISTS, "baseline")
LIST_OF_PROMPTS = r'\[\s*["\[]'  # how its JSON begins. A prompt such as [MASK] is text.


def flags_of(model: type[BaseModel], without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Adds an option for each field to a command, which receives them as `**flags`."""

    def add(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*signature.parameters, *without}
        options = [
            _option(name, field) for name, field in model.model_fields.items() if name not in taken
        ]
        command.__signature__ = signature.replace(parameters=own + options)  # type: ignore[attr-defined]
        return command

    return add


def given(model: type[BaseModel], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the flags of this pydantic model that were on the command line, still as text."""
    return {k: v for k, v in flags.items() if k in model.model_fields and v not in (None, [])}


def request_fields(model: type[BaseModel], flags: Mapping[str, Any]) -> Json:
    """Returns the given flags as a request's JSON, without --catalog, which loads a file."""
    texts = given(model, {**flags, "catalog": None})
    return {name: read_value(name, model.model_fields[name], text) for name, text in texts.items()}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def read_settings(kind: type[S], **flags: Any) -> S:
    """Builds the settings. A flag overrides its environment variable, and that the default."""
    try:
        return kind(**given(kind, flags))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        name = str(error["loc"][0])
        source = f"{flag_of(name)} (HORNBEAM_{name.upper()})"
        raise LoadError(explain({**error, "loc": [source]}).message) from invalid


def read_value(name: str, field: FieldInfo, text: bool | str | list[str]) -> object:
    """Parses a flag's value as JSON, unless it is free text or a bare word."""
    if isinstance(text, bool) or name == "stop" or is_free_text(field):
        return text
    if isinstance(text, str):
        is_word = text[:1].isalpha() and text not in ("true", "false")
        return text if is_word else parse_json(text, flag_of(name))
    # The flag is repeatable, and a single value may be the whole list. Entries like 007 stay text.
    opening = LIST_OF_PROMPTS if name == "baseline" else r"[\[{]" if name in ENTRY_LISTS else r"\["
    if len(text) == 1 and re.match(opening, text[0]):
        return parse_json(text[0], flag_of(name))
    return text if name in _TEXT_LISTS else [read_value(name, field, item) for item in text]


def is_free_text(field: FieldInfo) -> bool:
    members = get_args(field.annotation)
    bare = (get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in members)
    return list(bare) == [str, NoneType]


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Builds a field's option. Values stay text for pydantic to convert; an absent flag is None."""
    repeats = field.default == [] or name in _TEXT_LISTS
    kind: Any = bool if field.annotation is bool else list[str] if repeats else str
    notes = [str(field.description), *["Repeatable."] * repeats]
    notes += ["One JSON list may give them all."] * (name in _TEXT_LISTS)
    if field.default not in (None, [], {}):
        notes.append(f"[default: {str(field.default).lower()}]")
    option = typer.Option(
        help=" ".join(notes), metavar=_metavar(field, repeats), show_default=False
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _metavar(field: FieldInfo, repeats: bool) -> str:
    types = list(_types(field.annotation))
    choices = [value for t in types if get_origin(t) is Literal for value in get_args(t)]
    if choices and bool not in types:
        return "|".join(choices)
    if not repeats and any(get_origin(t) is dict for t in types):
        return "JSON"
    return "N" if (int in types or float in types) and str not in types else "TEXT"


def _types(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _types(argument)

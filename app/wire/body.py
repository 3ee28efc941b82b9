"""Strict JSON in and out, and validation errors that say what to change."""

import gc
from collections.abc import Callable, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator
from pydantic_core import PydanticCustomError, from_json, to_json

from ...engine.errors import InvalidRequest, nearest, quote

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]  # A million bad items make one error.
Neutral = Mapping[str, tuple[object, ...]]
# A key of the request's scope. A route whose stream has its own error event stores a function here
# that builds the event from the usual error JSON.
ERROR_EVENT = "hornbeam.error_event"


def parse_json(text: str | bytes, param: str | None = None) -> Any:
    """Parses JSON, and refuses NaN, Infinity, lone surrogates and nesting deeper than 200."""
    gc.disable()  # The collector would rescan a body of a million lists often, holding the GIL.
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        problem = str(error).replace("at line 1 column", "at column")
        if "recursion" in problem:
            problem = "it nests deeper than 200 levels"
        elif "hex escape" in problem:
            problem = f"a lone surrogate ({problem})"
        elif isinstance(text, bytes) and text.startswith(b"\xef\xbb\xbf"):
            problem = "it starts with a byte order mark"
        elif problem.startswith("expected value"):
            problem += " (NaN, Infinity and unquoted text are not JSON)"
        subject = f"{param} is not valid JSON" if param else "Not valid JSON"
        raise InvalidRequest(f"{subject}: {problem}.", param) from error
    finally:
        gc.enable()


def parse_line(line: str) -> Any:
    try:
        return parse_json(line)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error.message} Write one whole value on each line.") from error


class Named(dict[str, Any]):
    """Data whose server-sent event is named after its `type`."""


def event(data: object) -> bytes:
    """Encodes one server-sent event. Compact JSON has no line breaks, so it fits one data line."""
    return b"%b%b\n\n" % (event_head(data), to_json(data))


def event_head(data: object) -> bytes:
    return b"event: %b\ndata: " % data["type"].encode() if isinstance(data, Named) else b"data: "


def expects(what: str) -> WrapValidator:
    """Gives a union one error, in place of one for each alternative."""

    def validate(value: object, handler: Callable[[object], object]) -> object:
        try:
            return handler(value)
        except ValidationError as error:
            raise ValueError(f"must be {what}") from error

    return WrapValidator(validate)


class Body(BaseModel):
    """A JSON object whose every field takes effect or is refused by name. Null means unset."""

    model_config = ConfigDict(
        strict=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
    # Unsupported fields, each with the values that are accepted because they have no effect.
    neutral: ClassVar[Neutral] = {}
    # Fields that only label a request or echo an earlier answer. Their values are ignored.
    labels: ClassVar[frozenset[str]] = frozenset()
    # Fields of another route, each with what to do instead.
    misplaced: ClassVar[Mapping[str, str]] = {}

    @classmethod
    def read(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise explain(error.errors()[0]) from error

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, data: object) -> object:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        known = _names(cls)
        for name, value in data.items():
            asks_nothing = value is None or name in cls.labels or value in cls.neutral.get(name, ())
            if name in known or asks_nothing:
                continue
            problem = f"is not a known field. {nearest(name, known)}"
            if name in cls.misplaced:
                problem = f"has no meaning on this route. {cls.misplaced[name]}"
            elif name in cls.neutral:
                problem = f"is not supported with the value {quote(value)}. Leave it out."
            raise PydanticCustomError("field", "{problem}", {"name": name, "problem": problem})
        return {name: value for name, value in data.items() if name in known and value is not None}


@cache
def _names(model: type[Body]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


def explain(error: Mapping[str, Any]) -> InvalidRequest:
    """Turns a pydantic error into an `InvalidRequest` that names the field."""
    path = [*error["loc"], *([error["ctx"]["name"]] if error["type"] == "field" else [])]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in path)
    param = "".join(steps).removeprefix(".")
    problem = error["msg"].removeprefix("Value error, ").replace("Input should", "must", 1)
    if error["type"] == "missing":
        problem = "is required"
    joint = ": " if problem[0].isupper() else " "
    end = "" if problem.endswith((".", "?")) else "."
    return InvalidRequest(f"{param or 'The request'}{joint}{problem}{end}", param or None)


class ErrorDetail(BaseModel):
    message: str
    type: str
    code: str
    param: str | None


class ErrorResponse(BaseModel):
    error: ErrorDetail

"""Turns a line of a file into a request. The command's flags fill in the fields that it lacks."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from ..engine.errors import InvalidRequest, LoadError, quote
from .errors import UnknownModel
from .flags import flag_of
from .settings import EngineSettings
from .wire.body import Json, parse_line
from .wire.generate import GenerateRequest
from .wire.rank import RankRequest

Request = TypeVar("Request", GenerateRequest, RankRequest)
Kind = type[GenerateRequest] | type[RankRequest]

FIELDS = GenerateRequest.model_fields | RankRequest.model_fields
_RANKED = ("catalog", "candidates")
_ONLY_GENERATE = GenerateRequest.model_fields.keys() - {*RankRequest.model_fields, "stream"}


def read_object(row: str) -> Json:
    """Parses a line's JSON object, and drops null fields, which count as unset."""
    if not isinstance(line := parse_line(row), dict):
        raise InvalidRequest("The request must be a JSON object.")
    return {name: value for name, value in line.items() if value is not None}


def prompt_fields(text: str, as_chat: bool, template: str | None = None) -> Json:
    text = (template or "{}").replace("{}", text)
    return {"messages": [{"role": "user", "content": text}]} if as_chat else {"prompt": text}


def with_baseline_texts(fields: Json, template: str | None, as_chat: bool) -> Json:
    """Makes a prompt of each text in a `baseline`, just as the command does of the request's."""

    def as_prompt(text: str) -> object:
        [prompt] = prompt_fields(text, as_chat, template).values()
        return prompt

    if not isinstance(items := fields.get("baseline"), list):
        return fields
    return fields | {"baseline": [as_prompt(it) if isinstance(it, str) else it for it in items]}


@dataclass(frozen=True)
class Defaults:
    fields: Json
    template: str | None
    as_chat: bool
    recommends: bool = False  # The model is a recommender folder, which has a catalog of its own.
    is_filled: bool = False  # The lines' prompts have been through the template already.

    def __post_init__(self) -> None:
        if all(name in self.fields for name in _RANKED):
            raise LoadError("Give either --rank or --candidates.")
        for kind in GenerateRequest, RankRequest:
            kind.read(self._fields_of(kind))

    def ranking_only_catalog(self, settings: EngineSettings) -> Self:
        """Returns defaults that rank the sole catalog in `settings`, if nothing else is chosen."""
        if self.recommends or len(settings.catalog) != 1 or self.kind_of({}) is RankRequest:
            return self
        name, _, _ = settings.catalog[0].partition("=")
        return replace(self, fields=self.fields | {"catalog": name})

    def kind_of(self, line: Json) -> Kind:
        ranks = any(name in line or name in self.fields for name in _RANKED)
        ranks |= self.recommends and _ONLY_GENERATE.isdisjoint([*line, *self.fields])
        return RankRequest if ranks else GenerateRequest

    def check_used(self, kinds: Collection[Kind]) -> None:
        """Refuses a flag that none of these kinds of request has."""
        for name in self.fields:
            if kinds and not any(name in kind.model_fields for kind in kinds):
                route = "/rank" if name in RankRequest.model_fields else "/generate"
                raise LoadError(
                    f"{flag_of(name)} is a field of {route}, and no line asks for that."
                )

    def request(self, kind: type[Request], line: Json, model: str) -> Request:
        fields = self._fields_of(kind)
        if any(name in line for name in _RANKED):
            fields = {name: value for name, value in fields.items() if name not in _RANKED}
        fields |= self._with_prompt(line)
        request = kind.read(with_baseline_texts(fields, self.template, self.as_chat))
        if request.model not in (None, model):
            raise UnknownModel(f"This command runs {model}, not {quote(request.model)}.", "model")
        return request

    def _fields_of(self, kind: Kind) -> Json:
        return {name: value for name, value in self.fields.items() if name in kind.model_fields}

    def _with_prompt(self, line: Json) -> Json:
        template = None if self.is_filled else self.template
        if template is None and not (self.as_chat and "messages" not in line):
            return line
        if not isinstance(text := line.get("prompt"), str) or "messages" in line:
            flag = "--chat" if template is None else "--template"
            raise InvalidRequest(f"{flag} needs a prompt of text, and no messages.", "prompt")
        others = {name: value for name, value in line.items() if name != "prompt"}
        return others | prompt_fields(text, self.as_chat, template)

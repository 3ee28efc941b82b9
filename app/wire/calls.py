"""Builds the grammar for an answer that may or must be a tool call, and parses the call."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ...engine.errors import InvalidRequest
from ...engine.processors.grammar.schema import as_rule
from ...engine.tokenizer.tools import PLAIN, CallForm, ToolSupport
from .body import Json
from .formats import Format
from .tools import Function, Offer

_BRANCHES = {"$ref", "allOf", "anyOf", "oneOf"}


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON, unless it was cut off


@dataclass(frozen=True)
class Calls:
    """How a tool call is written in an output, and where it may appear."""

    form: CallForm
    is_required: bool
    may_follow_text: bool
    # The name of the one function that must be called. The output is then its arguments alone.
    only: str | None = None

    @staticmethod
    def of(offer: Offer, support: ToolSupport, answer: Format | None) -> "Calls | None":
        """Returns None if no function may be called. `answer` is a non-call answer's format."""
        if not (functions := list(offer.callable.values())):
            return None
        is_required, form = offer.mode == "required", support.form or PLAIN
        if answer and not is_required and not form.marker:  # A call would look like a JSON answer.
            form = PLAIN
        only = functions[0].name if is_required and len(functions) == 1 else None
        return Calls(form, is_required, bool(form.marker) and not (is_required or answer), only)

    @property
    def sign(self) -> str:
        """The text with which the model commits to a call."""
        return "" if self.only else self.form.marker or self.form.opening

    def format(self, offer: Offer, answer: Format | None) -> Format:
        rules, fields = {}, {}  # `fields` maps a schema's grammar rule to its request field.
        for number, (at, function) in enumerate(offer.callable.items()):
            field = fields[f"arguments_{number}"] = f"tools[{at}].{offer.schema_field}"
            with _naming(field):
                rules[function.name] = as_rule(_arguments(function), declared_only=True)
        answer_rule = None
        if answer and not self.is_required:
            fields["answer"] = answer.field
            with _naming(answer.field):
                answer_rule = as_rule(answer.args["schema"])
        if self.only:
            return Format(fields["arguments_0"], "grammar", {"lark": f"start: {rules[self.only]}"})
        return Format("tools", "grammar", {"lark": self._lark(rules, answer_rule)}, fields)

    def parse(self, text: str, is_whole: bool) -> Call | None:
        """Parses `text`, which starts with `sign`. Returns None if it ends before the arguments."""
        if self.only:
            return Call(self.only, text)
        name, found, arguments = text.removeprefix(self.form.opening).partition(self.form.middle)
        if not found:
            return None
        if is_whole:
            return Call(name, arguments.removesuffix(self.form.closing))
        try:  # The cut may have come after the arguments.
            return Call(name, arguments[: json.JSONDecoder().raw_decode(arguments)[1]])
        except (ValueError, RecursionError):
            return Call(name, arguments)

    def _lark(self, arguments: dict[str, str], answer: str | None) -> str:
        form, sign = self.form, _literal(self.sign)
        if self.is_required:
            lines = [f"start: {sign} call"]
        elif answer:
            lines = [f"start: answer | {sign} call", f"answer: {answer}"]
        else:
            # A lazy rule wins as soon as it matches, so no text can run on past the sign.
            before = "TEXT" if self.may_follow_text else r"/[ \t\r\n]*/"
            lines = ["start: TEXT | sign call", f"sign[lazy]: {before} {sign}", "TEXT: /(?s:.*)/"]
        opening = form.opening.removeprefix(self.sign)
        choices = (
            f"{_literal(opening + name + form.middle)} arguments_{at}"
            for at, name in enumerate(arguments)
        )
        lines.append(f"call: ({' | '.join(choices)}) {form.closing and _literal(form.closing)}")
        lines += [f"arguments_{at}: {rule}" for at, rule in enumerate(arguments.values())]
        return "\n".join(lines)


def _arguments(function: Function) -> Json:
    """Returns the arguments' schema, by default an object with only the listed properties."""
    schema = {key: value for key, value in (function.parameters or {}).items() if value is not None}
    if schema.keys() & _BRANCHES:
        return schema
    return {"type": "object", "properties": {}} | schema


@contextmanager
def _naming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{field}: {error.message}", field) from error


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)

"""`hornbeam batch`: a file of requests, prompts or interactions to one of answers, in order."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic_core import to_json

from ..engine.errors import HornbeamError, InvalidRequest, LoadError
from ..engine.frontend.blocking import for_each
from ..engine.params import AnyPrompt, Params, RankParams, nth_seed
from ..engine.results import RankResult, Result
from ..engine.tables.files import TABLE_SUFFIXES
from .batch_files import Answer, AnswerFile, Tally
from .calibration import Calibration
from .defaults import Defaults, Kind, read_object
from .errors import error_json
from .flags import flag_of
from .loading import load_in_terminal
from .request_files import Line, RequestFile
from .settings import EngineSettings
from .terminal import counted, note, showing_progress
from .wire.body import Json
from .wire.generate import GenerateRequest, response_json
from .wire.rank import RankRequest, ranking_json

if TYPE_CHECKING:
    from ..engine.engine import Engine

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_SUFFIXES = (".xlsx", ".xls", ".arrow", ".feather", ".npy", ".pkl", ".gz", ".zip", ".zst")
_OPENS_AN_OBJECT = re.compile(r'\{\s*"')


class BatchRun:
    """All that can fail early does so before OUT is emptied, and mostly before the model loads."""

    def __init__(
        self,
        settings: EngineSettings,
        source: Path,
        target: Path,
        defaults: Defaults,
        calibrate: bool,
    ) -> None:
        self._calibrate = calibrate
        self._calibration: Calibration | None = None
        self._settings, self._target = settings, target
        self._requests = requests = RequestFile(source, defaults, own="id")
        defaults = requests.defaults
        if target.exists() and target.samefile(source):
            raise LoadError(f"{target} is the input. Write the responses to another file.")
        if (suffix := target.suffix.lower()) in _OTHER_SUFFIXES:
            raise LoadError(f"Cannot write {suffix}. OUT may be .jsonl, .csv, .tsv or .parquet.")
        self._reads_text = requests.form == "lines" and _is_text(requests)
        self._reads_prompts = requests.form != "lines" or self._reads_text  # and not whole requests
        self._writes_table = suffix in TABLE_SUFFIXES
        self._writes_text = self._reads_prompts and suffix not in _JSON_SUFFIXES + TABLE_SUFFIXES
        self._count = sum(1 for _ in self._lines())
        if self._reads_prompts and "logits_processors" not in defaults.fields:
            defaults = defaults.ranking_only_catalog(settings)
        self._defaults = defaults
        self._has_failed = False
        self._check_flags()
        # These are known once the model has loaded.
        self._version, self._catalog_versions, self._shared_digest = "", dict[str, int](), b""

    def run(self, concurrency: int, resume: bool) -> Tally:
        # A table is written at the end. Until then, its responses gather beside it.
        name = self._target.name + ".hornbeam-responses" * self._writes_table
        output = AnswerFile(self._target.with_name(name))
        try:
            for path in self._target, output.path:
                path.open("ab").close()
            with load_in_terminal(self._settings) as loaded:
                self._catalog_versions = {c.name: c.version for c in loaded.engine.catalogs.list()}
                self._version = loaded.version
                self._shared_digest = self._digest_of_run()
                if resume:
                    lines = self._lines()
                    output.recover((self._digest(it), partial(self._read_back, it)) for it in lines)
                with output.writing():
                    asyncio.run(self._answer_all(loaded.engine, output, concurrency))
                    if self._writes_table:
                        self._write_table(output.path)
        except OSError as error:
            raise LoadError(f"Cannot write {self._target}: {error.strerror}.") from error
        note(_summary(output.tally))
        return output.tally

    def _lines(self) -> Iterator[Line]:
        """Yields the line of IN for each line of OUT."""
        return (line for line in self._requests if line.text or self._writes_text)

    def _write_table(self, responses: Path) -> None:
        from .answer_tables import write_answers  # Commands start faster without pyarrow.

        def requests() -> Iterator[tuple[int, object]]:
            return ((line.number, self._id(line)) for line in self._lines())

        write_answers(responses, requests, self._count, self._target)
        responses.unlink()

    def _check_flags(self) -> None:
        defaults, fields = self._defaults, self._defaults.fields
        if fields:
            defaults.check_used(set(self._kinds()))
        if self._calibrate and RankRequest not in self._kinds():
            raise LoadError("--calibrate is for rankings, and no line asks for one.")
        for name, harmless in ("n", 1), ("logprobs", None), ("prompt_logprobs", None), ("trace", 0):
            if self._writes_text and fields.get(name, harmless) != harmless:
                raise LoadError(
                    f"{flag_of(name)} needs an OUT that ends in .jsonl, .csv, .tsv or .parquet: a "
                    "line of text holds only the best output."
                )
        if not self._reads_text:
            return
        # Every line makes the same request, so one shows whether the flags fit together.
        if defaults.kind_of({}) is RankRequest:
            defaults.request(RankRequest, {"prompt": "a"}, self._settings.model).translate()
        elif self._settings.catalog and "logits_processors" not in fields:
            raise LoadError("Choose one of the catalogs with --rank NAME.")
        else:
            defaults.request(GenerateRequest, {"prompt": "a"}, self._settings.model).translate()

    def _kinds(self) -> Iterator[Kind]:
        for line in self._lines():
            with suppress(InvalidRequest):  # It will get its error in its turn.
                yield self._defaults.kind_of(self._fields(line))

    def _fields(self, line: Line) -> Json:
        return (
            {"id": line.number, "prompt": line.text} if self._reads_text else read_object(line.text)
        )

    def _id(self, line: Line) -> object:
        try:
            return self._fields(line).get("id")
        except InvalidRequest:
            return None

    def _digest_of_run(self) -> bytes:
        """Digests what every answer depends on. Under --calibrate, that is the whole file."""
        sources = self._version, self._catalog_versions
        texts = [text for _, text in self._lines()] if self._calibrate else []
        return blake2b(to_json([sources, self._defaults, texts])).digest()

    def _digest(self, line: Line) -> str:
        return blake2b(self._shared_digest + line.text.encode(), digest_size=8).hexdigest()

    async def _answer_all(self, engine: "Engine", output: AnswerFile, concurrency: int) -> None:
        async def answer(numbered: tuple[int, Line]) -> None:
            index, line = numbered
            if not output.restore(index, digest := self._digest(line)):
                output.add(index, digest, await self._answer(engine, index, line))
            advance()

        if self._calibrate:
            lines = [line for line in self._lines() if line.text]
            self._calibration = Calibration(engine, lines, self._ranking_of)
        missing = islice(enumerate(self._lines()), output.written, None)
        try:
            with showing_progress("Answering", self._count, output.written) as advance:
                await for_each(missing, answer, concurrency)
        except asyncio.CancelledError:
            note("Interrupted. The same command with --resume goes on from here.")
            raise

    async def _answer(self, engine: "Engine", index: int, line: Line) -> Answer:
        if not line.text:
            return Answer("", is_blank=True)
        model, named = self._settings.model, {}
        try:
            fields = self._fields(line)
            named = {"id": fields.pop("id")} if "id" in fields else {}
            if self._defaults.kind_of(fields) is RankRequest:
                ranking = await self._rank(engine, fields)
                if self._writes_text:
                    return self._as_text(line, _best_entry(ranking), ranking.warning)
                ranked = {**ranking_json(model, self._version, ranking), **named}
                return Answer(to_json(ranked).decode(), is_unproven=_is_unproven(ranked))
            params, result = await self._generate(engine, fields, index)
        except HornbeamError as error:
            return self._failure(line, error, named)
        is_cut = [output.finish_reason == "length" for output in result.outputs]
        if self._writes_text:
            answer = self._as_text(line, result.outputs[0].text, result.warning)
            return replace(answer, cut_off=int(is_cut[0]))
        response = {**response_json(model, self._version, params, result), **named}
        return Answer(to_json(response).decode(), cut_off=sum(is_cut))

    def _ranking_of(self, line: Line) -> tuple[AnyPrompt, RankParams] | None:
        fields = {name: value for name, value in self._fields(line).items() if name != "id"}
        if self._defaults.kind_of(fields) is not RankRequest:
            return None
        return self._defaults.request(RankRequest, fields, self._settings.model).translate()

    async def _rank(self, engine: "Engine", fields: Json) -> RankResult:
        request = self._defaults.request(RankRequest, fields, self._settings.model)
        prompt, params = request.translate()
        if self._calibration:
            params = await self._calibration.apply(prompt, params)
        return await engine.rank(prompt, replace(params, n=1) if self._writes_text else params)

    async def _generate(self, engine: "Engine", fields: Json, index: int) -> tuple[Params, Result]:
        request = self._defaults.request(GenerateRequest, fields, self._settings.model)
        if request.stream:
            raise InvalidRequest("stream has no meaning in a batch. Leave it out.", "stream")
        prompt, params = request.translate()
        if self._reads_prompts:  # An answer takes as many tokens as it needs.
            params = replace(params, default_max_tokens=None)
        if params.seed is not None and "seed" not in fields:  # It is that of --seed.
            params = replace(params, seed=nth_seed(params.seed, index))
        return await generate_one(engine, prompt, params)

    def _as_text(self, line: Line, text: str, warning: str | None) -> Answer:
        if warning:
            self._report(line, warning)
        parts = text.strip().splitlines()
        return Answer(" ".join(filter(None, parts)), is_joined=len(parts) > 1)

    def _failure(self, line: Line, error: HornbeamError, named: Json) -> Answer:
        """Plain text has no place for errors, so all are reported. Of JSON's, only the first is."""
        if self._writes_text or not self._has_failed:
            is_prose = not (self._reads_text or line.text.startswith(("{", "[")))
            self._report(line, error.message + " For plain text, add --template '{}'." * is_prose)
        self._has_failed = True
        if self._writes_text:
            return Answer("", failed=True)
        response = named | error_json(error) | {"line": line.number}
        return Answer(to_json(response).decode(), failed=True)

    def _report(self, line: Line, message: str) -> None:
        note(f"{self._requests.place(line.number, self._id(line))}: {message}")

    def _read_back(self, line: Line, text: str) -> Answer | None:
        """What can be told of an earlier run's answer from OUT alone."""
        if self._writes_text and not line.text:
            return None if text else Answer("", is_blank=True)
        if self._writes_text:
            return Answer(text, failed=not text)
        try:
            response = read_object(text)
        except InvalidRequest:
            return None
        if self._id(line) not in (None, response.get("id")):
            return None
        if response.get("model_version", self._version) != self._version:
            return None
        if response.get("catalog_version") not in (None, *self._catalog_versions.values()):
            return None
        if response.keys().isdisjoint(("outputs", "results", "error")):
            return None
        cut_off = text.count('"finish_reason":"length"')  # Within a string, quotes are escaped.
        return Answer(text, "error" in response, cut_off, _is_unproven(response))


async def generate_one(
    engine: "Engine", prompt: AnyPrompt, params: Params
) -> tuple[Params, Result]:
    """Also returns the parameters as the engine ran them, which decide the response's shape."""
    job = await engine.submit(prompt, params)
    return job.params, await job.result()


def _is_text(lines: RequestFile) -> bool:
    suffix = lines.path.suffix.lower()
    if lines.defaults.template is not None:
        return suffix not in _JSON_SUFFIXES
    return suffix == ".txt" and not any(_OPENS_AN_OBJECT.match(line.text) for line in lines)


def _is_unproven(response: Json) -> bool:
    return "results" in response and response["proven"] < max(1, len(response["results"]))


def _best_entry(ranking: RankResult) -> str:
    if not ranking.results:  # Its warning says why.
        return ""
    entry = ranking.results[0].entry
    return entry if isinstance(entry, str) else to_json(entry).decode()


def _summary(tally: Tally) -> str:
    sentences = [f"{tally.answered} answered, {tally.failed} failed."]
    if tally.cut_off:
        sentences.append(f"{counted(tally.cut_off, 'output')} cut off at max_tokens.")
    if tally.unproven:
        lists = counted(tally.unproven, "list")
        sentences.append(f"Not wholly proven: {lists}. Raise --max-rows, or see their warning.")
    if tally.joined:
        sentences.append(f"Line breaks became spaces in {counted(tally.joined, 'output')}.")
    return " ".join(sentences)

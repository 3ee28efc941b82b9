"""A batch's output, and the journal from which an interrupted batch resumes.

OUT is written in order, so a finished answer may have to wait for a slower one. The journal beside
it takes each answer at once, and is removed when the batch is complete.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pydantic import TypeAdapter, ValidationError

from ..engine.errors import LoadError
from ..engine.tables.files import error_at
from .terminal import note

_START_AGAIN = "Leave out --resume to start again"


@dataclass(frozen=True)
class Answer:
    text: str  # a line of OUT
    failed: bool = False
    cut_off: int = 0  # outputs that ended at `max_tokens`
    is_unproven: bool = False  # a ranking that ended before it had proven its list
    is_joined: bool = False  # Line breaks in the text were replaced by spaces.
    is_blank: bool = False  # The input line was blank.


@dataclass
class Tally:
    answered: int = 0
    failed: int = 0
    cut_off: int = 0
    unproven: int = 0
    joined: int = 0

    def add(self, answer: Answer) -> None:
        self.answered += not (answer.failed or answer.is_blank)
        self.failed += answer.failed
        self.cut_off += answer.cut_off
        self.unproven += answer.is_unproven
        self.joined += answer.is_joined


# A journal record: a line's index in OUT, a digest of all its answer depends on, and the answer.
_RECORD = TypeAdapter(tuple[int, str, Answer])


class AnswerFile:
    """Takes answers in any order and writes them in order. No file changes before `writing`."""

    def __init__(self, path: Path) -> None:
        self.path, self.tally = path, Tally()
        self.written, self._waiting = 0, dict[int, Answer]()
        self._recorded: dict[int, tuple[str, Answer]] = {}  # from the journal, and not yet in OUT
        self._kept_bytes = self._kept_journal_bytes = 0
        self._file: BinaryIO | None = None
        self._journal: BinaryIO | None = None
        real = path.resolve()
        self._journal_path = real.with_name(f"{real.name}.hornbeam-journal")

    def recover(self, expected: Iterable[tuple[str, Callable[[str], Answer | None]]]) -> None:
        """Recovers an earlier run's answers from OUT and the journal, reading the two side by side.

        For each line that OUT will have, `expected` has its digest, and a function for the case
        that the journal lacks it. That returns the `Answer` of a text, or None if the text cannot
        be the line's answer.
        """
        if not self.path.is_file():
            raise LoadError(f"--resume needs OUT to be a file, and {self.path} is none.")
        journal, recorded, remaining = self._read_journal(), self._recorded, iter(expected)
        for index, data in enumerate(_whole_lines(self.path)):
            answer = None
            if following := next(remaining, None):
                digest, read_back = following
                while recorded.get(index, [None])[0] != digest and (record := next(journal, None)):
                    recorded[record[0]] = record[1:]
                if index in recorded:
                    answer = self._take(index, digest)
                else:
                    answer = read_back(data.decode(errors="replace").rstrip("\r\n"))
            if answer is None:
                problem = f"it answers another input, model, catalog or flags. {_START_AGAIN}"
                raise error_at(self.path, f"line {index + 1}", problem)
            self.tally.add(answer)
            self.written, self._kept_bytes = index + 1, self._kept_bytes + len(data)
        recorded |= {index: (digest, answer) for index, digest, answer in journal}

    def restore(self, index: int, digest: str) -> bool:
        """Takes a line's answer from an earlier run's journal. Returns whether there was one."""
        if answer := self._take(index, digest):
            self._put(index, answer)
        return answer is not None

    @contextmanager
    def writing(self) -> Iterator[None]:
        with ExitStack() as files:
            self._file = files.enter_context(self.path.open("ab"))
            if self.path.is_file():  # A pipe or a terminal gets no journal.
                try:
                    self._journal = files.enter_context(self._journal_path.open("ab"))
                except OSError as error:
                    note(
                        f"Cannot write {self._journal_path}: {error.strerror}. An interruption "
                        "will lose the answers that wait for an earlier line."
                    )
                else:
                    self._journal.truncate(self._kept_journal_bytes)
                os.truncate(self.path, self._kept_bytes)
            yield
        if self._journal:
            self._journal_path.unlink()

    def add(self, index: int, digest: str, answer: Answer) -> None:
        if self._journal:
            self._journal.write(_RECORD.dump_json((index, digest, answer)) + b"\n")
            self._journal.flush()
        self._put(index, answer)

    def _take(self, index: int, digest: str) -> Answer | None:
        own, answer = self._recorded.pop(index, (None, None))
        return answer if own == digest else None

    def _put(self, index: int, answer: Answer) -> None:
        assert self._file
        self._waiting[index] = answer
        while following := self._waiting.pop(self.written, None):
            self._file.write(f"{following.text}\n".encode())
            self.tally.add(following)
            self.written += 1
        self._file.flush()

    def _read_journal(self) -> Iterator[tuple[int, str, Answer]]:
        if self._journal_path.exists():
            for number, data in enumerate(_whole_lines(self._journal_path), 1):
                try:
                    record = _RECORD.validate_json(data)
                except ValidationError as error:
                    problem = "it is damaged. Delete this file to go on from OUT alone"
                    raise error_at(self._journal_path, f"line {number}", problem) from error
                self._kept_journal_bytes += len(data)
                yield record


def _whole_lines(path: Path) -> Iterator[bytes]:
    """Yields the complete lines. A last line without a line break was cut off by a kill."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))

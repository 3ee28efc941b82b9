"""What every report has in common."""

import re
import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ..core.request import Request
from ..results import Entry, Timing
from ..tokenizer.vocabulary import Vocabulary

R = TypeVar("R", covariant=True)

_INTEGER = re.compile("0|-?[1-9][0-9]{0,38}")


class Report(ABC, Generic[R]):
    """Reads a request back, off the engine's thread. Text is first decoded here."""

    def __init__(self, request: Request, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary = request, vocabulary

    @property
    @abstractmethod
    def size(self) -> int:
        """The approximate number of values in the result. It decides which thread builds that."""

    @abstractmethod
    def result(self) -> R:
        """The request must be over."""

    def _as_sent(self, labels: list[Entry]) -> list[Entry]:
        """Gives ids the type of the history's. 7 and "7" are one id, but "007" is only text."""
        if (id_type := self._request.sent_ids.id_type) is str:
            return [str(id) if type(id) is int else id for id in labels]
        if id_type is int:
            return [int(id) if type(id) is str and _INTEGER.fullmatch(id) else id for id in labels]
        return labels

    def _timing(self) -> Timing:
        request, now = self._request, time.monotonic()
        moments = request.started, float(request.counters["first_token"]) or now, now
        return Timing(*(moment - request.submitted for moment in moments))

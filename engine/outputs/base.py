"""What every report has in common."""

import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from ..core.request import Request
from ..results import Timing
from ..tokenizer.vocabulary import Vocabulary

R = TypeVar("R", covariant=True)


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

    def _timing(self) -> Timing:
        request, now = self._request, time.monotonic()
        moments = request.started, float(request.counters["first_token"]) or now, now
        return Timing(*(moment - request.submitted for moment in moments))

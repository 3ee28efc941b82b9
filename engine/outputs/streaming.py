"""Settled text, worked out by the reader from whichever snapshots it finds time to read."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Ints
from ..processors.text import decode
from ..results import LiveBeam, Progress, Result
from ..search.base import BeamSnapshot
from ..search.beam.state import GOES_ON
from .generation import GenerationReport

_LEADING_BEAMS = 8
# Each update repeats the beams' unsettled text. So that a stream's size stays in proportion to its
# length, updates come a step further apart for each so many tokens of that text.
_TOKENS_PER_STEP = 32


@dataclass
class _Stream:
    """One output's progress."""

    depth: int = 0  # tokens that are settled and reported
    spelled: bytes = b""  # by those tokens
    sent: int = 0  # characters
    is_whole: bool = False


class StreamDetokenizer:
    def __init__(self, report: GenerationReport) -> None:
        self._report, self._search = report, report.search
        self._streams: dict[int, _Stream] = defaultdict(_Stream)
        self.has_begun = False
        self._last_update = 0  # the search's length then

    @property
    def unsettled(self) -> int:
        """The approximate number of tokens of each beam that the next update has to read."""
        settled = self._streams[0].depth if self._search.params.uses_beams else self._last_update
        return self._search.length - settled

    def advance(self, snapshot: BeamSnapshot) -> Iterator[Progress]:
        if self._search.length - self._last_update < self.unsettled // _TOKENS_PER_STEP:
            return
        self._last_update = self._search.length
        live, finished, count = snapshot.live, snapshot.finished, len(snapshot.live)
        nodes, groups = (np.append(live[name], finished[name]) for name in ("node", "group"))
        endings = np.append(np.full(count, GOES_ON), finished["ending"])
        if self._search.params.uses_beams:
            yield self._first(self._settle(0, nodes, endings, count))
            return
        for row, index in enumerate(groups.tolist()):
            if not self._streams[index].is_whole:
                self._streams[index].is_whole, own = row >= count, slice(row, row + 1)
                yield self._first(self._settle(index, nodes[own], endings[own], int(row < count)))

    def finish(self, result: Result) -> Iterator[Progress]:
        for output in result.outputs[:1] if self._search.params.uses_beams else result.outputs:
            stream = self._streams[output.index]
            logprobs = output.logprobs and output.logprobs[stream.depth :]
            if (delta := output.text[stream.sent :]) or logprobs or not self.has_begun:
                yield self._first(Progress(output.index, delta, [], logprobs))

    def _first(self, progress: Progress) -> Progress:
        if self.has_begun:
            return progress
        self.has_begun = True
        return replace(progress, prompt_logprobs=self._report.prompt_logprobs())

    def _settle(self, index: int, rivals: Ints, reasons: Ints, live: int) -> Progress:
        """Reports the text that the nodes `rivals` share, since any may become the output. The
        first `live` of them are still growing, and the others have ended for their `reasons`.
        """
        stream, endings = self._streams[index], self._search.endings
        paths = self._search.history.paths(rivals, stream.depth)

        def text_of(row: int) -> bytes:
            tokens = paths.tokens[row, : paths.lengths[row] - stream.depth].tolist()
            return endings.spell(tokens, reasons[row], stream.spelled)

        leading = (-paths.sums[:live]).argsort(kind="stable")[:_LEADING_BEAMS].tolist()
        texts = [text_of(row) for row in leading or [0]]
        settled = _common_prefix(texts)
        for row in range(len(rivals)) if len(rivals) > len(texts) else ():
            if len(decode(settled)) <= stream.sent:
                break
            settled = _common_prefix([settled, text_of(row)])
        text = decode(settled[: endings.safe_length(settled)] if live else settled)
        delta, stream.sent = text[stream.sent :], max(stream.sent, len(text))

        # Tokens are settled once all rivals have them and their text is out. A finished rival's
        # last token waits, since an end token or a stop string spells less than it seems to.
        agreed = (paths.tokens == paths.tokens[0]).all(axis=0)
        agreed[paths.lengths[live:].min(initial=paths.lengths.max() + 1) - stream.depth - 1 :] = (
            False
        )
        count, out = 0, len(text.encode())
        if text or len(endings.lead) == 1:  # A longer lead's tokens wait for the first text.
            out += len(endings.lead)
        for token in paths.tokens[0, : np.append(agreed, False).argmin()].tolist():
            if len(spelled := stream.spelled + endings.pieces[token]) > out:
                break
            stream.spelled, count = spelled, count + 1
        logprobs = None
        if self._search.params.logprobs is not None:
            logprobs = self._report.logprobs(paths, 0, count, stream.depth)
        stream.depth += count

        sums = paths.sums[leading].tolist()
        beams = [LiveBeam(decode(t)[stream.sent :], s) for t, s in zip(texts, sums, strict=False)]
        return Progress(index, delta, beams, logprobs)


def _common_prefix(texts: list[bytes]) -> bytes:
    first, last = min(texts), max(texts)
    return first[: next((at for at, byte in enumerate(first) if byte != last[at]), len(first))]

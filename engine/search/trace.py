"""The search tree as it grew: noted in arrays during the step, and spelled out afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from ..arrays import Bools, Floats, Ints
from ..model.vocabulary import Vocabulary
from ..results import TraceEnd, TraceNode, TraceStep
from .candidates import Candidates
from .endings import Verdicts

PRUNED = 8  # shown at each step
_ENDINGS = ("", "end_token", "stop_string", "entry", "length", "length")
_PRUNINGS = ("outscored", "illegal", "merged", "search_stopped")
_ENDS: tuple[Literal["outscored", "no_legal_token", "search_stopped", "finished"], ...] = (
    "outscored",
    "no_legal_token",
    "search_stopped",
    "finished",
)


@dataclass(frozen=True)
class Record:
    kept: Candidates
    finished: Candidates
    endings: Ints
    pruned: Candidates
    prunings: Ints
    ends: Ints  # for each parent; -1 if it lives on

    @classmethod
    def of(
        cls,
        candidates: Candidates,
        verdicts: Verdicts,
        chosen: Ints,
        kept: Ints,
        ended: Ints,
        stuck: Bools,
    ) -> Self:
        prunings = np.where(verdicts.merged, 2, ~verdicts.goes_on & (verdicts.endings == 0))
        prunings[chosen] = 3
        pruned = np.setdiff1d(np.arange(len(candidates)), np.concatenate([kept, ended]))
        pruned = pruned[(-candidates.sums[pruned]).argsort(kind="stable")[:PRUNED]]
        ends = stuck.astype(np.int8)
        for children, end in (chosen, 2), (ended, 3), (kept, -1):
            ends[candidates.parents[children]] = end
        endings = verdicts.endings[ended]
        return cls(
            candidates[kept], candidates[ended], endings, candidates[pruned], prunings[pruned], ends
        )


def spell_out(records: Sequence[Record], penalty: float, vocabulary: Vocabulary) -> list[TraceStep]:
    def nodes(
        candidates: Candidates, reasons: Sequence[str | None], length: int = 0
    ) -> list[TraceNode]:
        columns = candidates.parents.tolist(), candidates.tokens.tolist(), candidates.sums.tolist()
        return [
            TraceNode(
                *(parent, token, vocabulary.label(token), total - float(sums[parent]), total),
                reason=reason,
                score=total / length ** float(penalty) if length else None,
            )
            for parent, token, total, reason in zip(*columns, reasons, strict=True)
        ]

    steps = []
    sums: Floats = np.zeros(1)
    for length, record in enumerate(records, 1):
        steps.append(
            TraceStep(
                nodes(record.kept, [None] * len(record.kept)),
                nodes(record.finished, [_ENDINGS[ending] for ending in record.endings], length),
                nodes(record.pruned, [_PRUNINGS[pruning] for pruning in record.prunings]),
                [TraceEnd(beam, _ENDS[end]) for beam, end in enumerate(record.ends) if end >= 0],
            )
        )
        sums = record.kept.sums
    return steps
